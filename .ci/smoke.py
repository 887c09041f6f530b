"""Uses each dependency of the installed jaxval once. CI runs it on their lowest versions."""

import contextlib
import json
import os
import pty
import subprocess
import sys
import tempfile
from pathlib import Path

import distributed
import jax
import numpy as np
import typer
from absl.testing import parameterized

import jaxval.testing
from jaxval.cli.app import app
from jaxval.targets.runtimes import TARGETS, load_runtime

JAXVAL = (sys.executable, "-m", "jaxval")
SMALL_RUN = ("run", "--op", "neg", "--dtype", "bfloat16")


def cli(*arguments):
    return subprocess.run([*JAXVAL, *arguments], capture_output=True, text=True)


class SmokeTest(parameterized.TestCase):
    test_through_absl = jaxval.testing.for_absl("neg", dtypes="int32")

    @parameterized.parameters(list(typer.main.get_command(app).commands))
    def test_help(self, command):
        done = cli(command, "--help")
        self.assertEqual(done.returncode, 0, done.stderr)

    def test_a_missing_argument_is_bad_usage(self):
        done = cli("replay")
        self.assertIn("Missing argument", done.stderr)

    def test_a_run_shows_its_progress_in_a_terminal(self):
        ours, theirs = pty.openpty()
        shown, environment = b"", os.environ | {"TERM": "xterm"}
        with subprocess.Popen([*JAXVAL, *SMALL_RUN], stderr=theirs, env=environment) as run:
            os.close(theirs)
            with contextlib.suppress(OSError):  # that is how a terminal ends
                while more := os.read(ours, 4096):
                    shown += more
        self.assertEqual(run.returncode, 0, shown)
        self.assertIn(b"judged", shown)

    @parameterized.parameters(*TARGETS)
    def test_a_runtime_takes_the_model_of_each_operator(self, target):
        out = Path(self.enter_context(tempfile.TemporaryDirectory()))
        ops = ",".join(load_runtime(target).builders)
        done = cli("run", "--target", target, "--op", ops, "--shard", "1/25", "--out", out)
        # Runtimes have faults of their own, so some cases fail.
        self.assertIn(done.returncode, (0, 1), done.stderr)
        results = list(map(json.loads, (out / "results.jsonl").read_text().splitlines()))
        self.assertEmpty({result["op"] for result in results if result["status"] == "error"})
        self.assertIn("pass", {result["status"] for result in results})

    def test_a_run_on_a_cluster(self):
        with distributed.LocalCluster(
            n_workers=1, host="127.0.0.1", scheduler_port=0, dashboard_address="127.0.0.1:0"
        ) as cluster:
            done = cli(*SMALL_RUN, "--cluster", cluster.scheduler_address)
        self.assertEqual(done.returncode, 0, done.stderr)

    def test_an_export_is_serialized_as_for_a_reproducer(self):
        serialized = jax.export.export(jax.jit(lambda x: -x))(np.int32(1)).serialize()
        self.assertEqual(jax.export.deserialize(serialized).call(np.int32(3)), -3)


if __name__ == "__main__":
    jaxval.testing.main()
