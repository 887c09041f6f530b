"""The catalogue's verdict on each of some outputs, with its error in ULP. All in NumPy."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.grid import FloatGrid, Grid, grid_of, nearest_above, nearest_below
from jaxval.bounds.model import Model
from jaxval.catalog import Operator
from jaxval.core.call import Call
from jaxval.core.quantized import QuantInfo, values_of
from jaxval.verdict.comparison import enclosures
from jaxval.verdict.elements import compare_elements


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


@dataclass(frozen=True)
class Measured:
    """Some inputs and their outputs. Each array has an element for each of them."""

    call: Call
    grid: Grid
    enclosure: Enclosure
    actual: np.ndarray
    expected: np.ndarray
    error: np.ndarray
    is_nearest: np.ndarray
    is_wrong: np.ndarray
    is_flushed: np.ndarray
    quantization: tuple[QuantInfo, ...]

    @property
    def inputs(self) -> np.ndarray:
        return values_of(self.call.inputs[0])

    @np.errstate(invalid="ignore")
    def point(self, i: int) -> Point:
        x = self.inputs[i : i + 1]
        bits = f"0x{x.view(f'u{x.itemsize}')[0]:0{2 * x.itemsize}x}"
        status = "fail" if self.is_wrong[i] else "flushed" if self.is_flushed[i] else "pass"
        actual, expected, error = (float(a[i]) for a in (self.actual, self.expected, self.error))
        return Point(float(x[0]), bits, actual, expected, error, status, self.quantization)


@np.errstate(all="ignore")
def measure(operator: Operator, call: Call, output: np.ndarray, model: Model) -> Measured:
    """`call` has one vector as its input, and `output` has the right shape and dtype."""
    specs = operator.output_specs(call)
    grid = grid_of(specs[0].storage)

    def verdict(model: Model) -> tuple[Enclosure, np.ndarray]:
        (enclosure,) = enclosures(operator, call, specs, model)
        wrong = compare_elements(output, enclosure, specs[0], model).wrong
        return enclosure, np.zeros(output.shape, bool) if wrong is None else wrong

    strict = replace(model, subnormals="keep")
    enclosure, is_strictly_wrong = verdict(strict)
    is_wrong = is_strictly_wrong
    if model != strict and is_strictly_wrong.any():
        is_wrong = is_strictly_wrong & verdict(model)[1]
    actual, expected = output.astype(np.float64), enclosure.value
    if specs[0].qinfo:
        # A quantized NaN may be any code.
        expected = np.where(np.isnan(expected), actual, grid.limit(expected))
    is_nearest = (
        (actual == nearest_below(expected, grid))
        | (actual == nearest_above(expected, grid))
        | (np.isnan(actual) & np.isnan(expected))
    )
    error = np.abs(actual - expected) / grid.spacing(expected)
    error = np.where(np.isfinite(error), error, np.where(is_nearest, 0.0, np.inf))
    is_flushed = is_strictly_wrong
    if isinstance(grid, FloatGrid) and model.flushes(grid.format):
        is_lost = (actual == 0) & (np.abs(expected) < grid.format.tiny) & ~is_nearest
        is_flushed = is_flushed | is_lost
    qinfos = (getattr(call.inputs[0], "qinfo", None), specs[0].qinfo)
    return Measured(
        call=call,
        grid=grid,
        enclosure=enclosure,
        actual=actual,
        expected=expected,
        error=error,
        is_nearest=is_nearest & ~is_wrong,
        is_wrong=is_wrong,
        is_flushed=is_flushed & ~is_wrong,
        quantization=tuple(filter(None, qinfos)),
    )
