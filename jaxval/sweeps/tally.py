"""What a sweep has found so far, in memory that does not grow."""

from dataclasses import dataclass, field

import numpy as np

from jaxval.sweeps.measure import Measured, Point

FAILURES_KEPT = 5
LOWEST_EXPONENT, BINADES = -149, 277
"""Those of float32, subnormals included. Every other dtype's lie among them."""


def _no_binades() -> np.ndarray:
    return np.full((2, BINADES), -1.0)


@dataclass
class SweepTally:
    tried: int = 0
    nearest: int = 0
    flushed: int = 0
    wrong: int = 0
    """Confirmed by NumPy."""
    uncounted: int = 0
    """Inputs in blocks that are known to fail, whose other failures were not counted."""
    judged: int = 0
    """Inputs that NumPy saw."""
    worst: Point | None = None
    failures: list[Point] = field(default_factory=list)
    errors: np.ndarray = field(default_factory=_no_binades)
    """The worst error by the input's sign and binade, or -1 where there was no input."""
    failing: np.ndarray = field(default_factory=lambda: np.zeros((2, BINADES), bool))

    def count(self, measured: Measured) -> None:
        self.tried += measured.error.size
        self.nearest += int(np.count_nonzero(measured.is_nearest))
        self.flushed += int(np.count_nonzero(measured.is_flushed))
        self.wrong += int(np.count_nonzero(measured.is_wrong))
        self.note(measured)

    @np.errstate(invalid="ignore")
    def note(self, measured: Measured) -> None:
        """Takes in the extremes, and leaves the counts alone."""
        self.judged += measured.error.size
        # An overflow or a flushed zero that the bound allows has no size in ULP.
        is_excused = measured.is_flushed | (np.isinf(measured.error) & ~measured.is_wrong)
        error = np.where(is_excused, 0.0, measured.error)
        wrong = np.flatnonzero(measured.is_wrong)
        if wrong.size > FAILURES_KEPT:
            wrong = wrong[np.argsort(-error[wrong], kind="stable")[:FAILURES_KEPT]]
        worst = int(np.argmax(np.where(is_excused, -1.0, error)))
        self._keep(
            None if is_excused[worst] else measured.point(worst),
            [measured.point(int(i)) for i in wrong],
        )
        x = measured.inputs.astype(np.float64)
        shown = np.isfinite(x) & (x != 0)
        cells = (np.frexp(x)[1] + np.signbit(x) * BINADES - 1 - LOWEST_EXPONENT)[shown]
        np.maximum.at(self.errors.reshape(-1), cells, error[shown])
        self.failing.reshape(-1)[cells[measured.is_wrong[shown]]] = True

    def merge(self, other: "SweepTally") -> None:
        for name in ("tried", "nearest", "flushed", "wrong", "uncounted", "judged"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self._keep(other.worst, other.failures)
        self.errors = np.maximum(self.errors, other.errors)
        self.failing |= other.failing

    def _keep(self, worst: Point | None, failures: list[Point]) -> None:
        self.worst = min(filter(None, (self.worst, worst)), key=_worst_first, default=None)
        distinct = {(p.bits, p.quantization): p for p in (*self.failures, *failures)}
        self.failures = sorted(distinct.values(), key=_worst_first)[:FAILURES_KEPT]


def _worst_first(point: Point) -> tuple[float, str]:
    return -point.error, point.bits
