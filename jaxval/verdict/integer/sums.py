"""An output of codes as a fixed-point kernel makes it: an integer, rescaled and then activated.

An output of raw accumulators is that integer itself.
"""

from dataclasses import dataclass, replace

import numpy as np

from jaxval.bounds.codes import in_codes
from jaxval.bounds.enclosure import Enclosure, around
from jaxval.bounds.grid import Array
from jaxval.catalog.activation import activated
from jaxval.core.call import OutputSpec
from jaxval.verdict.assessment import Attempt
from jaxval.verdict.elements import compare_elements


@dataclass(frozen=True)
class Sums:
    """The arrays have an entry for each element of the flattened output, or for some of them.

    A suspect changes `total` or `unit`, and asks whether that gives the kernel's `codes`.
    """

    attempt: Attempt
    spec: OutputSpec
    codes: np.ndarray
    total: np.ndarray
    """Whole numbers, in float64: sums after the zero points are taken off, with any bias."""
    unit: np.ndarray
    """The real value of a total of 1."""
    slack: Array
    """What the bound allows on either side before the activation, in real units."""

    @classmethod
    def of(cls, attempt: Attempt) -> "Sums | None":
        """None if the operator rescales no integer, or if those integers give the codes as it is.

        They do if the output has failed only against a pinned arithmetic.
        """
        operator, call = attempt.operator, attempt.call
        plain = call.with_attrs(activation=None) if "activation" in call.attrs else call
        real, spec = operator.bound(plain, attempt.model), operator.output_specs(call)[0]
        if not isinstance(real, Enclosure) or real.multiplier is None:
            return None
        value, unit, slack = (
            np.broadcast_to(each, spec.shape).ravel()
            for each in (real.value, real.multiplier, (real.high - real.low) / 2)
        )
        total = np.rint(value / unit)
        sums = cls(attempt, spec, attempt.outputs[0].ravel(), total, unit, slack)
        is_whole = np.allclose(value / unit, total, rtol=1e-12, atol=1e-3)
        return sums if is_whole and not sums.fit() else None

    @property
    def multiplier(self) -> np.ndarray:
        """From a total to steps of the output."""
        return self.unit / self.spec.affine.scale

    def at(self, places: np.ndarray) -> "Sums":
        arrays = self.codes, self.total, self.unit, self.slack
        return Sums(self.attempt, self.spec, *(each[places] for each in arrays))

    def plus(self, change: Array) -> "Sums":
        return replace(self, total=self.total + change)

    def wrong(self) -> np.ndarray:
        """A mask of the codes that these sums cannot give. Leading axes may hold alternatives."""
        call, model = self.attempt.call, self.attempt.model
        real = replace(around(self.total * self.unit, self.slack), multiplier=self.unit)
        allowed = activated(real, call, model)
        allowed = in_codes(allowed, self.spec.affine) if self.spec.qinfo else allowed
        codes = np.broadcast_to(self.codes, np.shape(real.value))
        wrong = compare_elements(codes, allowed, self.spec, model).wrong
        return np.zeros(codes.shape, bool) if wrong is None else wrong

    def fit(self) -> bool:
        return not self.wrong().any()
