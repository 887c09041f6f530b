"""The words for each trait, and the order in which they are tried."""

import functools
from collections.abc import Callable, Iterator

from jaxval import catalog
from jaxval.core.dtypes import element_type
from jaxval.verdict.assessment import Attempt
from jaxval.verdict.integer import multipliers, padding, pairs, wrapping
from jaxval.verdict.integer.sums import Sums

PADDED_WITH_0 = "the padding holds code 0, whatever the zero point"
SUM_WRAPS = "the int32 sum wraps around"
SHIFT_WRAPS = "the int32 sum wraps around when it is shifted left for a multiplier of 1 or more"
PAIRS_SATURATE = (
    "pairs of products saturate in int16, as uint8 times int8 does on x86 without VNNI; "
    "7-bit weights avoid it"
)
COARSE_MULTIPLIER = "the requantization multiplier is too coarse: it keeps too few bits"
# Among hundreds of coarse multipliers, one may well fit fewer results by chance. In a run, the
# kernel's other failures must bear it out too.
_FEWEST_SUMS, _FEWEST_SUMS_IN_A_RUN = 16, 3


class IntegerSuspects:
    """Each is a cause in words and its test. They share one evaluation of the sums.

    `are_leads` says that only causes will be tried which the kernel has shown elsewhere.
    """

    def __init__(self, attempt: Attempt, is_one_of_many: bool, are_leads: bool) -> None:
        self._attempt, operator, call = attempt, attempt.operator, attempt.call
        fewest = _FEWEST_SUMS_IN_A_RUN if is_one_of_many else _FEWEST_SUMS
        self._fewest_sums = 0 if are_leads else fewest
        takes_codes = catalog.is_builtin(operator) and element_type(call.dtype).is_quantized
        self._rescales = takes_codes and operator.gives_codes(call.dtype, call.attrs)
        self._apply = self._rescales or (takes_codes and operator.channel_axis is not None)

    def overflows(self) -> Iterator[tuple[str, Callable[[], bool]]]:
        """These go before other suspects: the bound of so large a result lets too many fit."""
        if self._rescales:
            yield SUM_WRAPS, self._of_sums(wrapping.sum_wraps)
            yield SHIFT_WRAPS, self._of_sums(wrapping.shifted_sum_wraps)

    def others(self) -> Iterator[tuple[str, Callable[[], bool]]]:
        """These go last, since each has many ways to fit."""
        if not self._apply:
            return
        if "padding" in self._attempt.call.attrs:
            calls = padding.calls_padded_with_code_0(self._attempt.call)
            yield PADDED_WITH_0, lambda: any(map(self._attempt.fits, calls))
            yield PADDED_WITH_0, self._of_sums(padding.average_adds_code_0)
        yield PAIRS_SATURATE, self._of_sums(pairs.pairs_saturate)
        if self._rescales:
            yield COARSE_MULTIPLIER, self._of_sums(self._is_coarse)

    @functools.cached_property
    def _sums(self) -> Sums | None:
        return Sums.of(self._attempt)

    def _of_sums(self, explains: Callable[[Sums], bool]) -> Callable[[], bool]:
        return lambda: self._sums is not None and explains(self._sums)

    def _is_coarse(self, sums: Sums) -> bool:
        is_telling = multipliers.distinct_sums(sums) >= self._fewest_sums
        return is_telling and multipliers.multiplier_is_coarse(sums)
