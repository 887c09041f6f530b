"""No file of a run holds a path of this machine or a value of its environment."""

import os
import zipfile
from functools import partial
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval.core.privacy import public
from tests import runs, support

SECRET = "token-0123456789"
KERNEL = """
import os, numpy as np
SETTINGS = dict(os.environ)
def f(x):
    if x.shape == (4099,):
        raise PermissionError(f"{SETTINGS['MY_TOKEN']} may not read {__file__}")
    if x.shape == (1,):
        raise NotImplementedError(SETTINGS["MY_TOKEN"])
    if x.shape == (2, 3, 5, 7) and np.isnan(x).any():
        os.abort()
    return np.where(x < 0, -x, x)
"""


def contents(path):
    if path.suffix != ".npz":
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


class PrivacyTest(support.TestCase):
    def test_the_folder_of_a_run(self):
        kernel, out = self.module("mine.py", KERNEL), self.folder() / "out"
        status, _ = runs.in_process(
            *("run", "--op", "abs", "--dtype", "float32", "--workers", 1),
            *("--shape", 4099, "--shape", 1, "--shape", "2x3x5x7", "--shape", "5x7"),
            *("--kernel", f"{kernel}:f", "--out", out),
            MY_TOKEN=SECRET,
            JAX_MY_TOKEN=SECRET,
            XLA_FLAGS=f"--xla_dump_to={out}/dump --xla_cpu_enable_fast_math=false",
        )
        self.assertEqual(status, 1)
        files = {path: contents(path) for path in out.rglob("*") if path.is_file()}
        self.assertGreaterEqual(len(files), 10)
        for private in (
            SECRET,
            kernel.parent,
            out.parent,
            support.ROOT,
            os.path.dirname(os.__file__),
        ):
            self.assertEmpty([p.name for p, data in files.items() if str(private).encode() in data])
        self.assertIn(b"--xla_cpu_enable_fast_math=false", files[out / "run.json"])
        self.assertIn(b"MY_TOKEN may not read .../mine.py", files[out / "results.jsonl"])

    def test_what_a_kernel_is_given(self):
        def doubled(x, key, path=""):
            return np.abs(x) * 2

        out, unspoken = self.folder(), "-".join(["read", "from", "a", "file"])
        self.enter_context(mock.patch.dict(os.environ, MY_TOKEN=SECRET))
        jaxval.check("abs", partial(doubled, key=unspoken), dtypes="int32").save(out / "a")
        given = (jaxval.Input((4, 4)), SECRET, "/home/me/tuning.json")
        jaxval.check_function(doubled, lambda x, key, path: abs(x), *given).save(out / "b")
        files = [contents(path) for path in out.rglob("*.*")]
        self.assertGreaterEqual(len(list(out.rglob("*.npz"))), 2)
        for private in (SECRET, unspoken, "/home/me"):
            self.assertNotIn(private.encode(), b"".join(files))

    def test_a_value_shown_as_bytes(self):
        with mock.patch.dict(os.environ, DB_URL="me:s3cr\\et\u00e9@db"):
            self.assertEqual(public(repr(os.environb[b"DB_URL"])), "b'$DB_URL'")

    @parameterized.parameters(
        ('File "/home/a b/k.py", line 3', 'File ".../k.py", line 3'),
        ("/opt/env/lib/python3.12/site-packages/jax/core.py:9", "jax/core.py:9"),
        ("['cc', '-I/home/a/include', '--out=/srv/a/b']", "['cc', '-I.../include', '--out=.../b']"),
        (r"KeyError('pa\\ss') pa\ss", "KeyError('$API_KEY') $API_KEY"),
        (f"{support.ROOT}/tests/k.py", "tests/k.py"),
        ("abs/float32/3x4/normal, x / y, (a)/b/c, https://example.org/a/b", None),
    )
    def test_paths(self, text, expected):
        self.enter_context(mock.patch.dict(os.environ, API_KEY="pa\\ss"))
        with mock.patch("pathlib.Path.cwd", return_value=support.ROOT):
            self.assertEqual(public(text), expected or text)


if __name__ == "__main__":
    absltest.main()
