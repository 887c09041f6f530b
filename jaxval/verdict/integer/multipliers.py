"""Multipliers that are stored with too few bits."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxval.verdict.integer.sums import Sums

# With more bits than this, a multiplier is within the bound.
_SIGNIFICANT_BITS = range(1, 23)
_FRACTION_BITS = range(1, 33)
_PROBES = 32


class _Storage(NamedTuple):
    """One way to store a multiplier."""

    part: int
    """Which of `_parts` it is."""
    bits: int
    has_exponent: bool
    """If so, `bits` counts from the leading one, and otherwise from the binary point."""
    nudge: float
    """One half rounds to nearest, and zero truncates."""
    on_raw_codes: bool
    """Whether the zero point is taken off only after the multiplication."""


def multiplier_is_coarse(sums: Sums) -> bool:
    """Whether one way to store it gives every code, in every channel.

    There are hundreds, so all are tried on a few elements, and only a survivor on the rest.
    """
    ways, wrong = list(_ways(sums)), sums.wrong()
    while ways:
        places = np.flatnonzero(wrong)
        few = sums.at(places[:: len(places) // _PROBES + 1])
        changed = [_stored(few, way) for way in ways]
        total, unit = np.stack([x.total for x in changed]), np.stack([x.unit for x in changed])
        refuted = replace(few, total=total, unit=unit).wrong().any(axis=1)
        ways = list(itertools.compress(ways, ~refuted))
        if ways:
            way = ways.pop(0)
            stored = _stored(sums, way)
            if not (found := stored.wrong()).any() and _is_a_multiplier(stored):
                return True
            wrong = found if found.any() else wrong
    return False


def distinct_sums(sums: Sums) -> int:
    """How many different results tell of the multiplier. The extremes may be clamped."""
    inner = (sums.codes > sums.codes.min()) & (sums.codes < sums.codes.max())
    return len(np.unique((sums.total * sums.unit)[inner]))


def _ways(sums: Sums) -> Iterator[_Storage]:
    call = sums.attempt.call
    is_average = len(call.inputs) == 1 and (sums.unit != call.lead.qinfo.scale).any()
    widths = [(bits, True) for bits in _SIGNIFICANT_BITS] + [(b, False) for b in _FRACTION_BITS]
    origins = (False, True) if is_average and call.lead.qinfo.zero_point else (False,)
    for part in range(len(_parts(sums)) if is_average else 1):
        for width, nudge, on_raw_codes in itertools.product(widths, (0.5, 0.0), origins):
            yield _Storage(part, *width, nudge, on_raw_codes)


def _parts(sums: Sums) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The whole multiplier, and the two that an average may keep apart: 1 / n, and the scales'."""
    reciprocal = sums.unit / sums.attempt.call.lead.qinfo.scale
    return sums.multiplier, reciprocal, sums.multiplier / reciprocal


def _stored(sums: Sums, way: _Storage) -> Sums:
    exact, qinfo = _parts(sums)[way.part], sums.attempt.call.lead.qinfo
    step = np.ldexp(1.0, (np.frexp(exact)[1] if way.has_exponent else 0) - way.bits)
    unit = sums.unit * (np.floor(exact / step + way.nudge) * step / exact)
    # A unit of zero could not carry the error that the zero point adds.
    unit = np.maximum(unit, sums.unit * 2.0**-64)
    offset = qinfo.zero_point * qinfo.scale * (1 / sums.unit - 1 / unit) if way.on_raw_codes else 0
    return replace(sums.plus(offset), unit=unit)


def _is_a_multiplier(sums: Sums) -> bool:
    """A kernel that writes only the zero point, or never rescales, has some other fault."""
    multiplier = sums.multiplier
    return not (np.allclose(multiplier, 1, rtol=1e-9, atol=0) or (multiplier < 2.0**-50).all())
