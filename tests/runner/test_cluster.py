"""`jaxval run --cluster`, with a scheduler and two workers on this machine."""

import importlib.util
import json
import os
import signal
import socket
from unittest import mock

import psutil
from absl.testing import absltest

from tests import runs, support, troubled_kernels

LOCAL = ("--host", "127.0.0.1", "--no-dashboard")


@absltest.skipUnless(importlib.util.find_spec("distributed"), "needs the cluster extra")
class ClusterTest(support.TestCase):
    def start_cluster(self, **environment):
        """Returns the scheduler's address and the workers, each under Dask's usual nanny."""
        import distributed

        scheduler = self.enter_context(
            distributed.LocalCluster(
                n_workers=0, host="127.0.0.1", scheduler_port=0, dashboard_address="127.0.0.1:0"
            )
        )
        address = scheduler.scheduler_address
        command = ("-m", "distributed.cli.dask_worker", address, "--nthreads", 1, *LOCAL)
        workers = [self.enter_context(runs.started(*command, **environment)) for _ in range(2)]
        scheduler.wait_for_workers(2, timeout=180)
        return address, workers

    def test_neither_a_killed_worker_nor_a_segfault_loses_or_doubles_a_result(self):
        out, gate = self.folder() / "out", self.folder() / "gate"
        gate.touch()
        (_, crashing), trouble = troubled_kernels.victims("gate", "segfault")
        address, workers = self.start_cluster(TROUBLE=trouble, GATE=str(gate))
        with runs.started("-m", "jaxval", *runs.RUN, "--cluster", address, "--out", out) as run:
            reached = gate.with_suffix(".reached")
            runs.wait_until(lambda: reached.exists() and reached.read_text())
            gate.unlink()
            doomed = os.getpgid(psutil.Process(int(reached.read_text())).ppid())
            (survivor,) = [psutil.Process(w.pid) for w in workers if w.pid != doomed]
            os.killpg(doomed, signal.SIGKILL)
            output = run.communicate(timeout=300)[0]
        self.assertEqual(run.returncode, 1, output)
        self.assertIn("shrunk to", output)

        found, expected = runs.journal(out), runs.by_id(runs.untroubled().results)
        self.assertLen(found, len(expected))
        (changed,) = [result for result, usual in zip(found, expected) if result != usual]
        self.assertEqual(changed["id"], crashing)
        self.assertIn("SIGSEGV", changed["detail"])
        header = json.loads((out / "run.json").read_text())
        self.assertNotEmpty(header["workers"])
        for name, about in header["workers"].items():
            self.assertStartsWith(name, "tcp://127.0.0.1:")
            self.assertEqual(about["device"], runs.untroubled().header["device"])
            self.assertEqual(about["versions"], runs.untroubled().header["versions"])
        # Under the nanny lies the Dask worker, and under that nothing of ours any more.
        self.assertEmpty([p for child in survivor.children() for p in child.children()])

    def test_a_scheduler_that_is_not_there_is_bad_usage(self):
        with socket.socket() as unused, mock.patch("jaxval.runner.cluster._CONNECT_SECONDS", 0.5):
            unused.bind(("127.0.0.1", 0))
            address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
            status, output = runs.in_process(*runs.RUN, "--cluster", address)
        self.assertEqual(status, 2)
        self.assertIn(f"cannot reach a Dask scheduler at {address}", output)

    def test_the_workers_of_a_host_get_a_gpu_each(self):
        from jaxval.runner import cluster

        ranks = cluster.ranked(
            {"tcp://a:1": 0, "tcp://a:2": 1}, ["tcp://a:2", "tcp://a:3", "tcp://b:1"]
        )
        self.assertEqual(ranks, {"tcp://a:2": 1, "tcp://a:3": 0, "tcp://b:1": 0})
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="3,0"):
            self.assertEqual(cluster.own_gpu(rank=1), ["3"])
            del os.environ["CUDA_VISIBLE_DEVICES"]
            with mock.patch.object(cluster, "gpus_to_share", return_value=["GPU-a", "GPU-b"]):
                self.assertEqual(cluster.own_gpu(rank=1), ["GPU-b"])


if __name__ == "__main__":
    absltest.main()
