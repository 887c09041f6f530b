"""`jaxval run --spec`: one kernel, many kernels, and KernelBench's convention."""

import json
import shlex
import signal
import textwrap

import psutil
from absl.testing import absltest, parameterized

from tests import runs, support

SPEC = """
def spec(x, scale=1):
    return x * scale

def draws(x, scale):
    import jax
    return x + jax.random.normal(jax.random.key(0), x.shape)

def crashes(x, scale):
    import os
    os.abort()
"""
KERNELS = """
import ctypes, os, sys, time
import numpy as np

print("no end of line", end="")

def right(x, scale):
    assert not hasattr(np, "left_behind")
    return np.multiply(x, np.float32(scale))

def spoils(x, scale):
    np.left_behind = True
    print('{"verdict": "right"}')
    return np.abs(x) * np.float32(scale)

def raises(x, scale):
    raise ValueError("two\\nlines")

def segfaults(x, scale):
    ctypes.string_at(0)

def exits(x, scale):
    os._exit(0)

def hangs(x, scale):
    open("hanging", "a").write(f"{os.getpid()} ")
    time.sleep(600)

class Quits:
    def __init__(self):
        sys.exit(0)
"""
INPUTS = ("--input", "float32[4,8]", "--input", "scale=3")
PROBLEM = """
import torch

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = torch.nn.Linear(width, width)

    def forward(self, x):
        return self.layer(x.relu())

def get_init_inputs():
    return [4]

def get_inputs():
    return [torch.rand(3, 4)]
"""
ANSWER = """
import torch

class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scratch = torch.rand(width)  # so the seed alone would give other parameters
        self.layer = torch.nn.Linear(width, width)

    def forward(self, x):
        return self.layer(x.clamp(min=0))
"""


def lines_of(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


class GradingTest(support.TestCase):
    def files(self, **sources):
        folder = self.folder()
        for name, source in sources.items():
            (folder / f"{name}.py").write_text(textwrap.dedent(source))
        return folder

    def replayed(self, command, folder):
        return support.cli(*shlex.split(command)[1:], cwd=folder)

    def test_one_kernel_gets_a_report_and_a_line_and_its_crash_replays(self):
        folder = self.files(spec=SPEC, kernels=KERNELS)
        names = "--spec", "spec.py:spec", "--kernel", "kernels.py:segfaults"
        done = support.cli("run", *names, *INPUTS, "--out", "out", cwd=folder)
        report, _, last = done.stdout.rstrip().rpartition("\n")
        self.assertEqual(done.returncode, 1, done.stderr)
        wanted = {"verdict": "wrong", "ok": False, "needs": {}, "reason": "crash"}
        self.assertEqual({name: json.loads(last)[name] for name in wanted}, wanted)
        self.assertIn("no end of line\n", done.stderr)
        self.assertNotIn("no end of line", report)
        again = self.replayed(report.partition("replay: ")[2].splitlines()[0], folder)
        self.assertEqual(again.returncode, 1, again.stderr)
        self.assertIn("SIGSEGV", again.stdout)

    def test_each_of_many_kernels_gets_its_verdict_and_its_cause(self):
        folder = self.files(
            spec=SPEC, kernels=KERNELS, broken="1 / 0", leaves="import os; os._exit(0)"
        )
        wanted = {
            "spec.py:spec kernels.py:spoils": ("wrong", "sign|wrong"),
            "spec.py:spec kernels.py:right": ("right", "None"),
            "spec.py:spec kernels.py:raises": ("wrong", "^ValueError: two\nlines$"),
            "spec.py:spec kernels.py:exits": ("wrong", "exited with status 0"),
            "spec.py:spec kernels.py:hangs": ("wrong", "within 2 s"),
            "spec.py:spec kernels.py:Quits": ("wrong", "cannot build .* SystemExit"),
            "spec.py:spec broken.py": ("wrong", "cannot import .* ZeroDivisionError"),
            "spec.py:spec leaves.py": ("wrong", "status 0, while importing leaves.py"),
            "spec.py:spec kernels.py:rihgt": ("unjudged", "Did you mean 'right'"),
            "spec.py:spec missing.py": ("unjudged", "no file missing.py"),
            "spec.py:draws broken.py": ("unjudged", "random"),
            "spec.py:crashes kernels.py:right": ("unjudged", "SIGABRT, while tracing"),
            "spec.py:spec kernels.py:right float32[2] scale=-1": ("right", "None"),
        }
        text = "\r\n\r\n".join(["# as saved on Windows", *wanted])
        (folder / "pairs.txt").write_bytes(text.encode("utf-8-sig"))
        options = "--pairs", "pairs.txt", "--timeout", 2, "--workers", 2
        done = support.cli("run", *options, *INPUTS, cwd=folder)
        self.assertEqual(done.returncode, 1, done.stderr)
        lines = sorted(lines_of(done), key=lambda line: line["number"])
        for line, (pair, (verdict, cause)) in zip(lines, wanted.items(), strict=True):
            with self.subTest(pair):
                self.assertEqual([line["spec"], line["kernel"]], pair.split()[:2])
                self.assertEqual(line["verdict"], verdict, line)
                self.assertRegex(str(line["cause"]), cause)
        self.assertLen((folder / "hanging").read_text().split(), 1)

    def test_an_interrupt_leaves_no_worker(self):
        folder = self.files(spec=SPEC, kernels=KERNELS.replace('"hanging"', "__file__ + '.pid'"))
        kernels = ("--kernel", f"{folder}/kernels.py:hangs") * 3
        command = "-m", "jaxval", "run", "--spec", f"{folder}/spec.py:spec", *kernels, *INPUTS
        noted = folder / "kernels.py.pid"
        with runs.started(*command, "--workers", 1) as process:
            runs.wait_until(lambda: noted.exists() and noted.read_text())
            worker = psutil.Process(int(noted.read_text()))
            process.send_signal(signal.SIGINT)
            self.assertEqual(process.wait(20), 130)
        runs.wait_until(lambda: runs.is_gone(worker), seconds=10)

    @support.needs_torch
    def test_kernelbench(self):
        # It passes on the problem's own inputs, which are never negative.
        lazy = ANSWER.replace("x.clamp(min=0)", "x")
        folder = self.files(problem=PROBLEM, answer=ANSWER, lazy=lazy, both=PROBLEM + ANSWER)
        pairs = "problem.py answer.py\nproblem.py:Model lazy.py:ModelNew\nboth.py"
        (folder / "pairs.txt").write_text(pairs)
        done = support.cli("run", "--pairs", "pairs.txt", "--gradients", "--out", "out", cwd=folder)
        lines = sorted(lines_of(done), key=lambda line: line["number"])
        self.assertEqual([line["verdict"] for line in lines], ["right", "wrong", "right"], lines)
        self.assertGreater(lines[1]["counts"]["pass"], 0)
        _, report = runs.in_process("show", folder / lines[1]["out"])
        again = self.replayed(report.partition("replay: ")[2].splitlines()[0], folder)
        self.assertEqual(again.returncode, 1, again.stderr)
        self.assertIn("elements are wrong", again.stdout)

    @parameterized.parameters(
        (("--op", "abs", "--dtype", "int32"), "--op, --dtype: not with --spec"),
        (("--cluster", "somewhere"), "--cluster: not with --spec"),
        (("--pairs", "pairs.txt"), "--spec: not with --pairs"),
        (("--input", "1", "--inputs", "a.py"), "not both"),
        (("--input", "float32[3"), "--input float32[3: it is no description"),
        (("--timeout", "0"), "timeout must be positive"),
        (("--resume",), "--resume needs --out"),
    )
    def test_bad_usage_ends_with_a_line_too(self, arguments, message):
        status, output = runs.in_process("run", "--spec", "problem.py", *arguments)
        line = json.loads(output.splitlines()[-1])
        self.assertEqual((status, line["verdict"]), (2, "unjudged"))
        self.assertIn(message, line["cause"])

    @parameterized.parameters(
        (("--gradients",), "--gradients: only with --spec"),
        (("--kernel", "a:b", "--kernel", "a:c"), "more than one --kernel needs --spec"),
    )
    def test_what_needs_a_spec_is_refused_without(self, arguments, message):
        self.assertEqual(runs.in_process("run", *arguments), (2, f"jaxval: error: {message}\n"))


if __name__ == "__main__":
    absltest.main()
