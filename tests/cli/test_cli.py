"""`jaxval run`, `list` and `replay`, as processes."""

import json

from absl.testing import absltest, parameterized

from jaxval import catalog
from tests import runs, support

KERNEL = """
import numpy as np
open("imported", "w").close()

def right(x):
    return np.negative(x)

def wrong(x):
    return np.negative(x.astype(np.float32)).astype(np.int32)
"""
NEG = ("run", "--op", "neg", "--dtype", "int32")


class RunTest(support.TestCase):
    def test_the_table_the_files_and_the_exit_status(self):
        out = self.folder() / "out"
        done = support.cli(*NEG, "--device", "cpu", "--seed", 3, "--out", out)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertRegex(done.stdout, r"(?s)\(cpu\).*neg +int32 +\d+")
        header = json.loads((out / "run.json").read_text())
        self.assertContainsSubset({"format", "device", "versions", "flags", "seed"}, header)
        results = [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]
        self.assertLen(results, header["cases"])
        self.assertEqual({(r["op"], r["dtype"]) for r in results}, {("neg", "int32")})

    def test_a_failure_is_saved_and_replayed(self):
        folder = self.folder()
        (folder / "mine.py").write_text(KERNEL)
        done = support.cli(*NEG, "--kernel", "mine:wrong", "--out", "out", cwd=folder)
        self.assertEqual(done.returncode, 1, done.stderr)
        (saved,) = (folder / "out" / "failures").iterdir()
        (folder / "imported").unlink()
        self.assertEqual(support.cli("replay", saved, cwd=folder).returncode, 1)
        self.assertFalse((folder / "imported").exists())
        for kernel, status in (("mine:wrong", 1), ("mine.py:right", 0)):
            done = support.cli("replay", saved, "--kernel", kernel, cwd=folder)
            self.assertEqual(done.returncode, status, done.stdout + done.stderr)

    def test_a_missing_gpu_is_never_replaced_by_the_cpu(self):
        done = support.cli(*NEG, "--device", "gpu", CUDA_VISIBLE_DEVICES="")
        self.assertEqual((done.returncode, done.stdout), (2, ""))
        self.assertIn("no gpu device", done.stderr)

    @parameterized.parameters(
        (("--op", "conv3"), "Did you mean 'conv3d'"),
        (("--dtype", "bflaot16"), "Did you mean 'bfloat16'"),
        (("--op", "pool2d", "--layout", "NWHC"), "Did you mean 'NHWC'"),
        (("--kernel", "a:b"), "exactly one operator"),
        (("--op", "pool2d", "--pin", "kind"), "NAME=VALUE"),
        (("--suite", "acl", "--dtype", "bfloat16"), "no case"),
    )
    def test_bad_usage_exits_2(self, arguments, message):
        status, output = runs.in_process("run", *arguments)
        self.assertEqual(status, 2)
        self.assertIn(message, output)

    @parameterized.parameters("list", "--help")
    def test_list_and_help_load_no_jax(self, word):
        done = support.python("-X", "importtime", "-m", "jaxval", word)
        self.assertEqual(done.returncode, 0)
        self.assertNotRegex(done.stderr, r"\| +(jax|ml_dtypes)\n")
        for name in ("run", "replay") if word == "--help" else catalog.operators():
            self.assertIn(name, done.stdout)


if __name__ == "__main__":
    absltest.main()
