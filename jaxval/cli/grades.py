"""The line of JSON that ends a run with `--spec`."""

import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from jaxval.api.grading.run import KernelFault
from jaxval.core.encoding import to_json
from jaxval.core.result import ERROR, RIGHT, STATUSES, UNJUDGED, WRONG, Result
from jaxval.report.summary import Summary
from jaxval.runner.relay import printing

REFUSED = "refused"
_LONGEST_CAUSE = 1000
# All up to the last frame of a traceback, with the lines of source that follow that.
_FRAMES = re.compile(r'.*^ *File "[^\n]*\n(?: {4}[^\n]*\n)*', re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Grade:
    """docs/grading.md defines the fields."""

    verdict: str
    exit_status: int
    reason: str | None = None
    cause: str | None = None
    case: str | None = None
    needs: dict[str, Any] = field(default_factory=dict)
    cases: int = 0
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(STATUSES, 0))
    resolution: float | None = None

    @classmethod
    def of(cls, summary: Summary) -> Self:
        reason = cause = case = None
        if leaders := [group.leader for group in summary.groups]:
            leader = min(leaders, key=lambda each: bool(each.needs))  # a fault before any rounding
            reason, cause, case = leader.reason, _cause_of(leader), leader.id
        elif not summary.grounds.ok:
            reason, cause = "too little judged", summary.last_line
        return cls(
            summary.verdict,
            summary.grounds.exit_status,
            reason,
            cause,
            case,
            summary.need.keywords if summary.need else {},
            summary.header["cases"],
            {status: summary.total.counts[status] for status in STATUSES},
            summary.resolution.coarsest if summary.grounds.ok else None,
        )

    @classmethod
    def of_error(cls, error: Exception) -> Self:
        if isinstance(error, KernelFault):
            return cls(WRONG, 1, error.reason, _brief(str(error)))
        return cls(UNJUDGED, 2, REFUSED, _brief(str(error)))

    def print(self, kernel: str | None, spec: str | None, seconds: float, **more: object) -> None:
        line = {
            "verdict": self.verdict,
            "ok": self.verdict == RIGHT,
            "kernel": kernel,
            "spec": spec,
        }
        line |= asdict(self) | more | {"seconds": round(seconds, 2)}
        with printing:
            print(json.dumps(to_json(line)), flush=True)


def _cause_of(failure: Result) -> str:
    if failure.status == ERROR or not failure.mismatch:
        return _brief(failure.cause or failure.detail)
    told = failure.cause or str(failure.mismatch).replace("\n", "; ")
    return told if failure.symptom in told else f"{told} ({failure.symptom})"


def _brief(text: str) -> str:
    frames = _FRAMES.match(text)
    return text[frames.end() if frames else 0 :][:_LONGEST_CAUSE]
