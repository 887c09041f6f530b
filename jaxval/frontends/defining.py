"""An operator of the user's own, from a plain JAX function and the shapes of its inputs."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model
from jaxval.cases.inputs import Input
from jaxval.catalog.record import Attrs, Operator
from jaxval.core.attributes import AttrValue, parse_plain
from jaxval.core.call import Call
from jaxval.core.dtypes import FLOATS, dtype_name, is_float
from jaxval.core.errors import choose, require
from jaxval.frontends.calling import Convention, PyTree
from jaxval.frontends.flat import with_signature
from jaxval.frontends.spec import Spec
from jaxval.targets.naming import Kernel

_MIXED = inspect.Parameter("mixed_precision", inspect.Parameter.KEYWORD_ONLY, default=True)


def define(
    spec: Kernel,
    *inputs: Input | Sequence[int | str],
    name: str | None = None,
    dtypes: Iterable[DTypeLike] | str = FLOATS,
    attributes: Mapping[str, Sequence[AttrValue]] | None = None,
) -> Operator:
    """An operator whose reference, bound and cases all follow from `spec`.

    Args:
        spec: takes arrays by position and attributes by keyword only. It is run in float32 and
            rounded once, unless a case has `mixed_precision=False`.
        inputs: a shape or an `Input` for each array. A float one takes the dtype of the case.
        attributes: the values to try for each. The default is tried too.
    """
    require(callable(spec), f"spec must be callable, got {type(spec).__name__}")
    described = [each if isinstance(each, Input) else Input(each) for each in inputs]
    require(not any(x.mutable for x in described), "mutable inputs are for check_function")
    signature = _signature(spec, described)
    listed = [dtypes] if isinstance(dtypes, str) else dtypes
    names = tuple(choose("dtype", dtype_name(dtype), FLOATS) for dtype in listed)
    require(names, "dtypes is empty")
    defined = _Defined(spec, described, names[0], _choices(signature, attributes or {}))

    def reference(*arrays: np.ndarray, **attrs: AttrValue) -> PyTree:
        values = [each.value for each in defined.bound(Call(arrays, attrs), Model())]
        return tuple(values) if len(values) > 1 else values[0]

    def implementation(*arrays: jax.Array, **attrs: AttrValue) -> PyTree:
        return _rounded_once(spec, *arrays, **attrs)

    reference.__doc__ = spec.__doc__
    others = {i: x.dtype.name for i, x in enumerate(described) if not is_float(x.dtype)}
    drawn = frozenset(i for i, x in enumerate(described) if x.draw)
    usual = {name: values[0] for name, values in defined.choices.items()} | {_MIXED.name: True}
    return Operator(
        name=name or getattr(spec, "__name__", ""),
        reference=with_signature(reference, signature.parameters.values()),
        implementation=implementation,
        bound=defined.bound,
        instance=lambda call, model: defined.at(call.attrs, call.dtype).instance(call, model),
        output_shape=lambda *shapes, **attrs: defined.at(attrs).program(shapes).outputs[0].shape,
        outputs=lambda call: defined.at(call.attrs, call.dtype).outputs(call),
        dtypes=names,
        input_dtypes=lambda dtype: others,
        attributes=dict.fromkeys(defined.choices, parse_plain),
        extras=(_MIXED.name,),
        check=lambda shapes, attrs: defined.at(attrs).check(shapes, attrs),
        check_values=lambda call: defined.at(call.attrs).filler.check_values(call),
        space=defined.at(usual).space(**{n: tuple(each) for n, each in defined.choices.items()}),
        fills_at=lambda shapes, attrs: defined.at(attrs).filler.names(shapes, attrs),
        is_scaled_up=lambda *arguments: defined.at(arguments[2]).is_scaled_up(*arguments),
        given_inputs=drawn,
        drawn_inputs=drawn,
        inputs=lambda request: defined.at(request.attrs, request.draw.dtype).filler.arrays(request),
        terms=lambda shapes, attrs: defined.at(attrs).terms(shapes, attrs),
        has_convolution=lambda call: defined.at(call.attrs).has_convolution(call),
        describe_fill=lambda *what: defined.at(usual).filler.describe(*what),
        describe_sizes=lambda shapes: defined.at(usual).describe_sizes(shapes),
    )


@dataclass
class _Defined:
    """A function with attributes, which is another `Spec` for each of their values and dtypes."""

    spec: Kernel
    inputs: list[Input]
    first_dtype: str
    choices: dict[str, list[AttrValue]]
    _specs: dict[tuple[str, str], Spec] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_specs": {}}

    def at(self, attrs: Attrs, dtype: str = "") -> Spec:
        dtype = dtype if dtype in FLOATS else self.first_dtype
        key = dtype, repr(sorted(attrs.items()))
        if key not in self._specs:
            inputs = [replace(x, dtype=dtype) if is_float(x.dtype) else x for x in self.inputs]
            convention = Convention.of(tuple(inputs), lambda leaf: True, gradients=False)
            function = partial(_rounded_once, self.spec, **attrs)
            names = convention.input_names(self.spec)
            # Under this model a bound allows for flushed subnormals only when it is asked to.
            model = Model(subnormals="keep")
            self._specs[key] = Spec(function, convention, inputs, {}, model, names=names)
        return self._specs[key]

    def bound(self, call: Call, model: Model) -> tuple[Enclosure, ...]:
        return self.at(call.attrs, call.dtype).bound(call, model)


def _rounded_once(
    spec: Kernel, /, *arrays: jax.Array, mixed_precision: bool = True, **attrs: AttrValue
) -> PyTree:
    def converted(tree: PyTree, dtype: DTypeLike) -> PyTree:
        return jax.tree.map(lambda x: x.astype(dtype) if is_float(x.dtype) else x, tree)

    dtype = next(x.dtype for x in arrays if is_float(x.dtype))
    outputs = spec(*converted(arrays, np.float32 if mixed_precision else dtype), **attrs)
    return converted(outputs, dtype)


def _signature(spec: Kernel, inputs: list[Input]) -> inspect.Signature:
    parameters = list(inspect.signature(spec).parameters.values())
    arrays = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]
    require(
        len(arrays) == len(inputs),
        f"give a shape for each of {', '.join(arrays)}, not {len(inputs)}. "
        "Attributes go after a * in the spec's signature",
    )
    first = next((x for x in inputs if x.dtype != bool), None)
    require(first and is_float(first.dtype), "the first input that is no mask must be a float")
    require(all(p.name != _MIXED.name for p in parameters), "jaxval adds mixed_precision itself")
    return inspect.Signature([*parameters, _MIXED])


def _choices(
    signature: inspect.Signature, given: Mapping[str, Sequence[AttrValue]]
) -> dict[str, list[AttrValue]]:
    *keywords, _ = (p for p in signature.parameters.values() if p.kind == p.KEYWORD_ONLY)
    for name, values in given.items():
        choose("attribute", name, [p.name for p in keywords])
        require(isinstance(values, list | tuple), f"give a list of values for {name}")
    choices = {}
    for p in keywords:
        default = [] if p.default is p.empty else [p.default]
        values = [*default, *given.get(p.name, ())]
        require(values, f"{p.name} has no default: list its values in attributes")
        choices[p.name] = list(dict.fromkeys(parse_plain(p.name, value) for value in values))
    return choices
