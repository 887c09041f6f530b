"""The record that describes an operator to the rest of jaxval. Each of its parts has one job."""

from dataclasses import dataclass

from jaxval.catalog.record.computation import Computation
from jaxval.catalog.record.contract import QUANTIZATION, Contract, Invalid
from jaxval.catalog.record.space import Arranged, CaseSpace, FillsByType, Sketch
from jaxval.catalog.record.wording import Wording
from jaxval.core.attributes import Attrs
from jaxval.core.call import Shapes

__all__ = [
    "QUANTIZATION",
    "Arranged",
    "Attrs",
    "FillsByType",
    "Invalid",
    "Operator",
    "Shapes",
    "Sketch",
]


@dataclass(frozen=True, kw_only=True, eq=False)
class Operator(Wording, CaseSpace, Computation, Contract):
    """An operator, given by the fields of all four parts as keywords.

    Only `reference` and `bound` are required.

    - `Contract`: the calls that it accepts, and the shapes and dtypes that it returns.
    - `Computation`: the values that it may return.
    - `CaseSpace`: the programs and fills that a kernel is tested on.
    - `Wording`: what reports call its inputs, sizes and fills.
    """
