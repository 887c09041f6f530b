"""The record that describes an operator to the rest of jaxval. Each of its parts has one job."""

# It hands on the names in which a record is written.
# ruff: noqa: F401

from dataclasses import dataclass

from jaxval.catalog.record.cases import CaseSpace, FillsByType, Wording
from jaxval.catalog.record.computation import Computation
from jaxval.catalog.record.contract import QUANTIZATION, Contract, Invalid
from jaxval.core.attributes import Attrs
from jaxval.core.call import Shapes


@dataclass(frozen=True, kw_only=True, eq=False)
class Operator(Wording, CaseSpace, Computation, Contract):
    """An operator, given by the fields of all four parts as keywords.

    Only `reference` and `bound` are required.

    - `Contract`: the calls that it accepts, and the shapes and dtypes that it returns.
    - `Computation`: the values that it may return.
    - `CaseSpace`: the programs and fills that a kernel is tested on.
    - `Wording`: what reports call its inputs, sizes and fills.
    """
