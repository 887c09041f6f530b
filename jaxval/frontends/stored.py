"""A saved case holds its bound, so that it can be replayed without the spec."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from jaxval.bounds.enclosure import Drawn, Enclosure, Picks, Span
from jaxval.bounds.model import Model
from jaxval.cases.saved import SavedCase
from jaxval.catalog.record import Operator
from jaxval.catalog.record.computation import Bound, enclosed
from jaxval.core.boxes import Box, patch_around
from jaxval.core.call import Attachment, Call, OutputSpec, Shape
from jaxval.core.encoding import JsonObject
from jaxval.core.errors import UsageError
from jaxval.core.result import Result
from jaxval.frontends.calling import Convention, FlatKernel
from jaxval.frontends.flat import flat_record
from jaxval.graph.instance import Instance
from jaxval.targets.naming import Kernel

_MOST_ELEMENTS_SAVED = 2**23


def saved_bounds(
    bound: Bound,
    instance: Callable[[Call, Model], Instance] | None,
    call: Call,
    specs: Sequence[OutputSpec],
    model: Model,
    failure: Result,
) -> tuple[tuple[Enclosure, ...], tuple[Box, ...]]:
    """The enclosure of each output, and the patches that those cover if they are not whole."""
    patches = _patches(specs, failure) if instance and instance(call, model).can_be_cut else ()

    def in_patches(call: Call, model: Model) -> tuple[Enclosure, ...]:
        assert instance
        parts = itertools.starmap(instance(call, model).narrowed, enumerate(patches))
        return tuple(part.enclosures[0] for part in parts)

    return enclosed(in_patches if patches else bound, call, specs, model), patches


def _patches(specs: Sequence[OutputSpec], failure: Result) -> tuple[Box, ...]:
    """The whole bound of a large output would take gigabytes. Empty if it is small enough."""
    elements = sum(math.prod(spec.shape) for spec in specs)
    if elements * (1 + failure.draws) <= _MOST_ELEMENTS_SAVED:
        return ()
    worst = failure.mismatch.index if failure.mismatch else ()

    def patch(shape: Shape) -> Box:
        is_inside = len(worst) == len(shape) and all(at < size for at, size in zip(worst, shape))
        return patch_around(worst if is_inside else (0,) * len(shape), shape)

    return tuple(patch(spec.shape) for spec in specs)


def attachment(
    convention: Convention,
    specs: Sequence[OutputSpec],
    enclosures: Sequence[Enclosure],
    int64_inputs: Collection[int],
    draws: int,
    strides: Mapping[int, Shape] = MappingProxyType({}),
    given_inputs: Collection[int] = (),
    patches: Sequence[Box] = (),
) -> Attachment:
    arrays, outputs = {}, []
    for i, (spec, enclosure) in enumerate(zip(specs, enclosures)):
        arrays[f"value{i}"] = np.asarray(enclosure.value)
        if enclosure.integers is not None:
            arrays[f"integers{i}"] = np.asarray(enclosure.integers)
        if enclosure.picks:
            arrays[f"keys{i}"], arrays[f"axis{i}"] = map(np.asarray, enclosure.picks)
        if draws and (drawn := enclosure.drawing.draws(draws)):
            arrays[f"exact{i}"], arrays[f"draws{i}"] = drawn.value, np.stack(drawn.each)
        for j, span in enumerate(enclosure.spans):
            arrays |= {f"{part}{i}_{j}": np.asarray(x) for part, x in span._asdict().items()}
        about = {"shape": spec.shape, "dtype": spec.dtype, "name": spec.name}
        outputs.append(about | {"spans": len(enclosure.spans)})
    header = {"convention": convention.to_json(), "int64_inputs": sorted(int64_inputs)}
    header |= {"strides": list(strides.items()), "given_inputs": sorted(given_inputs)}
    if patches:
        header["patches"] = [[(line.start, line.stop) for line in box] for box in patches]
    return Attachment(header | {"outputs": outputs}, arrays)


def revived(saved: SavedCase, kernel: Kernel | str | None) -> tuple[Operator, Kernel | None]:
    """The operator of a saved case, good for its inputs alone, and `kernel` as it was called."""
    assert saved.attachment
    header, arrays = saved.attachment

    def enclosure(i: int, count: int) -> Enclosure:
        parts = ([arrays[f"{part}{i}_{j}"] for part in Span._fields] for j in range(count))
        main, *others = (Span(*each) for each in parts)
        value, integers = arrays[f"value{i}"], arrays.get(f"integers{i}")
        bound = Enclosure(value, main.low, main.high, tuple(others), integers=integers)
        if f"keys{i}" in arrays:
            bound = replace(bound, picks=Picks(arrays[f"keys{i}"], int(arrays[f"axis{i}"])))
        if f"draws{i}" not in arrays:
            return bound
        drawn = Drawn(arrays[f"exact{i}"], list(arrays[f"draws{i}"]))
        return replace(bound, drawn=lambda seed: None if seed else drawn, is_deep=True)

    def spec(about: JsonObject) -> OutputSpec:
        shape, dtype, name = tuple(about["shape"]), about["dtype"], str(about.get("name", ""))
        return OutputSpec(shape, dtype, may_be_int64=dtype == "int32", name=name)

    try:
        specs = tuple(map(spec, header["outputs"]))
        wide = frozenset(header.get("int64_inputs", ()))
        enclosures = tuple(enclosure(i, y["spans"]) for i, y in enumerate(header["outputs"]))
        strides = {i: tuple(map(int, each)) for i, each in header.get("strides", ())}
        given = frozenset(header.get("given_inputs", ()))
        patches = tuple(tuple(range(*ends) for ends in box) for box in header.get("patches", ()))
        convention = Convention.from_json(header["convention"]) if kernel else None
    except (LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"the saved case has no valid bound: {error!r}") from None
    dtypes = [x.dtype for x in saved.call.inputs]
    operator = flat_record(saved.result.op, dtypes, lambda call: specs, lambda *_: enclosures)
    operator = replace(
        operator,
        int64_inputs=lambda library: () if library == "jax" else wide,
        strides=strides,
        patches=patches,
        given_inputs=given,
        mutable_inputs=frozenset(convention.mutable if convention else ()),
        input_labels=saved.input_names,
    )
    return operator, FlatKernel(kernel, convention, len(specs)) if kernel and convention else None
