"""What `jaxval.audit` returns."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Self

from jaxval.core.encoding import JsonObject
from jaxval.core.result import Result
from jaxval.report.overview import CaseMaker
from jaxval.report.report import Report


class StepResult(Result):
    """The result of one step of a model. Its `source` says where the step is."""

    @property
    def primitive(self) -> str:
        return self.op

    @property
    def result(self) -> Self:
        """Itself, so that `failure.result.cause` is `failure.cause`."""
        return self


class Audit(Report):
    """A report with a `StepResult` for each step of a model."""

    output: Any = None
    """What the function returned. A saved audit does not keep it."""

    def __init__(
        self,
        header: JsonObject,
        results: Iterable[Result],
        shrink: CaseMaker,
        unshrunk: CaseMaker | None = None,
    ) -> None:
        super().__init__(header, (StepResult(**vars(each)) for each in results), shrink, unshrunk)

    @property
    def judged(self) -> Counter[str]:
        """How many times each primitive was judged, counting every turn of a loop."""
        return Counter(self.header.get("judged", {}))

    @property
    def skipped(self) -> list[str]:
        """What ran without being judged, for lack of an error model."""
        return [line.removeprefix("not judged: ") for line in self.summary.left_out]
