"""What `jaxval.sweep` returns."""

from dataclasses import dataclass, field

from jaxval.core.grounds import Grounds
from jaxval.core.result import PASS, Judged, Result
from jaxval.sweeps.measure import Point
from jaxval.sweeps.tally import SweepTally
from jaxval.sweeps.text import sweep_text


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
        return sweep_text(self)
