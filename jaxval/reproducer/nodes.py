"""The reproducer of a node of a model file. It holds a model of that node alone."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxval.bounds.enclosure import Enclosure, Span
from jaxval.cases.saved import SavedCase
from jaxval.core.boxes import Box, index_of, patch_around, whole
from jaxval.core.call import OutputSpec, Shape
from jaxval.frontends.flat import flat_record
from jaxval.reproducer.kernels import KernelSource
from jaxval.reproducer.literals import array_source
from jaxval.reproducer.script import script_text

_MOST_BYTES = 2**25
_MOST_ELEMENTS_JUDGED = 2**14
_ORIGIN = "It runs a model of one node, which it writes to a file if it is given a path."
_IN_PART = " It judges the part of the output that lies around the worst element."


class NodeModel(NamedTuple):
    data: bytes
    run: Callable[..., object]
    """Takes the model, its inputs and the `arguments`. The script gets a copy of it."""
    arguments: tuple[object, ...]
    view: tuple[Shape, Shape] | None
    """A shape and a permutation, if the first output must be arranged to be judged."""


def node_script(
    node: NodeModel, saved: SavedCase, specs: Sequence[OutputSpec], bounds: Sequence[Enclosure]
) -> str:
    """The inputs of `saved` are those of the model. It is empty if they are too large."""
    inputs = saved.call.inputs
    if len(node.data) + sum(x.nbytes for x in inputs) > _MOST_BYTES:
        return ""
    arguments = ", ".join(map(repr, node.arguments))
    lines = [
        "def run(*inputs):",
        "if sys.argv[1:]:\n        Path(sys.argv[1]).write_bytes(MODEL)",
        f"y, *others = {node.run.__name__}(MODEL, inputs, {arguments})",
    ]
    if node.view:
        lines.append(
            "y = y.reshape({}).transpose({}).reshape({})".format(*node.view, specs[0].shape)
        )
    if box := _patch(saved, specs):
        lines.append(f"y = y[{', '.join(f'{line.start}:{line.stop}' for line in box)}]")
        specs, bounds = (
            [specs[0]._replace(shape=tuple(map(len, box)))],
            [_within(bounds[0], box, specs[0].shape)],
        )
    lines.append("return (y, *others) if others else y")
    statements = [
        inspect.getsource(node.run).rstrip(),
        f"MODEL = {array_source(np.frombuffer(node.data, np.uint8))}.tobytes()",
        "\n    ".join(lines),
    ]
    dtypes = [x.dtype for x in inputs]
    operator = flat_record(saved.result.op, dtypes, lambda _: (*specs,), lambda *_: (*bounds,))
    source = KernelSource(_ORIGIN + _IN_PART * bool(box), "numpy", inputs, statements)
    return script_text(operator, saved, source)


def _patch(saved: SavedCase, specs: Sequence[OutputSpec]) -> Box:
    """The bound of a whole large output would take megabytes. Empty if it is to be whole."""
    mismatch, shape = saved.result.mismatch, specs[0].shape
    if not mismatch or saved.result.draws or specs[1:] or math.prod(shape) <= _MOST_ELEMENTS_JUDGED:
        return ()
    box = patch_around(mismatch.index, shape)
    return () if box == whole(shape) else box


def _within(bound: Enclosure, box: Box, shape: Shape) -> Enclosure:
    def part(x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, shape)[index_of(box)]

    main, *others = (Span(*map(part, span)) for span in bound.spans)
    return Enclosure(part(bound.value), main.low, main.high, tuple(others), bound.signed_zero)
