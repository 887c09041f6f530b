"""What a report calls the inputs, the outputs and the dimensions of a spec."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxval.cases.inputs import Input, named_sizes
from jaxval.core.call import Shape
from jaxval.core.dtypes import is_float
from jaxval.core.result import THE_OUTPUT
from jaxval.frontends.calling import Convention
from jaxval.graph.program import Graph


class Labels(NamedTuple):
    inputs: tuple[str, ...]
    """The function's own, then the cotangents."""
    outputs: tuple[str, ...]
    """The function's own, then the gradients."""
    axes: tuple[tuple[str, ...], ...]
    """For each output, the name of each axis, or an empty one."""


def labelled(
    inputs: Sequence[Input],
    names: Sequence[str],
    convention: Convention,
    programs: Sequence[Graph],
) -> Labels:
    """`programs` are the spec at each of its sizes."""
    outputs = [
        f"output {place}" if place.path else THE_OUTPUT for place in convention.outputs or ()
    ]
    cotangents, gradients = [], []
    if convention.gradients:
        pairs = zip(outputs, programs[0].outputs)
        cotangents = [f"the cotangent of {name}" for name, y in pairs if is_float(y.dtype)]
        gradients = [f"the gradient of {n}" for n, x in zip(names, inputs) if is_float(x.dtype)]
    sizes = [named_sizes(inputs, [x.shape for x in program.inputs]) for program in programs]
    by_series = {tuple(each[name] for each in sizes): name for name in sizes[0]}
    shapes = zip(*([y.shape for y in program.outputs] for program in programs))
    axes = tuple(_axis_names(each, by_series) for each in shapes)
    return Labels((*names, *cotangents), (*outputs, *gradients), axes)


def _axis_names(shapes: Sequence[Shape], by_series: dict[tuple[int, ...], str]) -> tuple[str, ...]:
    """An axis has the name of the dimension whose size it has in every program."""
    if len(set(map(len, shapes))) > 1:
        return ()
    return tuple(by_series.get(series, "") for series in zip(*shapes))
