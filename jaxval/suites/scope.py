"""Which cases of one operator are asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jaxval.catalog.record import QUANTIZATION, Attrs, Shapes
from jaxval.catalog.record.contract import Contract
from jaxval.core.attributes import AttrValue
from jaxval.core.case import CALL, DYNAMIC, FINITE, IN_PLACE, JIT, RUNTIME, Program
from jaxval.core.dtypes import element_type
from jaxval.core.errors import require
from jaxval.core.handovers import CONTIGUOUS
from jaxval.targets.interface import Interface

SUITES = ("quick", "full", "fusion", "acl", "acl-nightly")
ASSUMPTIONS = (FINITE, CONTIGUOUS)
OPT_INS = (JIT, IN_PLACE, DYNAMIC, RUNTIME, "empty", "per_channel", "always_per_channel")


class ModelLayer(NamedTuple):
    op: str
    dtype: str
    shapes: Shapes
    attrs: tuple[tuple[str, AttrValue], ...]
    per_channel: bool
    recipe: tuple[tuple[str, AttrValue], ...]
    """The quantization of its inputs, as a fill holds it."""


class ModelLayers(NamedTuple):
    source: str
    """The name of the file, and a checksum of its layers."""
    layers: tuple[ModelLayer, ...]
    left_out: tuple[str, ...]


@dataclass(frozen=True)
class Scope:
    suite: str
    dtypes: tuple[str, ...]
    pins: Mapping[str, AttrValue] = field(default_factory=dict)
    opt_in: frozenset[str] = frozenset()
    size: int = 1
    shapes: tuple[Shapes, ...] = ()
    """The user's own, in place of the suite's."""
    assume: frozenset[str] = frozenset()
    judges_memory: bool = True
    layers: tuple[ModelLayer, ...] = ()
    """Those of a model, in place of the suite's programs."""

    def allows(self, feature: str, interface: Interface) -> bool:
        return not feature or interface.own or feature in self.opt_in

    def fixed(self, operator: Contract, interface: Interface) -> Attrs:
        """The pins, and the defaults of the attributes that the kernel does not name."""
        unnamed = [name for name in operator.attribute_names if name not in interface.attributes]
        for name in unnamed:
            require(
                name in operator.defaults or name in self.pins,
                f"the kernel does not take {name}, which has no default: pin it, as {name}=...",
            )
        return {name: operator.defaults.get(name) for name in unnamed} | dict(self.pins)

    def program(
        self, operator: Contract, interface: Interface, dtype: str, shapes: Shapes, attrs: Attrs
    ) -> Program:
        ignored = () if operator.gives_codes(dtype, attrs) else QUANTIZATION
        changed = tuple(
            (name, attrs[name])
            for name in operator.attribute_names
            if name not in ignored and attrs[name] != operator.defaults.get(name, ...)
        )
        mode = JIT if self.allows(JIT, interface) else CALL
        program = Program(operator.name, dtype, shapes[: interface.most_inputs], changed, mode)
        may_be_infinite = element_type(dtype).is_float
        is_finite = FINITE in self.assume and may_be_infinite
        return replace(program, variants=(FINITE,)) if is_finite else program
