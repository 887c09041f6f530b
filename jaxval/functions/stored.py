"""A saved case holds its bound, so that it can be replayed without the spec."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxval.bounds.enclosure import Enclosure, Span
from jaxval.bounds.model import Model
from jaxval.cases.saved import SavedCase
from jaxval.catalog.record import Operator
from jaxval.core.call import Attachment, Call, OutputSpec
from jaxval.core.errors import UsageError
from jaxval.functions.calling import Convention, FlatKernel
from jaxval.targets.naming import Kernel


def flat_record(
    name: str,
    dtypes: Sequence[np.dtype[Any]],
    outputs: Callable[[Call], tuple[OutputSpec, ...]],
    bound: Callable[[Call, Model], tuple[Enclosure, ...]],
) -> Operator:
    """An operator with inputs of `dtypes` and no attributes, whose bound is its reference."""
    names = [dtype.name for dtype in dtypes]

    def reference(*inputs: Any) -> tuple[Any, ...]:
        return tuple(each.value for each in bound(Call(inputs, {}), Model()))

    kind = inspect.Parameter.POSITIONAL_ONLY
    parameters = [inspect.Parameter(f"input{i}", kind) for i in range(len(names))]
    vars(reference)["__signature__"] = inspect.Signature(parameters)
    return Operator(
        name=name,
        reference=reference,
        bound=bound,
        outputs=outputs,
        dtypes=(next((each for each in names if each != "bool"), "bool"),),
        input_dtypes=lambda dtype: dict(enumerate(names)),
        sketches=tuple,
        fills=lambda dtype, attrs: (),
    )


def attachment(
    convention: Convention, specs: Sequence[OutputSpec], enclosures: Sequence[Enclosure]
) -> Attachment:
    arrays, outputs = {}, []
    for i, (spec, enclosure) in enumerate(zip(specs, enclosures)):
        arrays[f"value{i}"] = np.asarray(enclosure.value)
        for j, span in enumerate(enclosure.spans):
            arrays |= {f"{part}{i}_{j}": np.asarray(x) for part, x in span._asdict().items()}
        outputs.append({"shape": spec.shape, "dtype": spec.dtype, "spans": len(enclosure.spans)})
    return Attachment({"convention": convention.to_json(), "outputs": outputs}, arrays)


def revived(saved: SavedCase, kernel: Kernel | str | None) -> tuple[Operator, Kernel | None]:
    """The operator of a saved case, good for its inputs alone, and `kernel` as it was called."""
    assert saved.attachment
    header, arrays = saved.attachment

    def enclosure(i: int, count: int) -> Enclosure:
        parts = ([arrays[f"{part}{i}_{j}"] for part in Span._fields] for j in range(count))
        main, *others = (Span(*each) for each in parts)
        return Enclosure(arrays[f"value{i}"], main.low, main.high, tuple(others))

    try:
        specs = tuple(OutputSpec(tuple(y["shape"]), y["dtype"]) for y in header["outputs"])
        enclosures = tuple(enclosure(i, y["spans"]) for i, y in enumerate(header["outputs"]))
        convention = Convention.from_json(header["convention"]) if kernel else None
    except (LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"the saved case has no valid bound: {error!r}") from None
    dtypes = [x.dtype for x in saved.call.inputs]
    operator = flat_record(saved.result.op, dtypes, lambda call: specs, lambda *_: enclosures)
    return operator, FlatKernel(kernel, convention, len(specs)) if kernel and convention else None
