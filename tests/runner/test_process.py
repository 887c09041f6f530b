"""A worker process: what it inherits from its parent, and when it ends."""

import os
import signal
import subprocess
import sys
import threading
import time

import psutil
from absl.testing import absltest, parameterized

from jaxval.core.errors import UsageError, require
from jaxval.runner.process import Crash, WorkerProcess
from tests import runs, support

START = """
import os, sys, time
from jaxval.runner.process import WorkerProcess
process = WorkerProcess({})
def run(code):
    process.begin(60, eval, code, {})
    return process.outcome()
"""


class WorkerProcessTest(support.TestCase):
    def started(self, **environment):
        process = WorkerProcess(environment)
        self.addCleanup(process.close)
        return process

    def call(self, process, function, *args, timeout=60):
        process.begin(timeout, function, *args)
        return process.outcome()

    def test_it_has_its_own_variables_and_large_calls_get_through(self):
        process = self.started(COLOUR="red")
        self.assertEqual(self.call(process, os.getenv, "COLOUR"), "red")
        self.assertLen(self.call(process, bytes, b"x" * 2**24), 2**24)

    def test_it_lives_on_after_an_exception(self):
        process = self.started()
        with self.assertRaisesRegex(UsageError, "^no such thing$"):
            self.call(process, require, False, "no such thing")
        with self.assertRaisesRegex(Crash, "(?s)^Traceback.*SystemExit: 3$"):
            self.call(process, sys.exit, 3)
        with self.assertRaisesRegex(Crash, "cannot pickle"):
            self.call(process, eval, "__import__('threading').Lock()", {})
        self.assertEqual(self.call(process, abs, -1), 1)

    def test_an_abandoned_call_does_not_answer_for_the_next(self):
        process = self.started()
        process.begin(60, abs, -1)
        self.assertEqual(self.call(process, abs, -2), 2)

    def test_a_death_between_calls_is_told_by_the_next(self):
        process = self.started()
        child = psutil.Process(self.call(process, os.getpid))
        child.terminate()
        runs.wait_until(lambda: runs.is_gone(child))
        with self.assertRaisesRegex(Crash, "SIGTERM"):
            self.call(process, abs, -1)

    def test_a_fork_of_the_kernel_does_not_hide_a_death(self):
        code = "import os, time\nos._exit(5) if os.fork() else time.sleep(600)"
        with self.assertRaisesRegex(Crash, "status 5"):
            self.call(self.started(), exec, code, {})

    def test_each_case_gets_the_whole_timeout(self):
        process = self.started()
        self.call(process, abs, 0)
        code = (
            "import time, jaxval.runner.worker as worker\n"
            "for case, seconds in enumerate([0.6, 0.6, 600]):\n"
            "    worker.announce_case(case); time.sleep(seconds)"
        )
        with self.assertRaisesRegex(Crash, "within 1 s"):
            self.call(process, exec, code, {}, timeout=1)
        self.assertEqual(process.case, 2)

    def test_it_outlives_the_thread_that_started_it(self):
        made = []

        def start():
            made.append(self.started())
            self.call(made[0], abs, 0)

        thread = threading.Thread(target=start)
        thread.start()
        thread.join()
        time.sleep(0.1)
        self.assertEqual(self.call(made[0], abs, -1), 1)

    def test_closing_leaves_no_process_and_no_open_file(self):
        this = psutil.Process()
        before = this.children(), this.num_fds()
        process = self.started()
        code = "__import__('subprocess').Popen(['sleep', '600'], start_new_session=True).pid"
        stray = psutil.Process(self.call(process, eval, code, {}))
        process.close()
        runs.wait_until(lambda: runs.is_gone(stray), seconds=10)
        self.assertContainsSubset(this.children(), before[0])
        self.assertLessEqual(this.num_fds(), before[1])

    def test_it_prints_to_its_parents_output_and_reads_none_of_its_input(self):
        code = (
            "run('print(repr(__import__(\"sys\").stdin.read()))'); process.close(); print(input())"
        )
        done = subprocess.run(
            [sys.executable, "-c", START + code],
            cwd=support.ROOT,
            input="mine\n",
            capture_output=True,
            text=True,
        )
        self.assertEqual(done.stdout.split(), ["''", "mine"], done.stderr)

    def test_it_has_the_interpreters_options(self):
        done = support.python("-O", "-c", START + "print(run('__debug__'))")
        self.assertEqual((done.stdout, done.stderr), ("False\n", ""))

    @parameterized.parameters("pass", "os.fork() or time.sleep(600)")
    def test_it_ends_with_its_parent_even_if_it_holds_the_gil(self, meanwhile):
        code = (
            f"pid = run('__import__(\"os\").getpid()'); {meanwhile}\n"
            "process.begin(600, exec, 'import ctypes; ctypes.PyDLL(None).sleep(600)', {})\n"
            "print(pid, flush=True); time.sleep(600)"
        )
        with runs.started("-W", "ignore", "-c", START + code) as parent:
            child = psutil.Process(int(parent.stdout.readline()))
            parent.send_signal(signal.SIGKILL)
            runs.wait_until(lambda: runs.is_gone(child), seconds=10)


if __name__ == "__main__":
    absltest.main()
