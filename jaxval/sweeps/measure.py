"""The catalogue's verdict on each of some outputs, with its error in ULP, and their tally."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.grid import FloatGrid, grid_of, nearest_above, nearest_below
from jaxval.bounds.model import Model
from jaxval.catalog import Operator
from jaxval.core.call import Call
from jaxval.core.quantized import QuantInfo, values_of
from jaxval.verdict.blocks import enclosures
from jaxval.verdict.elements import compare_elements

FAILURES_KEPT = 5
LOWEST_EXPONENT, BINADES = -149, 277
"""Those of float32, subnormals included. Every other dtype's lie among them."""


class Point(NamedTuple):
    """One input and what became of it. For a quantized dtype the values are codes."""

    input: float
    bits: str
    actual: float
    expected: float
    error: float
    """In ULP of the expected value. Infinite where a NaN or an infinity does not match."""
    status: str
    """`pass`, `fail`, or `flushed` for a pass that has read or written a subnormal as zero."""
    quantization: tuple[QuantInfo, ...] = ()
    """Of the input and the output."""


class Measured:
    """Some inputs and their outputs. Each array has an element for each of them."""

    @np.errstate(all="ignore")
    def __init__(self, operator: Operator, call: Call, output: np.ndarray, model: Model) -> None:
        """`call` has one vector as its input, and `output` has the right shape and dtype."""
        specs, (x,) = operator.output_specs(call), call.inputs
        self.inputs, self.grid = values_of(x), grid_of(specs[0].storage)
        self.quantization = tuple(filter(None, (getattr(x, "qinfo", None), specs[0].qinfo)))

        def verdict(model: Model) -> tuple[Enclosure, np.ndarray]:
            (enclosure,) = enclosures(operator, call, specs, model)
            wrong = compare_elements(output, enclosure, specs[0], model).wrong
            return enclosure, np.zeros(output.shape, bool) if wrong is None else wrong

        strict = replace(model, subnormals="keep")
        self.enclosure, is_strictly_wrong = verdict(strict)
        self.is_wrong = is_strictly_wrong
        if model != strict and is_strictly_wrong.any():
            self.is_wrong = is_strictly_wrong & verdict(model)[1]
        actual, expected, grid = output.astype(np.float64), self.enclosure.value, self.grid
        if specs[0].qinfo:  # a quantized NaN may be any code
            expected = np.where(np.isnan(expected), actual, grid.limit(expected))
        is_nearest = (
            (actual == nearest_below(expected, grid))
            | (actual == nearest_above(expected, grid))
            | (np.isnan(actual) & np.isnan(expected))
        )
        error = np.abs(actual - expected) / grid.spacing(expected)
        self.error = np.where(np.isfinite(error), error, np.where(is_nearest, 0.0, np.inf))
        is_flushed = is_strictly_wrong
        if isinstance(grid, FloatGrid) and model.flushes(grid.format):
            is_lost = (actual == 0) & (np.abs(expected) < grid.format.tiny) & ~is_nearest
            is_flushed = is_flushed | is_lost
        self.actual, self.expected = actual, expected
        self.is_nearest, self.is_flushed = is_nearest & ~self.is_wrong, is_flushed & ~self.is_wrong

    @np.errstate(invalid="ignore")
    def point(self, i: int) -> Point:
        x = self.inputs[i : i + 1]
        bits = f"0x{x.view(f'u{x.itemsize}')[0]:0{2 * x.itemsize}x}"
        status = "fail" if self.is_wrong[i] else "flushed" if self.is_flushed[i] else "pass"
        actual, expected, error = (float(a[i]) for a in (self.actual, self.expected, self.error))
        return Point(float(x[0]), bits, actual, expected, error, status, self.quantization)


@dataclass
class SweepTally:
    """What a sweep has found so far, in memory that does not grow."""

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
    errors: np.ndarray = field(default_factory=lambda: np.full((2, BINADES), -1.0))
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
        failures = [measured.point(int(i)) for i in wrong]
        self._keep(None if is_excused[worst] else measured.point(worst), failures)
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
