"""Spreads the checks of a score over processes."""

import multiprocessing
import os
from functools import partial


def in_processes(function, tasks, count=None, each=40):
    """Each task with what `function` gives for it, as they finish."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # JAX keeps all that it has compiled, so a process is replaced after `each` tasks.
    with multiprocessing.get_context("spawn").Pool(count, maxtasksperchild=each) as pool:
        yield from pool.imap_unordered(partial(_paired, function), tasks)


def _paired(function, task):
    return task, function(task)
