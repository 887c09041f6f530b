"""A finished run without its results: all that the terminal, the page and `failures/` need."""

import functools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from jaxval.cases.saved import SavedCase
from jaxval.core.call import Call
from jaxval.core.encoding import JsonObject
from jaxval.core.result import Result
from jaxval.report import html, junit, text
from jaxval.report.failures import Commands, Failure, commands_for, group_text
from jaxval.report.groups import Group
from jaxval.report.summary import Summary
from jaxval.runner.journal import failure_path, replacing, save_failure, writing

CaseMaker = Callable[[Result], SavedCase | None]
PAGE, JUNIT = "report.html", "junit.xml"
_GROUPS_NAMED = 24


class Overview:
    """The summary of a run, with a saved case for each group of failures.

    The runner makes those cases. `shrink` is slow, so it is asked only when a failure is shown or
    saved, and only for the first few groups. The others come from `unshrunk`, if that is given.
    """

    def __init__(
        self,
        header: JsonObject,
        summary: Summary,
        shrink: CaseMaker,
        unshrunk: CaseMaker | None = None,
    ) -> None:
        self.header, self.summary = header, summary
        self._shrink, self._unshrunk = shrink, unshrunk or shrink
        self._shrunk: dict[str, SavedCase | None] = {}
        self._commands: dict[str, Callable[[Path | None], Commands]] = {}

    @property
    def groups(self) -> list[Group]:
        """The failures, grouped by the fault that they seem to share."""
        return self.summary.groups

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
            file.writelines(junit.document(self.header, self.summary, results))
        with replacing(folder / PAGE) as file:
            file.write(html.page(self.header, self.summary, self._failures(folder)))

    def paragraphs(self, grid: bool = False) -> Iterator[str]:
        """What lies between the heading and the verdict."""
        yield text.printable(text.table(self.summary))
        if grid:
            yield text.printable(text.operator_grid(self.summary))
        for index, failure in zip(range(_GROUPS_NAMED), self._failures()):
            yield group_text(failure, brief=index >= text.GROUPS_SHOWN)
        if rest := self.groups[_GROUPS_NAMED:]:
            cases = text.counted(sum(group.count for group in rest))
            yield f"and {text.counted(len(rest), 'more group')} ({cases}): see the page in --out"
        if notes := "\n".join(text.notes(self.summary)):
            yield text.printable(notes)

    def __str__(self) -> str:
        heading = text.printable(text.heading(self.header))
        return "\n\n".join([heading, *self.paragraphs(), self.summary.verdict])

    def _repr_html_(self) -> str:
        return html.fragment(self.header, self.summary, self._failures())

    def _note_saved_at(self, path: Path, saved: SavedCase) -> None:
        without_arrays = replace(saved, call=Call((), {}), outputs=(), attachment=None)
        self._commands[saved.result.id] = functools.partial(commands_for, without_arrays, path)

    def _failures(self, within: Path | None = None) -> Iterator[Failure]:
        for index, group in enumerate(self.groups):
            saved = self.shrunk(group.leader) if index < text.GROUPS_SHOWN else None
            commands = self._commands.get(group.leader.id)
            yield Failure(group, saved, commands(within) if commands else ())
