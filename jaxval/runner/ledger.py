"""What any audit keeps of a model's steps: a result for each, and what was not judged."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace

import numpy as np

from jaxval.bounds.model import Model
from jaxval.cases.generate import GIVEN
from jaxval.core.call import Call
from jaxval.core.case import Case, Fill, Program
from jaxval.core.dtypes import is_float
from jaxval.core.encoding import JsonObject, to_json
from jaxval.core.grounds import AUDIT, OTHER_INPUTS, Gap, Grounds
from jaxval.core.result import ERROR, INCONCLUSIVE, MOVED, SHARP, WIDE, Grade, Result
from jaxval.runner.known import KnownFailure, KnownIndex, require_no_stray_space


class Ledger[Step: Hashable]:
    """Has the `header` and the `results` of any run, once the model has run."""

    def __init__(self, model: Model, known: tuple[KnownFailure, ...], facts: JsonObject) -> None:
        """`facts` go into the header: the environment, and the `settings` that name the model."""
        self.model, self.facts, self._known = model, facts, known
        self.judged: Counter[str] = Counter()
        self._results: dict[Step, Result] = {}
        self._moves: set[Step] = set()
        self._id_stems: Counter[str] = Counter()
        # These two are sets that keep their order.
        self._skipped: dict[str, None] = {}
        self._gaps: dict[Gap, None] = {}

    def result_of(self, step: Step) -> Result | None:
        return self._results.get(step)

    def blank(self, step: Step, op: str, call: Call, source: str, place: str) -> Result:
        """Its id is the operator, dtype, shapes and place, and a count of the steps like that."""
        program = Program(op, call.dtype, call.shapes)
        if step in self._results:
            name = self._results[step].id
        else:
            stem = f"{program.id}/{as_word(place)}"
            self._id_stems[stem] += 1
            name = f"{stem}/{self._id_stems[stem]}"
        case = Case(program, Fill(GIVEN), seed=0)
        return Result(name, op, call.dtype, ERROR, ordinary=True, case=case, source=source)

    def enter(self, step: Step, result: Result, only_moves: bool) -> None:
        """Of several results of one step, the most telling is kept."""
        result = result if result.failed else _graded(result)
        self._results[step] = max(self._results.get(step, result), result, key=_weight)
        if only_moves:
            self._moves.add(step)

    def skip(self, what: str) -> None:
        self._skipped[what] = None

    def add_gap(self, gap: Gap) -> None:
        self._gaps[gap] = None

    def finish(self, outputs: Iterable[np.ndarray]) -> None:
        """`outputs` are what the model returned."""
        floats = [y for y in outputs if is_float(y.dtype) and y.size]
        if floats and all(np.isnan(y).all() for y in floats):
            self.add_gap(Gap("the function returns nothing but NaN", OTHER_INPUTS))
        require_no_stray_space(self._known, (result.id for result in self._results.values()))

    @property
    def header(self) -> JsonObject:
        """What `run.json` says of this run."""
        settings = {"suite": AUDIT, "model": self.model.declared(), "known": self._known}
        return self.facts | {
            "cases": len(self._results),
            "settings": to_json(self.facts["settings"] | settings),
            "left_out": [f"not judged: {what}" for what in self._skipped],
            "gaps": to_json(list(self._gaps)),
            "judged": dict(self.judged),
        }

    def results(self) -> list[Result]:
        """In the order of the steps. Those that only move elements count if there are no others."""
        known, results = KnownIndex(self._known), []
        has_computed = len(self._moves) < len(self._results)
        for step, result in self._results.items():
            if has_computed and step in self._moves and not result.failed:
                result = replace(result, grades=(Grade(result.op, MOVED),))
            results.append(known.excused(result))
        return results


def as_word(place: str) -> str:
    """As a pattern of known failures can hold it."""
    return re.sub(r"[^\w.:-]+", "_", place.lstrip("/")) or "unknown"


def is_too_wide(result: Result) -> bool:
    """Whether its bound keeps it from being ok on its own."""
    return bool(result.grades) and result.ordinary and not Grounds().add(result).ok


def _graded(result: Result) -> Result:
    """To the rule for ok, each step is one part of the model that has to be judged."""
    part = f"{result.op} at {result.source}"
    if is_too_wide(result):
        return replace(result, grades=(Grade(part, WIDE),))
    if result.ok and result.ordinary:
        return replace(result, grades=(Grade(part, SHARP),))
    detail = result.detail or "no output is finite"
    return replace(result, status=INCONCLUSIVE, detail=detail, grades=())


def _weight(result: Result) -> tuple[bool, bool, bool, float]:
    """A failure says most, then a sharp bound, and then a wide one."""
    marks = [grade.mark for grade in result.grades]
    return result.failed, SHARP in marks, WIDE in marks, result.share
