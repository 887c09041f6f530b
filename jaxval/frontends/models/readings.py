"""From what a node means to the operator and the call that it is judged as."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxval import catalog
from jaxval.bounds.enclosure import Enclosure, exactly
from jaxval.bounds.model import Model
from jaxval.catalog import Operator
from jaxval.catalog.activation import activated
from jaxval.core.activations import Activation
from jaxval.core.call import Call, OutputSpec
from jaxval.core.dtypes import code_type
from jaxval.core.quantized import QuantInfo
from jaxval.frontends.flat import flat_record
from jaxval.frontends.models.coded import Coded, Operand, on_codes
from jaxval.frontends.models.meaning import (
    Asked,
    Exact,
    Formula,
    Lacking,
    Meaning,
    Request,
    Translator,
    View,
    needs,
)

_MOVERS = ("transpose", "strided_slice", "concatenate", "pad", "tile", "gather", "reverse")
REFUSALS = (Lacking, ValueError, TypeError, LookupError)
"""The runtime has accepted the node, so each of these says that a translator does not cover it."""


class Reading(NamedTuple):
    operator: Operator
    call: Call
    only_moves: bool = False
    view: View | None = None
    unfused: Operator | None = None
    """The operator without the activation that the node has fused into it."""

    def arranged(self, outputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """A node's outputs, as the operator gives them."""
        (first, *others), shape = outputs, self.operator.output_specs(self.call)[0].shape
        fits = self.view and first.size == np.prod(shape)
        return self.view.of(first, shape) if self.view and fits else first, *others


type Reader = Callable[[Translator, Asked], Reading]


@dataclass(frozen=True)
class Task:
    """A layer with its operands, in terms that are the same for every format."""

    translators: Callable[[], Iterable[Translator]]
    """In the order in which they are tried."""
    asked: Asked
    operands: Sequence[Operand]
    activation: Activation = None
    out_qinfo: QuantInfo | None = None
    may_run_in_floats: bool = False
    """Whether a runtime may dequantize the operands, although it could work on their codes."""

    def readings(self) -> Iterator[Reading]:
        """First the one on codes, which has the narrower bound and more likely causes."""
        if self.out_qinfo or any(isinstance(x, Coded) for x in self.operands):
            with contextlib.suppress(Lacking):
                yield from self._each_way(self._on_codes)
                if not self.may_run_in_floats:
                    return
        reals = [x.real if isinstance(x, Coded) else x for x in self.operands]
        yield from self._each_way(functools.partial(self._on_reals, reals))

    def _each_way(self, read: Reader) -> Iterator[Reading]:
        for way in itertools.count():
            reading, asked = self._first_fit(read, way)
            yield _with_outputs(reading, list(asked.dtypes))._replace(view=asked.view)
            if way + 1 == asked.ways:
                return

    def _first_fit(self, read: Reader, way: int) -> tuple[Reading, Asked]:
        reason = ""
        for translator in self.translators():
            asked = replace(self.asked, read=set(self.asked.read), way=way)
            try:
                reading = read(translator, asked)
                asked.require_all_read()
                given = len(reading.operator.output_specs(reading.call))
                needs(given <= max(asked.dtypes), "its further outputs")
            except REFUSALS as refusal:
                reason = str(refusal)
            else:
                return reading, asked
        raise Lacking(reason)

    def _on_codes(self, translator: Translator, asked: Asked) -> Reading:
        request = on_codes(functools.partial(translator, asked), self.operands)
        needs(not isinstance(request, Request), "codes")
        assert isinstance(request, Request)
        if self.out_qinfo and "out_qinfo" in catalog.lookup(request.op).attribute_names:
            request = request._replace(attrs=request.attrs | {"out_qinfo": self.out_qinfo})
        reading = self._activated(request, asked)
        spec = reading.operator.output_specs(reading.call)[0]
        needs((spec.qinfo, spec.storage) != (self.out_qinfo, asked.dtypes[0]), "such an output")
        return reading

    def _on_reals(self, reals: Sequence[Operand], translator: Translator, asked: Asked) -> Reading:
        if self.out_qinfo is None:
            return self._activated(translator(asked, *reals), asked)
        codes = code_type(asked.dtypes[0]).name
        asked.dtypes = dict.fromkeys(asked.dtypes, np.dtype(np.float32))
        reading = self._activated(translator(asked, *reals), asked)

        def outputs(call: Call) -> tuple[OutputSpec, ...]:
            specs = reading.operator.output_specs(call)
            return tuple(spec._replace(dtype=codes, qinfo=self.out_qinfo) for spec in specs)

        quantized = replace(reading.operator, outputs=outputs, instance=None)
        return reading._replace(operator=quantized, unfused=None)

    def _activated(self, meaning: Meaning, asked: Asked) -> Reading:
        if self.activation is None:
            return _reading(meaning, asked)
        fused = {"activation": self.activation}
        if isinstance(meaning, Request) and "activation" in catalog.lookup(meaning.op).defaults:
            return _reading(meaning._replace(attrs=meaning.attrs | fused), asked)
        operator, call, *_ = _reading(meaning, asked)

        def bound(call: Call, model: Model) -> Enclosure:
            found = operator.bound(call, model)
            (result,) = found if isinstance(found, tuple) else [found]
            return activated(result, call.with_attrs(**fused), model)

        return Reading(replace(operator, bound=bound, instance=None), call, unfused=operator)


def _reading(meaning: Meaning, asked: Asked) -> Reading:
    if isinstance(meaning, Exact):
        return _exact_reading(meaning, asked)
    if isinstance(meaning, Formula):
        from jaxval.frontends.models.tracing import formula_record  # it loads JAX

        return Reading(*formula_record(meaning))
    operator, only_moves = catalog.lookup(meaning.op), meaning.op in _MOVERS
    try:
        call = operator.bind(meaning.inputs, meaning.attrs)
    except ValueError:
        if not (only_moves or meaning.op == "select"):
            raise
        # A reference moves elements of any dtype, although no kernel is asked to.
        attrs = operator.defaults | operator.parse(meaning.attrs)
        result = np.asarray(operator.reference(*meaning.inputs, **attrs))
        return _exact_reading(Exact((result.astype(asked.dtypes[0]),), only_moves), asked)
    return Reading(operator, call, only_moves)


def _exact_reading(meaning: Exact, asked: Asked) -> Reading:
    """The result stands in for the inputs of its call, and has the node's type of integer."""
    outputs = tuple(
        y.astype(asked.dtypes.get(i, y.dtype)) if y.dtype.kind in "iu" else y
        for i, y in enumerate(map(np.asarray, meaning.outputs))
    )
    specs = tuple(OutputSpec(y.shape, y.dtype.name) for y in outputs)

    def bound(call: Call, model: Model) -> tuple[Enclosure, ...]:
        return tuple(
            replace(exactly(y), integers=y if y.dtype.kind in "iu" and y.itemsize > 4 else None)
            for y in outputs
        )

    operator = flat_record("exact", [y.dtype for y in outputs], lambda call: specs, bound)
    return Reading(operator, Call(outputs, {}), meaning.only_moves)


def _with_outputs(reading: Reading, positions: list[int]) -> Reading:
    """Without the outputs that the node leaves out."""
    operator = reading.operator
    if len(operator.output_specs(reading.call)) == len(positions):
        return reading

    def chosen[T](each: T | tuple[T, ...]) -> tuple[T, ...]:
        assert isinstance(each, tuple)
        return tuple(each[i] for i in positions)

    fewer = replace(
        operator,
        bound=lambda call, model: chosen(operator.bound(call, model)),
        outputs=lambda call: chosen(operator.output_specs(call)),
        instance=None,
    )
    return reading._replace(operator=fewer)
