"""Finds the likely cause of each wrong output, at a cost that stays small if every case fails."""

from collections.abc import Callable
from dataclasses import dataclass, field

from jaxval.bounds.model import Model
from jaxval.catalog import Operator
from jaxval.core.call import Call
from jaxval.core.result import Result
from jaxval.verdict.contract import Arrays
from jaxval.verdict.suspects import Evidence, Probes

# A search tries every suspect. These of a program's failures get one: the first, and a later one
# in case the first was a special fill.
_SEARCHED_FAILURES = (1, 4)
# A batch stops searching after so many have found nothing. A large case counts for more.
_MOST_WASTED_SEARCHES, _ELEMENTS_PER_SEARCH = 4, 30_000
# jaxval has made room for the cases that it runs itself. An output that it is handed may fill the
# memory, and some suspects need its whole enclosure at once.
_LARGEST_HANDED_IN = 2**22


@dataclass
class Leads:
    """What the programs of a batch share: the causes found so far, which are tried first."""

    causes: set[str] = field(default_factory=set)
    wasted_searches: int = 0


class Diagnoser:
    """Diagnoses the wrong outputs of one program.

    Args:
        rerun: calls the same program on other inputs, if the kernel is within reach.
        is_one_of_many: the kernel's other failures will confirm or refute each cause.
    """

    def __init__(
        self,
        leads: Leads | None = None,
        rerun: Callable[[Call], object] | None = None,
        is_one_of_many: bool = False,
    ) -> None:
        self._leads = leads or Leads()
        self._probes = Probes(rerun, self._leads.causes, is_one_of_many)
        self._failures = 0

    def cause(
        self, failure: Result, operator: Operator, call: Call, outputs: Arrays, model: Model
    ) -> str:
        """The cause of the wrong values in `outputs`, or nothing."""
        assert failure.mismatch
        if self._probes.rerun:
            # A kernel may hand back the same buffer on every call.
            outputs = tuple(array.copy() for array in outputs)
        elif call.elements > _LARGEST_HANDED_IN:
            return ""
        wrong, share = failure.mismatch.wrong, failure.share
        evidence = Evidence(operator, call, outputs, model, wrong, share, self._probes)
        leads = self._leads
        self._failures += 1
        cause = evidence.cause(among=leads.causes) if leads.causes else ""
        may_search = leads.wasted_searches < _MOST_WASTED_SEARCHES
        if not cause and may_search and self._failures in _SEARCHED_FAILURES:
            cause = evidence.cause()
            if not cause:
                leads.wasted_searches += 1 + call.elements // _ELEMENTS_PER_SEARCH
        if cause:
            leads.causes.add(cause)
        return cause
