"""Other ways to run a program: in place, with dynamic shapes, with run-time attributes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from jaxval.catalog.record.space import CaseSpace
from jaxval.core.case import DYNAMIC, IN_PLACE, RUNTIME, Program, Series
from jaxval.suites.scope import Scope
from jaxval.targets.interface import Interface

_PROGRAMS = {"quick": 1, "full": 2}
_FILLS = 2
# With run-time attributes it is their values that matter, so there are more programs.
_RUNTIME_PROGRAMS = 4
# The values of the symbolic dimensions, repeated along the axes.
_GROWTHS = ((1,), (2, 1, 3), (1, 4))


def mode_series(
    operator: CaseSpace,
    interface: Interface,
    scope: Scope,
    dtype: str,
    chosen: Iterable[Series],
    candidates: Iterable[Series],
) -> Iterator[Series]:
    """The `chosen` series, then the first `candidates` in each mode."""
    if interface.arrays != "jax":
        # Only JAX can be told when to work in place. Another kernel does so whenever it can.
        yield from (_in_place_if_possible(operator, scope, series) for series in chosen)
        return
    yield from chosen
    if scope.is_sampled(interface) and dtype != operator.dtypes[0]:
        return
    count = _PROGRAMS[scope.suite]
    short = [Series(program, fills[:_FILLS]) for program, fills in candidates]
    if scope.allows(IN_PLACE, interface):
        fitting = [series for series in short if _fits_in_place(operator, series.program)]
        yield from (_in_mode(series, IN_PLACE) for series in fitting[:count])
    if scope.allows(RUNTIME, interface) and operator.runtime:
        yield from (_in_mode(series, RUNTIME) for series in short[: _RUNTIME_PROGRAMS * count])
    if scope.allows(DYNAMIC, interface) and operator.growth:
        for series in short[:count]:
            yield from _dynamic(operator, series)


def _in_mode(series: Series, mode: str) -> Series:
    return Series(replace(series.program, mode=mode), series.fills)


def _in_place_if_possible(operator: CaseSpace, scope: Scope, series: Series) -> Series:
    fits = IN_PLACE in scope.opt_in and _fits_in_place(operator, series.program)
    return _in_mode(series, IN_PLACE) if fits else series


def _fits_in_place(operator: CaseSpace, program: Program) -> bool:
    attrs = operator.defaults | dict(program.attrs)
    return operator.fits_in_place(program.dtype, program.shapes, attrs)


def _dynamic(operator: CaseSpace, series: Series) -> Iterator[Series]:
    """Each growing axis is `step * d + size`, with one `d` for each place counted from the last."""
    program = series.program
    assert operator.growth
    steps = operator.growth(program.shapes, operator.defaults | dict(program.attrs))
    axes = [
        [(size, step, len(shape) - i) for i, (size, step) in enumerate(zip(shape, growth))]
        for shape, growth in zip(program.shapes, steps)
    ]
    symbolic = tuple(
        ",".join(f"{step}*d{place}+{size}" if step else str(size) for size, step, place in each)
        for each in axes
    )
    for values in _GROWTHS:
        shapes = tuple(
            tuple(size + step * values[place % len(values)] for size, step, place in each)
            for each in axes
        )
        yield Series(replace(program, shapes=shapes, mode=DYNAMIC, symbolic=symbolic), series.fills)
