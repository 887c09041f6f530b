"""One case as the structs of `checker.h`, with what a pass on it is worth."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxval import catalog
from jaxval.bounds.model import Model
from jaxval.bounds.sharpness import graded
from jaxval.cases.generate import is_dense
from jaxval.cases.saved import portable
from jaxval.catalog import Operator
from jaxval.core.activations import resolve_activation
from jaxval.core.attributes import Attrs, AttrValue
from jaxval.core.call import Call, OutputSpec, Shape
from jaxval.core.case import Case
from jaxval.core.dtypes import element_type
from jaxval.core.encoding import compact, to_json
from jaxval.core.grounds import Grounds
from jaxval.core.quantized import HostTensor, QArray, QuantInfo, dtype_of, values_of
from jaxval.core.result import UNSUPPORTED, Result
from jaxval.outside import calls
from jaxval.outside.header import constants as c
from jaxval.outside.header.constants import NULL, Constant
from jaxval.outside.header.ranges import Allowed, Inexpressible, Keys, allowed_values
from jaxval.outside.header.rescaling import Rescale, clamp_codes, clamp_reals, rescaling
from jaxval.verdict import second
from jaxval.verdict.assessment import Attempt, named_specs
from jaxval.verdict.outcomes import pending

GUARD = 64
"""The bytes on each side of an output."""
_ALIGNMENT = 8
_INT32 = range(-(2**31), 2**31)


class Packed(NamedTuple):
    case: Case
    fields: tuple[Constant | int, ...]
    """Those of its `jaxval_case` but the last, which depends on the case before."""
    result: Result
    """What the bound says of a right kernel."""
    wants_second_judge: bool
    kind: str
    """All of the call but its values."""
    outputs: int
    arena: int
    """The bytes of its outputs and their guards."""

    def row(self, novelty: str) -> Constant:
        return c.struct(*self.fields, Constant(f"JAXVAL_NEW_{novelty}"))


def packed(operator: Operator, case: Case, model: Model) -> Packed:
    """Raises Inexpressible for a case that a header cannot hold."""
    call = calls.call_of(operator, case)
    specs, qinfos = (
        named_specs(operator, call),
        [x.qinfo for x in call.inputs if isinstance(x, QArray)],
    )
    if any(each and type(each) is not QuantInfo for each in (*qinfos, *(s.qinfo for s in specs))):
        raise Inexpressible("their scales are not for a tensor or a channel")
    allowed = allowed_values(operator, call, model)
    result, wants_second_judge = _assessed(operator, case, call, model, allowed)
    rescales, names = rescaling(operator, call, specs[0]), calls.input_names(operator, call)
    inputs = [
        _input(*each, rescales.inputs.get(i)) for i, each in enumerate(zip(names, call.inputs))
    ]
    outputs = [
        _tensor(name, spec.dtype, spec.shape, NULL, spec.qinfo, rescales.output)
        for name, spec in zip(calls.output_names(len(specs)), specs)
    ]
    attributes = [
        _attribute(*each) for each in _told(operator, call).items() if each[1] is not None
    ]
    codes, reals = clamp_codes(operator, call, specs[0]), clamp_reals(operator, call)
    fields: tuple[Constant | int, ...] = (
        *map(c.text, (case.id, operator.name, case.program.dtype)),
        *map(len, (attributes, inputs, outputs)),
        c.structs("jaxval_attribute", attributes),
        c.structs("jaxval_tensor", inputs),
        c.structs("jaxval_tensor", outputs),
        c.structs("jaxval_allowed", list(map(_allowed, allowed, specs))),
        rescales.left_shift,
        NULL if codes is None else c.int32s(codes),
        NULL if reals is None else c.float32s(reals),
        Constant(f"JAXVAL_IS_{_worth(result)}"),
    )
    kind = f"{case.program.id} {to_json(call.attrs)} {to_json(qinfos)}"
    arena = sum(arena_bytes(each.first.lowest.nbytes) for each in allowed)
    return Packed(case, fields, result, wants_second_judge, kind, len(specs), arena)


def arena_bytes(output_bytes: int) -> int:
    return output_bytes + -output_bytes % _ALIGNMENT + 2 * GUARD


def is_decisive(result: Result) -> bool:
    """Whether it is grounds enough for ok, even if the kernel declines other cases."""
    return result.ok and Grounds().add(result, replace(result, status=UNSUPPORTED)).ok


def _worth(result: Result) -> str:
    return "DECISIVE" if is_decisive(result) else "CONCLUSIVE" if result.ok else "INCONCLUSIVE"


@np.errstate(all="ignore")
def _assessed(
    operator: Operator, case: Case, call: Call, model: Model, allowed: list[Allowed]
) -> tuple[Result, bool]:
    """How a pass is graded does not depend on the kernel, so the lowest values stand in for one."""
    specs = named_specs(operator, call)
    outputs = tuple(each.first.lowest.reshape(spec.shape) for each, spec in zip(allowed, specs))
    attempt = Attempt(pending(operator, case), operator, call, outputs, model, is_dense=False)
    result, found = attempt.assessed()
    if result.failed:
        raise Inexpressible("judge allows less than a range for each element would")
    may_draw = is_dense(case) and not found.saturated and any(x.size for x in outputs)
    return result, may_draw and second.is_needed(
        found, graded(found.joined_samples, specs), specs, model
    )


def _input(name: str, x: HostTensor, rescale: Rescale | None) -> Constant:
    qinfo = x.qinfo if isinstance(x, QArray) else None
    return _tensor(name, dtype_of(x), x.shape, _elements(values_of(x)), qinfo, rescale)


def _tensor(
    name: str,
    dtype: str,
    shape: Shape,
    data: Constant,
    qinfo: QuantInfo | None,
    rescale: Rescale | None,
) -> Constant:
    quantization: tuple[Constant | int, ...] = 0, NULL, NULL
    if qinfo:
        scale, zero_point = np.broadcast_arrays(qinfo.scale, qinfo.zero_point)
        quantization = scale.size, c.float32s(scale), c.int32s(zero_point)
    scaling: tuple[Constant | int, ...] = 0, NULL, NULL
    if rescale and qinfo:
        scaling = len(rescale.shift), *map(c.int32s, rescale)
    layout = len(shape), c.int32s(shape), math.prod(shape), data
    return c.struct(c.text(name), c.text(dtype), *layout, *quantization, c.struct(*scaling))


def _elements(values: np.ndarray) -> Constant:
    """Floats other than float32 go as their bits, and integers in whole bytes."""
    type = element_type(values.dtype)
    if type.is_float and type.name != "float32":
        return c.array(portable(values).view(f"u{values.itemsize}"))
    if type.is_float:
        return c.array(values)
    return c.array(values.astype(f"{'i' if type.lowest < 0 else 'u'}{values.itemsize}"))


def _allowed(allowed: Allowed, spec: OutputSpec) -> Constant:
    type, (first, others) = element_type(spec.dtype), allowed
    integers = "BOOL" if type.name == "bool" else "SIGNED" if type.lowest < 0 else "UNSIGNED"
    encoding = Constant("JAXVAL_FLOAT" if type.is_float else f"JAXVAL_{integers}")
    rest = c.int32s(others.at), _elements(others.lowest), _elements(others.highest)
    return c.struct(
        type.storage.itemsize,
        encoding,
        Keys(type).largest if type.is_float else 0,
        _elements(first.lowest),
        _elements(first.highest),
        others.at.size,
        *(rest if others.at.size else [NULL] * len(rest)),
    )


def _told(operator: Operator, call: Call) -> Attrs:
    """The output's own tensor has its quantization."""
    attrs = calls.with_groups(call.attrs, call.shapes[0]) | {"out_qinfo": None}
    if catalog.is_builtin(operator) and attrs.get("activation"):
        attrs["activation"] = resolve_activation(attrs["activation"])
    return attrs


def _attribute(name: str, value: AttrValue) -> Constant:
    leaves = list(_leaves(value))
    numbers = [x for x in leaves if x is None or isinstance(x, int | float)]
    words = ",".join(compact(x) for x in leaves if not (x is None or isinstance(x, int | float)))
    whole = [_INT32[0] if x is None else x for x in numbers]
    are_whole = all(_INT32[0] <= x <= _INT32[-1] and x == int(x) for x in whole)
    integers = c.int32s(whole) if numbers and are_whole else NULL
    reals = c.float32s([math.nan if x is None else x for x in numbers]) if numbers else NULL
    return c.struct(c.text(name), c.text(words), len(numbers), integers, reals)


def _leaves(value: AttrValue) -> Iterator[AttrValue]:
    if isinstance(value, tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
