"""The registry of fills. Each name has one meaning, and one line that describes it.

A fill says how to draw one tensor, or is a mix that names such a fill for each input, or both.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxval.cases.draw import Draw, Fit
from jaxval.core.dtypes import element_type
from jaxval.core.errors import UsageError, unknown
from jaxval.core.quantized import QuantInfo


class Mix(NamedTuple):
    """The fills of the three main inputs (q, k and v, say), and of the rest (a bias, say)."""

    first: str
    second: str = "normal"
    third: str = "normal"
    rest: str = "normal"


class Codes(NamedTuple):
    values: np.ndarray
    zero_point: int
    has_exact_scale: bool = False
    """Whether the scale must be a power of two, which makes sums exact."""
    scale: float | None = None
    """By default, a random one that suits the operator's span."""


Form = Callable[[Draw], np.ndarray]
CodeForm = Callable[[Draw, int], Codes]
Output = Callable[[Fit], QuantInfo]


@dataclass(frozen=True)
class FillRule:
    """What the name of a fill stands for. `description` is true of every form that it has."""

    name: str
    description: str
    floats: Form | None = None
    """Gives real values, which are then rounded. It gets no empty tensor and no scalar."""
    codes: CodeForm | None = None
    """Takes a random zero point, which it may keep."""
    integers: Form | None = None
    mix: Mix | None = None
    """For inputs that play different parts. By default, all but the first are `normal`."""
    pair: Callable[[Draw, Draw], tuple[np.ndarray, np.ndarray]] | None = None
    """For two inputs that broadcast, and whose values depend on each other."""
    attention: Callable[[Draw, np.ndarray, np.ndarray, np.ndarray, float], None] | None = None
    """Changes normal queries, keys and values (BHSD) in place, given the scale of the scores."""
    output: Output = Fit.spanning
    """The quantization of an output that holds codes."""

    @property
    def parts(self) -> Mix:
        return self.mix or Mix(self.name)

    def suits(self, dtype: str) -> bool:
        """Whether it is for inputs of `dtype`. One that has no form and no mix is for any."""
        if not (self.floats or self.codes or self.integers or self.pair or self.attention):
            return all(find(part).suits(dtype) for part in (self.mix or ())[:2])
        type = element_type(dtype)
        if type.is_quantized:
            return bool(self.codes)
        if type.is_float:
            return bool(self.floats or self.pair or self.attention)
        return bool(self.integers or self.pair)


FILLS: dict[str, FillRule] = {}


def declare(*rules: FillRule) -> None:
    for rule in rules:
        if rule.name in FILLS:
            raise ValueError(f"there is a fill {rule.name!r}: {FILLS[rule.name].description}")
        FILLS[rule.name] = rule


def float_fill(name: str, description: str, mix: Mix | None = None) -> Callable[[Form], None]:
    """A decorator that declares a fill which has a form for floats only."""
    return lambda form: declare(FillRule(name, description, form, mix=mix))


def code_fill(name: str, description: str, mix: Mix | None = None) -> Callable[[CodeForm], None]:
    """The same for codes."""
    return lambda form: declare(FillRule(name, description, codes=form, mix=mix))


def declare_mix(name: str, description: str, *parts: str) -> None:
    declare(FillRule(name, description, mix=Mix(*parts)))


def alike(name: str) -> Mix:
    return Mix(name, name, name, name)


def find(name: str) -> FillRule:
    """The rule of a fill, or of a later phase of it, such as `comb1.2`."""
    rule = FILLS.get(name.partition(".")[0])
    if rule is None:
        raise unknown("fill", name, sorted(FILLS))
    return rule


def float_form(name: str, dtype: str) -> Form:
    """The form of a fill for one tensor of floats."""
    form = find(name).floats
    if form is None:
        valid = ", ".join(sorted(rule.name for rule in FILLS.values() if rule.floats))
        raise UsageError(f"fill {name!r} is not for {dtype}. Valid: {valid}")
    return form


def meaning(fill: str, dtype: str) -> str:
    """Empty for a fill that only a user's own operator has, or that has no form for `dtype`."""
    rule = FILLS.get(fill)
    return rule.description if rule and rule.suits(dtype) else ""
