"""The arguments of a task, from the command line or from a function such as `get_inputs`."""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType

import jax

from jaxval.api.grading.classes import imported, on_device, seed_everything
from jaxval.api.grading.task import GET_INPUTS, Arguments, Task
from jaxval.core.errors import require
from jaxval.frontends.arguments import array_leaves
from jaxval.targets.importing import attempt_to
from jaxval.targets.naming import load_kernel, split_name, with_member


def arguments_of(task: Task, problem: ModuleType) -> Arguments:
    """`problem` is the module of the spec."""
    if isinstance(task.inputs, Arguments):
        return task.inputs
    source = task.sources[0]
    advice = "give --input for each argument, or --inputs"
    require(task.inputs or hasattr(problem, GET_INPUTS), f"{source} has no {GET_INPUTS}: {advice}")
    name = with_member(task.inputs or source, GET_INPUTS)
    imported(split_name(name)[0])
    found = load_kernel(name)
    with attempt_to(f"get the inputs from {name}"):
        seed_everything(task.options["seed"])
        arguments = _made_by(found) if callable(found) else _as_arguments(found)
        return jax.tree.map(lambda x: on_device(x, task.options["device"]), arguments)


def _made_by(function: Callable[[], object]) -> Arguments:
    if "torch" not in sys.modules:
        return _as_arguments(function())
    from jaxval.api.grading.draws import PlainDraws

    with PlainDraws() as draws:
        arguments = _as_arguments(function())
    arrays = array_leaves((*arguments.positional, *arguments.keywords.values()))
    return arguments._replace(refilled=tuple(i for i, x in enumerate(arrays) if x in draws))


def _as_arguments(values: object) -> Arguments:
    if isinstance(values, Mapping):
        return Arguments((), dict(values))
    return Arguments(tuple(values) if isinstance(values, list | tuple) else (values,))
