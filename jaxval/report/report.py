"""What `jaxval.check` returns."""

import tempfile
from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from jaxval.cases.saved import SavedCase
from jaxval.core.result import Result
from jaxval.report import text
from jaxval.report.summary import Group, Summary
from jaxval.runner.journal import Journal, save_failure


class Report:
    """`shrink` runs the kernel again, so it waits until a failure is shown or saved."""

    def __init__(
        self,
        header: dict[str, Any],
        results: Iterable[Result],
        shrink: Callable[[Result], SavedCase],
    ) -> None:
        self.header = header
        self.results = list(results)
        self.summary = Summary()
        for result in self.results:
            self.summary.add(result)
        self._shrink = shrink
        self._shrunk: dict[str, SavedCase] = {}
        self._paths: dict[str, Path] = {}

    @property
    def ok(self) -> bool:
        """Nothing failed or errored, and something passed on ordinary inputs."""
        return self.summary.ok

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.failed]

    @property
    def groups(self) -> list[Group]:
        return self.summary.groups

    def shrunk(self, failure: Result) -> SavedCase:
        """A small case that fails as `failure` does, with its inputs."""
        if failure.id not in self._shrunk:
            self._shrunk[failure.id] = self._shrink(failure)
        return self._shrunk[failure.id]

    def save(self, folder: str | PathLike[str]) -> None:
        """Writes what `jaxval run --out` does."""
        with Journal(Path(folder), self.header) as journal:
            for result in self.results:
                journal.add(result)
        self._save_failures(Path(folder))

    def assert_ok(self) -> None:
        """Raises an AssertionError that tells the failures, and saves them for replay."""
        __tracebackhide__ = True
        if self.ok:
            return
        if self.summary.failed and not self._paths:
            self._save_failures(Path(tempfile.mkdtemp(prefix="jaxval-")))
        raise AssertionError(str(self))

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"<Report {self.summary.verdict}>"

    def __str__(self) -> str:
        whole, brief = self.groups[: text.GROUPS_SHOWN], self.groups[text.GROUPS_SHOWN :]
        parts = [
            text.heading(self.header),
            text.table(self.summary),
            *(
                text.group_text(g, self.shrunk(g.leader), self._paths.get(g.leader.id))
                for g in whole
            ),
            "\n".join(group.title for group in brief),
            "\n".join([*text.notes(self.summary), self.summary.verdict]),
        ]
        return "\n\n".join(filter(None, parts))

    def _save_failures(self, folder: Path) -> None:
        for group in self.groups:
            self._paths[group.leader.id] = save_failure(folder, self.shrunk(group.leader))
