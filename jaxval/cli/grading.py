"""`jaxval run --spec` and `jaxval run --pairs`."""

import re
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from typer import Exit

from jaxval.api.grading.run import GradedRun, KernelFault
from jaxval.api.grading.sites import Site, only_site, side_by_side
from jaxval.api.grading.task import Task
from jaxval.cli import options
from jaxval.cli.grades import Grade
from jaxval.cli.inputs import parse_inputs
from jaxval.cli.output import finish, interruptible, is_resumed, say, summed_up
from jaxval.cli.pairs import listed_tasks
from jaxval.core.errors import UsageError, require
from jaxval.runner.journal import require_unused
from jaxval.runner.known import load_known
from jaxval.runner.stored import StoredRun

_FOR_OPERATORS = ("model", "op", "dtype", "layout", "pin", "size", "load", "target", "pack")
_REFUSALS = (UsageError, OSError)
_LONGEST_LABEL = 80


@dataclass(frozen=True)
class Request:
    """The command line, as it was given."""

    spec: str | None
    kernels: list[str]
    input_words: list[str]
    inputs: str | None
    pairs: Path | None
    shared: Mapping[str, Any]
    out: Path | None
    resume: bool
    grid: bool
    started: float


def grade(request: Request) -> NoReturn:
    with interruptible(request.out):
        try:
            tasks = _tasks(request)
        except _REFUSALS as error:
            kernel = request.kernels[0] if len(request.kernels) == 1 else None
            refusal = _refused(error)
            refusal.print(kernel, request.spec, time.monotonic() - request.started)
            raise Exit(refusal.exit_status) from None
        is_single = len(tasks) == 1 and not request.pairs
        raise Exit(_grade_one(tasks[0], request) if is_single else _grade_many(tasks, request))


def _tasks(request: Request) -> list[Task]:
    """Checks what it can, so that a slip in the command is not told once for each kernel."""
    shared, pairs = request.shared, request.pairs
    used = {name: shared[name] != options.SHARED[name].default for name in _FOR_OPERATORS}
    options.refuse(used | {"cluster": shared["cluster"]}, "not with --spec or --pairs")
    if pairs:
        options.refuse({"spec": request.spec, "kernel": request.kernels}, "not with --pairs")
    require(not (request.inputs and request.input_words), "give --input or --inputs, not both")
    require(request.out or not request.resume, "--resume needs --out, the folder of the run")
    if request.out and not request.resume:
        require_unused(request.out)
    values = options.parsed(shared)
    require(values["timeout"] > 0, f"timeout must be positive, got {values['timeout']}")
    require(values["workers"] is None or values["workers"] > 0, "workers must be at least 1")
    values["known"] = dict(load_known(values["known"]))
    inputs = parse_inputs(request.input_words) if request.input_words else request.inputs
    usual = Task(request.spec or "", None, inputs, values, values["shard"])
    if not pairs:
        return [replace(usual, kernel=kernel) for kernel in request.kernels] or [usual]
    tasks = list(listed_tasks(pairs, usual))
    require(tasks, f"{pairs} lists no pair")
    return tasks


def _grade_one(task: Task, request: Request) -> int:
    """Prints the usual report, and then the line."""
    out = request.out
    try:
        resume = is_resumed(out, request.resume)
        with GradedRun(task, only_site(task.options["device"]), may_resume=bool(out)) as run:
            overview = summed_up(run, out, resume)
            finish(overview, out, request.started, request.grid)
        found = Grade.of(overview.summary)
    except KernelFault as fault:
        found = Grade.of_error(fault)
        say(f"{fault}\n\nverdict: {found.verdict}", end="\n")
    except _REFUSALS as error:
        found = _refused(error)
    _print(found, task, request.started)
    return found.exit_status


def _grade_many(tasks: list[Task], request: Request) -> int:
    """Prints only the lines. A failure outweighs a refusal in the exit status, as in any run."""

    def job(index: int, site: Site) -> int:
        task, number, started = tasks[index], index + 1, time.monotonic()
        label = re.sub(r"\W+", "_", Path(task.kernel or task.spec).name)[:_LONGEST_LABEL]
        out = request.out and request.out / f"{number:0{len(str(len(tasks)))}}_{label}"
        found = _graded_quietly(task, site, out, request.resume)
        folder = str(out) if out and out.exists() else None
        _print(found, task, started, number=number, out=folder)
        return found.exit_status

    statuses = side_by_side(job, tasks)
    return 1 if 1 in statuses else max(statuses)


def _graded_quietly(task: Task, site: Site, out: Path | None, resume: bool) -> Grade:
    try:
        resume = is_resumed(out, resume)
        with GradedRun(task, site, may_resume=bool(out)) as run:
            overview = summed_up(run, out, resume, is_quiet=True)
            if out:
                overview.write_reports(out, StoredRun(out).records())
        return Grade.of(overview.summary)
    except (KernelFault, *_REFUSALS) as error:
        return Grade.of_error(error)


def _refused(error: Exception) -> Grade:
    print(f"jaxval: error: {error}", file=sys.stderr, flush=True)
    return Grade.of_error(error)


def _print(found: Grade, task: Task, started: float, **more: object) -> None:
    found.print(task.kernel or task.spec, task.spec, time.monotonic() - started, **more)
