"""A kernel that takes its process down costs its own case and no other."""

import contextlib
import importlib.util
import json
import os
import shutil
import threading
import unittest
from dataclasses import replace
from unittest import mock

import numpy as np
import psutil
from absl.testing import absltest, parameterized

import jaxval
from jaxval.runner import machine
from jaxval.runner.run import IsolatedRun
from jaxval.runner.settings import Settings
from tests import runs, support, troubled_kernels

DEATHS = {
    "segfault": ("crash", "SIGSEGV"),
    "abort": ("crash", "SIGABRT"),
    "exit": ("crash", "status 3"),
    "killed": ("crash", "SIGKILL"),
    "hang": ("timeout", "within 6 s"),
    "hoard": ("out of memory", "400 MB"),
    "refused": ("MemoryError", "Unable to allocate"),
    "poison": ("RuntimeError", "illegal access"),
    "interrupt": ("KeyboardInterrupt", "troubled_kernels.py"),
}

ILLEGAL_ACCESS = """
import torch, triton, triton.language as tl
from tests.troubled_kernels import checksum

@triton.jit
def absolute(source, target, size, offset, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offset + at, tl.abs(tl.load(source + at, at < size)), at < size)

def kernel(x):
    y = torch.empty_like(x)
    offset = 2**42 if checksum(x.cpu()) == "{victim}" else 0
    absolute[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), offset, BLOCK=256)
    return y
"""


class CrashTest(support.TestCase):
    def assert_only_victims_differ(self, found, expected):
        """`expected` has, by id, the reason and some words of the detail."""
        usual = runs.by_id(runs.untroubled().results)
        self.assertLen(found, len(usual))
        for result, unharmed in zip(found, usual):
            if result["id"] not in expected:
                self.assertEqual(result, unharmed)
                continue
            reason, words = expected[result["id"]]
            self.assertEqual(result["status"], "error")
            self.assertEndsWith(result["reason"], reason)
            self.assertIn(words, result["detail"])

    def test_every_kind_of_death_costs_one_case_of_a_run(self):
        ids, trouble = troubled_kernels.victims(*DEATHS)
        out = self.folder() / "out"
        options = ("--out", out, "--timeout", 6, "--workers", 2)
        status, output = runs.in_process(
            *runs.RUN, *options, TROUBLE=trouble, JAXVAL_WORKER_MB="400"
        )
        self.assertEqual(status, 1)
        self.assert_only_victims_differ(runs.journal(out), dict(zip(ids, DEATHS.values())))
        self.assertIn("RuntimeError: illegal access\n  replay:", output)  # and not "shrunk to"

    def test_check_isolates_a_closure(self):
        (name,), trouble = troubled_kernels.victims("segfault")
        inner = troubled_kernels.troubled
        with mock.patch.dict(os.environ, TROUBLE=trouble):
            report = jaxval.check(
                "abs",
                lambda x: inner(x),
                dtypes="float32",
                shapes=troubled_kernels.SHAPES,
                isolate=True,
                workers=1,
            )
        self.assert_only_victims_differ(runs.by_id(report.results), {name: DEATHS["segfault"]})
        self.assertRegex(str(report), r"(?s)troubled_kernels.py.* in string_at\n.*SIGSEGV")

    @parameterized.parameters("time.sleep(600)", "os.abort()")
    def test_what_a_kernel_starts_ends_with_its_worker(self, ending):
        path = self.module(
            "mine.py",
            f"""
            import os, pathlib, subprocess, time, numpy as np
            def kernel(x):
                if x.shape == (2, 3, 5, 7) and np.isnan(x).any():
                    started = subprocess.check_output("sleep 600 >&- 2>&- & echo $!", shell=True)
                    pathlib.Path(__file__).with_name("pid").write_bytes(started)
                    {ending}
                return np.abs(x)
            """,
        )
        options = ("--kernel", f"{path}:kernel", "--workers", 1, "--timeout", 3)
        self.assertEqual(runs.in_process("run", *troubled_kernels.SELECTION, *options)[0], 1)
        with contextlib.suppress(psutil.NoSuchProcess):
            child = psutil.Process(int(path.with_name("pid").read_text()))
            runs.wait_until(lambda: runs.is_gone(child), seconds=10)

    def test_a_sweep_whose_kernel_exits_is_an_error(self):
        path = self.module("mine.py", "import os, numpy\ndef f(x): numpy.abs(x); os._exit(0)")
        status, output = runs.in_process(
            "sweep", "exp", "--dtype", "float16", "--kernel", f"{path}:f"
        )
        self.assertEqual(status, 1)
        self.assertIn("the process exited with status 0", output)

    def test_a_script_needs_no_main_guard_to_isolate(self):
        script = self.folder() / "script.py"
        script.write_text(
            "import jaxval, numpy as np\nprint('started')\n"
            "def kernel(x): return np.abs(x)\n"
            "print(jaxval.check('abs', kernel, dtypes='float32', isolate=True, workers=1).ok)\n"
        )
        self.assertEqual(support.python(script).stdout.split(), ["started", "True"])

    @parameterized.parameters(
        ("import ctypes; ctypes.string_at(0)", "SIGSEGV"),
        ("import os; os._exit(7)", "status 7"),
        ("raise RuntimeError('no driver')", "RuntimeError: no driver"),
    )
    def test_a_crash_at_import_is_bad_usage(self, source, words):
        folder = self.folder()
        (folder / "broken.py").write_text(source)
        kernel = f"{folder / 'broken.py'}:kernel"
        status, output = runs.in_process(
            "run", "--op", "abs", "--kernel", kernel, "--out", folder / "out"
        )
        self.assertEqual(status, 2)
        self.assertIn(words, output)
        self.assertFalse((folder / "out").exists())

    def test_a_kernel_that_cannot_be_sent_is_refused(self):
        lock = threading.Lock()
        with self.assertRaisesRegex(jaxval.UsageError, "cannot be sent to another process"):
            jaxval.check("abs", lambda x: lock and np.abs(x), isolate=True)

    def test_a_crash_in_a_pack_costs_one_program(self):
        def kernel(x):
            import jax.numpy as jnp

            return os.abort() if x.shape == (1,) else jnp.abs(x)

        settings = Settings(
            ops=("abs",),
            kernel=kernel,
            dtypes=("float32",),
            opt_in=("jit",),
            shapes=troubled_kernels.SHAPES,
        )
        with IsolatedRun(replace(settings, workers=1)) as run:
            cases = [case for case in run.plan.cases() if case.fill.name == "normal"]
            doomed = next(case for case in cases if case.program.shapes == ((1,),))
            batch = (doomed, *[case for case in cases if case != doomed][:2])
            statuses = {result.case: result.status for result in run.results([batch])}
        self.assertEqual(statuses, dict(zip(batch, ["error", "pass", "pass"])))

    @unittest.skipUnless(
        shutil.which("nvidia-smi") and importlib.util.find_spec("triton"), "needs a GPU and Triton"
    )
    def test_an_illegal_memory_access_costs_one_case(self):
        (name,), trouble = troubled_kernels.victims("")
        folder = self.folder()
        (folder / "wild.py").write_text(ILLEGAL_ACCESS.format(victim=trouble.rstrip("=")))
        options = ("--arrays", "torch", "--device", "gpu", "--workers", 1, "--out", folder / "out")
        kernel = f"{folder / 'wild.py'}:kernel"
        done = support.cli("run", *troubled_kernels.SELECTION, "--kernel", kernel, *options)
        self.assertEqual(done.returncode, 1, done.stdout + done.stderr)
        results = runs.journal(folder / "out")
        self.assertLen(results, len(runs.untroubled().results))
        (failure,) = [result for result in results if result["status"] in ("fail", "error")]
        self.assertEqual((failure["id"], failure["status"]), (name, "error"))
        self.assertRegex(failure["detail"], "illegal|SIGABRT")

    @unittest.skipUnless(
        shutil.which("nvidia-smi") and importlib.util.find_spec("triton"), "needs a GPU and Triton"
    )
    def test_an_illegal_memory_access_in_this_process_stops_the_check(self):
        (name,), trouble = troubled_kernels.victims("")
        path = self.module("wild.py", ILLEGAL_ACCESS.format(victim=trouble.rstrip("=")))
        check = f"jaxval.check('abs', '{path}:kernel', dtypes='float32', arrays='torch')"
        done = support.python(
            "-c", f"import jaxval; r = {check}; print(len(r.failures), r); {check}"
        )
        self.assertStartsWith(done.stdout, "1 ", done.stderr)
        self.assertIn(f"\n  {name}\n", done.stdout)
        self.assertIn(f"UsageError: the case {name} has left this process", done.stderr)


class SeveralGpusTest(support.TestCase):
    @parameterized.parameters(
        ("2, 0", ["2", "0"]), ("", []), ("-1", []), ("1,-1,2", ["1"]), ("GPU-a", ["GPU-a"])
    )
    def test_the_user_may_name_the_gpus(self, visible, expected):
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=visible):
            self.assertEqual(machine.gpus_to_share(), expected)

    def test_each_gpu_gets_a_worker_even_with_fewer_cores(self):
        folder = self.folder()
        (folder / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b; echo GPU-c\n")
        (folder / "nvidia-smi").chmod(0o755)
        (folder / "pretend.py").write_text(
            "import os, pathlib, time\n"
            "from jaxval.runner import session\n"
            "from jaxval.targets.device import Device\n"
            "from tests.troubled_kernels import troubled\n"
            "gpu, here = os.environ['CUDA_VISIBLE_DEVICES'], pathlib.Path(__file__).parent\n"
            "session.find_device = lambda *_: Device('gpu', gpu, 'numpy')\n"
            "def kernel(x):\n"
            "    (here / f'{gpu}.{os.getpid()}.used').touch()\n"
            "    while len({p.name[:5] for p in here.glob('*.used')}) < 3: time.sleep(0.05)\n"
            "    return troubled(x)\n"
        )
        (name,), trouble = troubled_kernels.victims("exit")
        options = ("--kernel", f"{folder / 'pretend.py'}:kernel", "--arrays", "numpy")
        with (
            mock.patch.dict(os.environ, PATH=f"{folder}:{os.environ['PATH']}", TROUBLE=trouble),
            mock.patch.object(machine, "_DEVICES", folder),
            mock.patch("jaxval.runner.run.default_workers", return_value=1),
        ):
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            runs.in_process("run", *troubled_kernels.SELECTION, *options, "--out", folder / "out")
        workers = json.loads((folder / "out" / "run.json").read_text())["workers"]
        self.assertEqual(
            {worker: about["device"]["name"] for worker, about in workers.items()},
            {f"gpu GPU-{letter}": f"GPU-{letter}" for letter in "abc"},
        )
        errors = [r["id"] for r in runs.journal(folder / "out") if r["status"] == "error"]
        self.assertEqual(errors, [name])


if __name__ == "__main__":
    absltest.main()
