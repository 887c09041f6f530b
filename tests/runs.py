"""Running `jaxval run` on the troubled kernels, and reading what it leaves."""

import contextlib
import functools
import io
import json
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import psutil

import jaxval
from jaxval.cli import main
from tests import support, troubled_kernels

RUN = ("run", *troubled_kernels.SELECTION, "--kernel", "tests.troubled_kernels:troubled")


def in_process(*arguments, **environment):
    """The command line's exit status and output, without the cost of a new interpreter."""
    output = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["jaxval", *map(str, arguments)]),
        mock.patch.dict(os.environ, environment),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        try:
            main()
        except SystemExit as stop:
            return stop.code, output.getvalue()
    raise AssertionError("the command line always exits")


@functools.cache
def untroubled():
    """What `RUN` finds when nothing gets in its way, from a run in this process."""
    return jaxval.check(
        "abs", troubled_kernels.wrong, dtypes="float32", shapes=troubled_kernels.SHAPES
    )


def by_id(results):
    return sorted((result.to_json() for result in results), key=lambda each: each["id"])


def journal(folder):
    lines = (folder / "results.jsonl").read_text().splitlines()
    return sorted(map(json.loads, lines), key=lambda each: each["id"])


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {condition}")
        time.sleep(0.05)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def started(*arguments, **environment):
    """Python in the background, in a process group of its own that is killed in the end."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(support.ROOT)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
