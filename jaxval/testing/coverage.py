"""Holds the tests of one kernel to the rule for ok, although each sees a single program."""

from collections.abc import Callable

from jaxval.core.case import Series
from jaxval.core.grounds import Gap, Grounds
from jaxval.core.result import Result
from jaxval.runner.plan import Plan
from jaxval.runner.settings import Settings


class Coverage:
    """The programs that have run in this process, for a test or for their evidence alone."""

    def __init__(self, settings: Settings, plan: Plan) -> None:
        self._not_run = {series: None for group in plan.groups for series in group}
        self._failed: set[str] = set()
        programs = [series.program for series in self._not_run]
        self._named = {"op": settings.named_ops or (), "dtype": settings.dtypes}
        # A named operator or dtype counts as asked for only once a test here has met it, since its
        # tests may go to another process. One that has no test at all counts from the start.
        planned = {"op": {p.op for p in programs}, "dtype": {p.dtype for p in programs}}
        self._grounds = Grounds({kind: set(self._named[kind]) - planned[kind] for kind in planned})

    def add(self, series: Series, results: list[Result]) -> None:
        if series in self._not_run:
            del self._not_run[series]
            for kind, names in self._named.items():
                if (name := getattr(series.program, kind)) in names:
                    self._grounds.ask_for(kind, name)
            self._grounds.add(*results)
            if any(result.failed for result in results):
                self._failed.add(series.program.id)

    def gaps(
        self, after: Series, has_test: Callable[[str], bool], run: Callable[[Series], list[Result]]
    ) -> list[Gap]:
        """Runs more programs, those most like `after` first, and returns the gaps that remain.

        There are none to tell once a program that `has_test` has failed: its test says enough.
        """

        def distance(series: Series) -> tuple[bool, bool, bool]:
            program, last = series.program, after.program
            return program.op != last.op, program.dtype != last.dtype, not has_test(program.id)

        def remaining() -> list[Gap]:
            return [] if any(map(has_test, self._failed)) else self._grounds.gaps

        if not remaining():
            return []
        for series in sorted(self._not_run, key=distance):
            self.add(series, run(series))
            if not remaining():
                break
        return remaining()
