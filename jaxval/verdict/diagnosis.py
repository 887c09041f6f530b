"""Finds the likely cause of each wrong output, at a cost that stays small if every case fails."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from jaxval.core.result import Result
from jaxval.core.trades import as_cause
from jaxval.verdict.assessment import Attempt, Rerun
from jaxval.verdict.findings import Comparison
from jaxval.verdict.suspects import FEWEST_TELLING, Evidence
from jaxval.verdict.trading import Trader, TradesSeen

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
    """What the programs of a batch share: the causes and trades found so far, which come first."""

    causes: set[str] = field(default_factory=set)
    wasted_searches: int = 0
    trading: dict[str, TradesSeen] = field(default_factory=lambda: defaultdict(TradesSeen))
    """By dtype."""

    @classmethod
    def of(cls, failure: Result) -> "Leads":
        """For telling whether another output has the same cause."""
        return cls(
            {failure.cause}, trading=defaultdict(lambda: TradesSeen.only(failure.imprecision))
        )


class Diagnoser:
    """Diagnoses the wrong outputs of one program.

    Args:
        rerun: calls the same program on other inputs, if the kernel is within reach.
        is_one_of_many: the kernel's other failures will confirm or refute each cause.
        seeks_causes: if False, it looks only for a trade of precision.
    """

    def __init__(
        self,
        leads: Leads | None = None,
        rerun: Rerun | None = None,
        is_one_of_many: bool = False,
        seeks_causes: bool = True,
    ) -> None:
        self._seeks_causes = seeks_causes
        self._leads, self._rerun, self._is_one_of_many = leads or Leads(), rerun, is_one_of_many
        self._trader, self._failures = Trader(rerun), 0

    def diagnosed(self, result: Result, attempt: Attempt, found: Comparison) -> Result:
        """The `result` of `attempt`. If its values are wrong, with their cause and imprecision."""
        if not result.mismatch:
            self._trader.remember(attempt)
            return result
        if self._rerun:
            # A kernel may hand back the same buffer on every call.
            attempt = replace(attempt, outputs=tuple(array.copy() for array in attempt.outputs))
        elif attempt.call.elements > _LARGEST_HANDED_IN:
            return result
        imprecision = self._trader.imprecision(attempt, found, self._leads.trading[result.dtype])
        # A suspect is held against the sound bound, which has passed a statistical failure.
        may_be_found = self._seeks_causes and not result.is_statistical
        cause = self._cause(result, attempt) if may_be_found else ""
        # A suspect fits exactly and a trade only loosely, but a few elements may fit by chance.
        is_telling = result.mismatch.wrong >= FEWEST_TELLING
        if imprecision and cause and (is_telling or not imprecision.upheld):
            imprecision = imprecision._replace(upheld=())
        elif imprecision and imprecision.upheld:
            cause = as_cause(imprecision.upheld[0])
        return replace(result, imprecision=imprecision, cause=cause)

    def _cause(self, failure: Result, attempt: Attempt) -> str:
        assert failure.mismatch
        wrong, leads = failure.mismatch.wrong, self._leads
        evidence = Evidence(attempt, wrong, failure.share, self._rerun, self._is_one_of_many)
        self._failures += 1
        cause = evidence.cause(among=leads.causes) if leads.causes else ""
        may_search = leads.wasted_searches < _MOST_WASTED_SEARCHES
        if not cause and may_search and self._failures in _SEARCHED_FAILURES:
            cause = evidence.cause()
            if not cause:
                leads.wasted_searches += 1 + attempt.call.elements // _ELEMENTS_PER_SEARCH
        if cause:
            leads.causes.add(cause)
        return cause
