"""A record for an operator that is known only by its bound."""

import inspect
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model
from jaxval.catalog.record import Operator
from jaxval.core.call import Call, OutputSpec
from jaxval.targets.naming import Kernel


def with_signature(function: Kernel, parameters: Iterable[inspect.Parameter]) -> Kernel:
    """A record reads its inputs and attributes from the signature of its reference."""
    function.__signature__ = inspect.Signature(list(parameters))  # type: ignore[attr-defined]
    return function


def flat_record(
    name: str,
    dtypes: Sequence[np.dtype],
    outputs: Callable[[Call], tuple[OutputSpec, ...]],
    bound: Callable[[Call, Model], tuple[Enclosure, ...]],
) -> Operator:
    """An operator with inputs of `dtypes` and no attributes, whose bound is its reference."""
    names = [dtype.name for dtype in dtypes]

    def reference(*inputs: np.ndarray) -> tuple[ArrayLike, ...]:
        return tuple(each.value for each in bound(Call(inputs, {}), Model()))

    kind = inspect.Parameter.POSITIONAL_ONLY
    parameters = [inspect.Parameter(f"input{i}", kind) for i in range(len(names))]
    return Operator(
        name=name,
        reference=with_signature(reference, parameters),
        bound=bound,
        outputs=outputs,
        dtypes=(next((each for each in names if each != "bool"), "bool"),),
        input_dtypes=lambda dtype: dict(enumerate(names)),
        fills=lambda dtype, attrs: (),
    )
