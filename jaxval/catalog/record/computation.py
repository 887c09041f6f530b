"""The values that an operator may return: its exact result, and the bound around that."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import STEP_FORMATS, Model
from jaxval.catalog.blocks import Block
from jaxval.catalog.record.contract import QUANTIZATION, Contract
from jaxval.core.accelerator import Screener
from jaxval.core.boxes import Box
from jaxval.core.call import Attachment, Call, OutputSpec
from jaxval.core.dtypes import element_type
from jaxval.core.quantized import QArray
from jaxval.core.result import Result
from jaxval.graph.instance import Instance
from jaxval.reference.quantization import real_values

Bound = Callable[[Call, Model], Enclosure | tuple[Enclosure, ...]]


def enclosed(
    bound: Bound,
    call: Call,
    specs: Sequence[OutputSpec],
    model: Model,
    for_finite_outputs: bool = False,
) -> tuple[Enclosure, ...]:
    """The enclosure of each output.

    A `-steps` trade may widen a bound until nothing is known, but it excuses no NaN or infinity.
    That takes a second evaluation, which outputs that are known to be finite can do without.
    """

    def each(model: Model) -> tuple[Enclosure, ...]:
        found = bound(call, model)
        return found if isinstance(found, tuple) else (found,)

    if not model.steps or for_finite_outputs:
        return each(model)
    untraded = each(model.without(STEP_FORMATS))
    return tuple(map(without_new_overflows, each(model), untraded, specs))


def without_new_overflows(traded: Enclosure, untraded: Enclosure, spec: OutputSpec) -> Enclosure:
    format = element_type(spec.dtype).format
    return traded.as_finite_as(untraded, format.max) if format else traded


@dataclass(frozen=True, kw_only=True, eq=False)
class Computation(Contract):
    bound: Bound
    """What a right kernel may hold before its last rounding: real values, even for codes."""
    real_reference: Callable[..., np.ndarray] | None = None
    """The operator from real values to real values, if `reference` is not that."""
    implementation: Callable[..., Any] | None = None
    """The JAX operator, if it is not `jaxval.ops.<name>`."""
    alike: tuple[str, ...] = ()
    """Those of its arithmetics that give the same codes, so that one is computed for all."""
    split: Callable[[Call, int], Iterable[Block]] = lambda call, pieces: ()
    """Cuts a call into at most the given number of calls, each for a part of the output."""
    instance: Callable[[Call, Model], Instance] | None = None
    """If `bound` is that of a graph, the graph with its inputs, which can be cut anywhere."""
    screener: Callable[[float], Screener | None] = lambda work: None
    """What screens an `instance` that takes so much work."""
    attachment: Callable[[Call, Model, Result], Attachment | None] = lambda *arguments: None
    """What a saved case must hold for that failure to be judged without this record."""
    patches: tuple[Box, ...] = ()
    """For a large saved case: the part of each output that `bound` is for."""

    has_convolution: Callable[[Call], bool] = lambda call: False
    """Whether `algorithm` means anything for a call."""

    own_excess: float = 0.0
    """For a PyTorch spec that is itself imprecise, its error over that of a single rounding."""

    def screened_by(self, screener: Callable[[float], Screener | None]) -> Self:
        """With that `screener`, if it has an `instance` to screen."""
        return replace(self, screener=screener) if self.instance else self

    def real_result(self, call: Call) -> np.ndarray:
        """The reference's result on what the inputs stand for, before any quantization."""
        attrs = {name: value for name, value in call.attrs.items() if name not in QUANTIZATION}
        result = (self.real_reference or self.reference)(*self._real_inputs(call), **attrs)
        return np.asarray(result[0] if isinstance(result, tuple) else result)

    def _real_inputs(self, call: Call) -> list[np.ndarray]:
        if self.channel_axis and element_type(call.dtype).is_quantized:
            # A bias counts steps of the product of the two scales.
            x, w, *bias = call.inputs
            scale = x.qinfo.scale * np.asarray(w.qinfo.scale, np.float64)
            operands = [real_values(x), real_values(w, self.channel_axis(call.attrs))]
            return operands + [b * np.resize(scale, len(b)) for b in bias]
        axis = call.attrs["axis"] if self.per_axis else -1
        return [real_values(x, axis) if isinstance(x, QArray) else x for x in call.inputs]
