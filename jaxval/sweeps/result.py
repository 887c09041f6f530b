"""What `jaxval.sweep` returns, and its text, with a plot of its error by binade."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from jaxval.core.encoding import compact
from jaxval.core.grounds import Grounds
from jaxval.core.result import INCONCLUSIVE, PASS, Judged, Result
from jaxval.sweeps.measure import LOWEST_EXPONENT, Point, SweepTally

_WIDTH, _HEIGHT, _MARGIN = 70, 6, 9
_LARGEST_LINEAR = 32
"""A plot of larger errors than so many ULP gets a logarithmic scale."""


@dataclass
class Sweep(Judged):
    op: str
    dtype: str
    kernel: str
    device: str
    stride: int
    tally: SweepTally = field(default_factory=SweepTally)
    special_values: list[Point] = field(default_factory=list)
    quantizations: int = 0
    status: str = PASS
    detail: str = ""
    """Why the sweep stopped short: a traceback, or a wrong shape."""
    grounds: Grounds = field(default_factory=Grounds)

    @property
    def ok(self) -> bool:
        return self.grounds.ok

    @property
    def exit_status(self) -> int:
        return self.grounds.exit_status

    @property
    def tried(self) -> int:
        return self.tally.tried

    @property
    def wrong(self) -> int:
        """How many inputs fail. It is a lower limit where failures are widespread."""
        return max(self.tally.wrong, len(self.failures))

    @property
    def failures(self) -> list[Point]:
        """The worst few."""
        return self.tally.failures

    @property
    def worst(self) -> Point | None:
        """The input with the largest error in ULP, flushed subnormals apart."""
        return self.tally.worst

    @property
    def correctly_rounded(self) -> float:
        return self.tally.nearest / max(self.tried, 1)

    def stop(self, why: Result) -> None:
        self.status, self.detail = why.status, why.detail
        if why.failed:
            self.grounds.add(why)

    def __repr__(self) -> str:
        return f"<Sweep {self.op} {self.dtype}: {self.status} on {self.tried:,} inputs>"

    def __str__(self) -> str:
        parts = [[f"{self.kernel} as {self.op}, {self.dtype}, on {self.device}"]]
        if self.tried:
            parts += [list(_figures(self)), list(_plots(self.tally))]
        if self.special_values:
            parts.append(["special values:", *_points(self.special_values)])
        if self.failures:
            parts.append(["worst failures:", *_points(self.failures)])
        return "\n\n".join(filter(None, [*map("\n".join, parts), self.detail, _verdict(self)]))


def _figures(sweep: Sweep) -> Iterator[str]:
    tally, inputs = sweep.tally, f"{sweep.tried:,}"
    if sweep.stride > 1:
        inputs += f", at a stride of {sweep.stride:,}"
    if count := sweep.quantizations:
        inputs += f", under {count} {'quantizations' if count > 1 else 'quantization'}"
    yield f"inputs             {inputs}"
    yield f"judged by NumPy    {min(tally.judged, sweep.tried):,}"
    if worst := sweep.worst:
        yield f"worst error        {worst.error:.3g} ULP at {_number(worst.input)} ({worst.bits})"
    share = math.floor(sweep.correctly_rounded * 1e6) / 1e6  # 100% only if it is all of them
    yield f"correctly rounded  {share:.4%}"
    if tally.flushed:
        yield f"flushed subnormals {tally.flushed:,}, which subnormals='any' accepts"


def _verdict(sweep: Sweep) -> str:
    if sweep.ok:
        return f"ok: all {sweep.tried:,} inputs are within bounds"
    if sweep.status == INCONCLUSIVE:
        return f"NOT OK: {sweep.grounds.gaps[0].what}"
    if sweep.detail or not sweep.failures:
        return f"{sweep.status.upper()}: stopped after {sweep.tried:,} inputs"
    least = "at least " if sweep.tally.uncounted else ""
    return f"FAILED: {least}{sweep.wrong:,} of {sweep.tried:,} outputs are wrong"


def _points(points: list[Point]) -> Iterator[str]:
    yield f"  {'input':>15} {'bits':>10} {'got':>15} {'expected':>15} {'ULP':>8}"
    quantization = None
    for p in points:
        if p.quantization and p.quantization != quantization:
            quantization = p.quantization
            yield f"  scale@zero point {' to '.join(map(compact, quantization))}"
        x, actual, expected = map(_number, (p.input, p.actual, p.expected))
        yield f"  {x:>15} {p.bits:>10} {actual:>15} {expected:>15} {p.error:8.3g}  {p.status}"


def _number(value: float) -> str:
    """With enough digits to tell any two float32 or int32 values apart."""
    return f"{value:.10g}" if 1e9 <= abs(value) <= 2**31 else f"{value:.9g}"


def _plots(tally: SweepTally) -> Iterator[str]:
    (used,) = np.nonzero((tally.errors >= 0).any(0))
    if not used.size:
        return
    binades = np.arange(used[0], used[-1] + 1)
    columns = np.array_split(binades, min(len(binades), _WIDTH))
    top = max(tally.errors[np.isfinite(tally.errors)].max(initial=0), 0.5)
    yield "worst ULP error by the input's binade (X marks failures)"
    for sign, title in enumerate(("x > 0", "x < 0")):
        errors = [tally.errors[sign, column].max() for column in columns]
        if max(errors) == 0 and not tally.failing[sign].any():
            yield f"{title}: no error"
        elif max(errors) >= 0:
            yield title
            yield from _bars(errors, [bool(tally.failing[sign, c].any()) for c in columns], top)
            yield from _axis(columns)


def _bars(errors: list[float], failing: list[bool], top: float) -> Iterator[str]:
    steps = np.arange(_HEIGHT + 1) / _HEIGHT
    levels = top * steps if top <= _LARGEST_LINEAR else 0.5 * (2 * top) ** steps * (steps > 0)
    repeat = _WIDTH // len(errors)
    for low, high in zip(levels[-2::-1], levels[:0:-1]):
        cells = [_cell(error, fails, low, high) * repeat for error, fails in zip(errors, failing)]
        yield f"{high:{_MARGIN - 1}.3g}|{''.join(cells)}".rstrip()


def _cell(error: float, fails: bool, low: float, high: float) -> str:
    if fails and (error > low or low == 0):
        return "X"
    return "#" if error >= (low + high) / 2 else "." if error > low else " "


def _axis(columns: list[np.ndarray]) -> Iterator[str]:
    repeat = _WIDTH // len(columns)
    every = math.ceil(10 / repeat)
    labels = (f"2^{column[0] + LOWEST_EXPONENT}" for column in columns[::every])
    yield " " * (_MARGIN - 1) + "+" + "-" * (len(columns) * repeat)
    yield (" " * _MARGIN + "".join(label.ljust(every * repeat) for label in labels)).rstrip()
