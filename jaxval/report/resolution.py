"""How small an error a run would have seen."""

from dataclasses import dataclass, field

from jaxval.core.result import RESOLUTION, Result, relative
from jaxval.report.groups import dtype_order


@dataclass
class Resolution:
    """Each program counts with its sharpest ordinary case. Its results must come in a row."""

    statistical: int = 0
    """How many passes rest on the second judge."""
    _earlier: dict[str, tuple[float, float]] = field(default_factory=dict)
    """By dtype, the finest and the coarsest of the programs before the current one."""
    _program: object = None
    _dtype: str = ""
    _best: tuple[bool, float] | None = None

    def add(self, result: Result) -> None:
        if not result.ok or result.resolution is None:
            return
        self.statistical += result.is_statistical
        program = result.case.program if result.case and not result.source else result.id
        if program != self._program:
            self._earlier, self._best = self.ranges, None
            self._program, self._dtype = program, result.dtype
        # Where the second judge was needed, a narrow bound on another fill sees only some steps.
        found = not result.is_statistical, result.resolution
        self._best = min(found, self._best or found)

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """By dtype, that of the finest program and that of the coarsest."""
        if self._best is None:
            return self._earlier
        errors = (self._best[1], *self._earlier.get(self._dtype, ()))
        return self._earlier | {self._dtype: (min(errors), max(errors))}

    @property
    def coarsest(self) -> float | None:
        return max((most for _, most in self.ranges.values()), default=None)

    def lines(self) -> list[str]:
        told = [
            f"{dtype} {' to '.join(dict.fromkeys(map(relative, self.ranges[dtype])))}"
            for dtype in sorted(self.ranges, key=dtype_order)
        ]
        lines = [f"{RESOLUTION}: {', '.join(told)}"] if told else []
        if self.statistical:
            passes = f"{self.statistical} passes rest" if self.statistical > 1 else "1 pass rests"
            lines.append(f"{passes} on the second judge, which is statistical")
        return lines
