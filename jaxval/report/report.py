"""What `jaxval.check` returns."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Self

from jaxval.core.dtypes import QUANTIZED
from jaxval.core.encoding import JsonObject
from jaxval.core.result import Judged, Result
from jaxval.report.overview import CaseMaker, Overview
from jaxval.report.summary import Summary
from jaxval.runner.journal import Journal, saved_failure
from jaxval.runner.stored import StoredRun, distinct


class Report(Overview, Judged):
    """Every result of a run, with their failures in groups. Print it, save it or assert it."""

    def __init__(
        self,
        header: JsonObject,
        results: Iterable[Result],
        shrink: CaseMaker,
        unshrunk: CaseMaker | None = None,
    ) -> None:
        results = list(results)
        super().__init__(header, Summary.of(results, header), shrink, unshrunk)
        self.results = list(map(self.summary.causes.vetted, results))

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> Self:
        """The report of a saved run. One that was broken off opens too, and is not `ok`."""
        stored = StoredRun(Path(folder))
        results = distinct(stored.results(), stored.folder)
        return cls(stored.header, results, lambda failure: saved_failure([stored.folder], failure))

    @property
    def ok(self) -> bool:
        """Nothing failed or errored, and enough was judged for that to mean something."""
        return self.summary.grounds.ok

    @property
    def failures(self) -> list[Result]:
        """The results whose status is `fail` or `error`."""
        return [result for result in self.results if result.failed]

    @property
    def arithmetics(self) -> tuple[str, ...]:
        """The named arithmetics that give every code of every quantized case that was judged."""
        quantized = (result for result in self.results if result.dtype in QUANTIZED)
        return Summary.of(quantized).total.matches.exact

    def save(self, folder: str | PathLike[str]) -> None:
        """Writes what `jaxval run --out` does."""
        with Journal(Path(folder), self.header) as journal:
            for result in self.results:
                journal.add(result)
        self.write_reports(Path(folder), self.results)

    def assert_ok(self) -> None:
        """Raises an AssertionError that tells the failures, and saves them for replay."""
        __tracebackhide__ = True
        if not self.ok:
            self.save_failures()
            raise AssertionError(str(self))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.summary.verdict}>"
