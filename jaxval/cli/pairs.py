"""Reads the file of `--pairs`: on each line a spec, a kernel, and any values of `--input`."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from jaxval.api.grading.task import Task
from jaxval.cli.inputs import parse_inputs
from jaxval.core.errors import UsageError
from jaxval.runner.text_files import numbered_lines

_MOST_MEBIBYTES = 64


def listed_tasks(path: Path, usual: Task) -> Iterator[Task]:
    """Each is `usual`, but for what its line says."""
    for number, line in numbered_lines(path, "pairs", _MOST_MEBIBYTES):
        try:
            if words := shlex.split(line, comments=True):
                kernel = words[1] if words[1:] else None
                inputs = parse_inputs(words[2:]) if words[2:] else usual.inputs
                yield replace(usual, spec=words[0], kernel=kernel, inputs=inputs)
        except ValueError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
