"""What `jaxval.check` and `jaxval.audit` return, and the part of it that the commands print."""

import functools
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

from jaxval.cases.saved import SavedCase
from jaxval.core.call import Call
from jaxval.core.dtypes import CODE_TYPES
from jaxval.core.encoding import JsonObject
from jaxval.core.result import Judged, Result
from jaxval.report import html, junit, steps, text
from jaxval.report.groups import Group
from jaxval.report.summary import Summary
from jaxval.runner.journal import Journal, replacing, save_failure, writing
from jaxval.runner.stored import StoredRun, failure_path

CaseMaker = Callable[[Result], SavedCase | None]
PAGE, JUNIT = "report.html", "junit.xml"
_GROUPS_NAMED = 24


class Overview:
    """The summary of a run, with a saved case for each group of failures.

    The runner makes those cases. `shrink` is slow, so it is asked only when a failure is shown or
    saved, and only for the first few groups. The others come from `unshrunk`, if that is given.
    """

    def __init__(
        self, summary: Summary, shrink: CaseMaker, unshrunk: CaseMaker | None = None
    ) -> None:
        self.header, self.summary = summary.header, summary
        self._shrink, self._unshrunk = shrink, unshrunk or shrink
        self._shrunk: dict[str, SavedCase | None] = {}
        self._commands: dict[str, Callable[[Path | None], text.Commands]] = {}

    @property
    def groups(self) -> list[Group]:
        """The failures, grouped by the fault that they seem to share."""
        return self.summary.groups

    @property
    def case_makers(self) -> tuple[CaseMaker, CaseMaker]:
        """What makes a shrunk case of a failure, and what makes an unshrunk one."""
        return self._shrink, self._unshrunk

    def shrunk(self, failure: Result) -> SavedCase | None:
        """A small case that fails as `failure` does, with its inputs."""
        if failure.id not in self._shrunk:
            self._shrunk[failure.id] = self._shrink(failure)
        return self._shrunk[failure.id]

    def save_failures(self, folder: Path | None = None) -> None:
        """Saves a case for each group. Without a `folder`, once, in a new temporary one."""
        if self._commands and not folder:
            return
        for index, group in enumerate(self.groups):
            make = self.shrunk if index < text.GROUPS_SHOWN else self._unshrunk
            if saved := make(group.leader):
                folder = folder or Path(tempfile.mkdtemp(prefix="jaxval-"))
                with writing(failure_path(folder, group.leader)):
                    self._note_saved_at(save_failure(folder, saved), saved)

    def find_failures(self, folder: Path) -> None:
        """Points the replay commands at the cases that are in `folder` already."""
        for group in self.groups:
            if saved := self._unshrunk(group.leader):
                self._note_saved_at(failure_path(folder, group.leader), saved)

    def write_reports(self, folder: Path, results: Iterable[Result]) -> None:
        """Adds the saved failures, the JUnit file and the page to the folder of a run."""
        self.save_failures(folder)
        with replacing(folder / JUNIT) as file:
            file.writelines(junit.document(self.summary, results))
        with replacing(folder / PAGE) as file:
            file.write(html.page(self.summary, self._failures(folder)))

    def paragraphs(self, grid: bool = False) -> Iterator[str]:
        """What lies between the heading and the last line."""
        yield text.printable(text.table(self.summary))
        if grid:
            yield text.printable(text.operator_grid(self.summary))
        if first := steps.first_wrong(self.summary.steps):
            yield text.printable(f"{first}\n{steps.strip(self.summary.steps)}")
        for index, failure in zip(range(_GROUPS_NAMED), self._failures()):
            yield text.group_text(failure, brief=index >= text.GROUPS_SHOWN)
        if rest := self.groups[_GROUPS_NAMED:]:
            cases = text.counted(sum(group.count for group in rest))
            yield f"and {text.counted(len(rest), 'more group')} ({cases}): see the page in --out"
        if notes := "\n".join(text.notes(self.summary)):
            yield text.printable(notes)
        yield text.printable(text.verdict(self.summary))

    def __str__(self) -> str:
        heading = text.printable(text.heading(self.header))
        return "\n\n".join([heading, *self.paragraphs(), self.summary.last_line])

    def _repr_html_(self) -> str:
        return html.fragment(self.summary, self._failures())

    def _note_saved_at(self, path: Path, saved: SavedCase) -> None:
        without_arrays = replace(saved, call=Call((), {}), outputs=(), attachment=None)
        self._commands[saved.result.id] = functools.partial(text.commands_for, without_arrays, path)

    def _failures(self, within: Path | None = None) -> Iterator[text.Failure]:
        for index, group in enumerate(self.groups):
            saved = self.shrunk(group.leader) if index < text.GROUPS_SHOWN else None
            commands = self._commands.get(group.leader.id)
            yield text.Failure(group, saved, commands(within) if commands else ())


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
        super().__init__(Summary.of(results, header), shrink, unshrunk)
        self.results = list(map(self.summary.causes.vetted, results))
        """The result of every case."""

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> Self:
        """The report of a saved run. One that was broken off opens too, and is not `ok`."""
        stored = StoredRun(Path(folder))
        return cls(stored.header, stored.results(), stored.saved)

    @property
    def ok(self) -> bool:
        """Nothing failed or errored, and enough was judged for that to mean something."""
        return self.summary.grounds.ok

    @property
    def verdict(self) -> str:
        """`right`, `imprecise`, `wrong` or `unjudged`. Only `right` is ok."""
        return self.summary.verdict

    @property
    def needs(self) -> dict[str, Any]:
        """If the kernel is imprecise, the least keywords under which it is ok. Otherwise empty."""
        return self.summary.need.keywords if self.summary.need else {}

    @property
    def resolution(self) -> float | None:
        """About the least relative error that would have failed in every program that passed."""
        return self.summary.resolution.coarsest

    @property
    def failures(self) -> list[Result]:
        """The results whose status is `fail` or `error`."""
        return [result for result in self.results if result.failed]

    @property
    def arithmetics(self) -> tuple[str, ...]:
        """The named arithmetics that give every code of every quantized case that was judged."""
        quantized = (result for result in self.results if result.dtype in CODE_TYPES)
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
        return f"<{type(self).__name__} {self.summary.last_line}>"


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

    def __init__(self, header: JsonObject, results: Iterable[Result], *makers: CaseMaker) -> None:
        super().__init__(header, (StepResult(**vars(each)) for each in results), *makers)

    @property
    def judged(self) -> Counter[str]:
        """How many times each primitive was judged, counting every turn of a loop."""
        return Counter(self.header.get("judged", {}))

    @property
    def skipped(self) -> list[str]:
        """What ran without being judged, for lack of an error model."""
        return [line.removeprefix("not judged: ") for line in self.summary.left_out]
