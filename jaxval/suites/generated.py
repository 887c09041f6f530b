"""The `quick` and `full` suites. Their cases do not depend on the seed; only the inputs do."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from jaxval.cases.joint_fills import INT32_BIAS
from jaxval.cases.sizes import ONE
from jaxval.catalog import Operator
from jaxval.core.case import DYNAMIC, FITTED, IN_PLACE, RUNTIME, Fill, Program, Series
from jaxval.core.dtypes import FLOATS, element_type
from jaxval.suites.acl import acl_series
from jaxval.suites.dealing import Dealer, HandoverDealer
from jaxval.suites.layers import layer_series
from jaxval.suites.scope import Scope
from jaxval.suites.sketches import Sketch, Sketcher
from jaxval.targets.interface import Interface

# A program gets no more fills than fit in so many elements of work, but for the leading ones:
# a large one needs those, as only a few fills give a long sum a sharp bound.
_WORK = {"quick": 130_000, "full": 2_000_000}
_LEADING_FILLS = 3
_SAMPLED_FILLS, _FEW_OUTPUTS = 6, 8
# Named arithmetics add term by term, which is too slow for longer sums.
_MOST_ORDERED_TERMS = 2000
# One program in so many leaves `out_qinfo` at its default.
_DEFAULT_QINFO_PERIOD = 7
# So many programs run again in each other mode, with so many fills.
_MODE_PROGRAMS, _MODE_FILLS = {"quick": 1, "full": 2}, 2
# With run-time attributes it is their values that matter, so there are more programs.
_RUNTIME_PROGRAMS = 4
# The values of the symbolic dimensions, repeated along the axes.
_GROWTHS = ((1,), (2, 1, 3), (1, 4))
_Dealers = defaultdict[tuple[str, ...], Dealer[str]]


def list_series(operator: Operator, interface: Interface, scope: Scope) -> list[Series]:
    """The programs of a suite for one operator, each once, with their fills."""
    is_acl = scope.suite.startswith("acl")
    listed = layer_series if scope.layers else acl_series if is_acl else _Generated
    unique: dict[str, Series] = {}
    for series in listed(operator, interface, scope):
        unique.setdefault(series.program.id, series)
    return list(unique.values())


@dataclass(frozen=True)
class _Generated:
    """The series that an operator's space gives for one kernel."""

    operator: Operator
    interface: Interface
    scope: Scope

    @property
    def is_sampled(self) -> bool:
        """With a whole catalogue to cover, `quick` gives each of our programs one dtype only."""
        return self.interface.own and self.scope.suite == "quick" and not self.scope.shapes

    def __iter__(self) -> Iterator[Series]:
        operator, interface, scope = self.operator, self.interface, self.scope
        sketches: dict[bool, list[Sketch]] = {}
        for dtype in scope.dtypes:
            has_channels = scope.allows("per_channel", interface) and (
                self._has_codes(dtype) or (interface.own and not scope.shapes)
            )
            if has_channels not in sketches:
                found = Sketcher(operator, interface, scope, has_channels).sketches()
                sketches[has_channels] = list(itertools.starmap(self._fitted, enumerate(found)))
            yield from self._of_dtype(dtype, sketches[has_channels])

    def _of_dtype(self, dtype: str, sketches: list[Sketch]) -> Iterator[Series]:
        interface, scope, fills = self.interface, self.scope, _Dealers(Dealer)
        chosen = [each for place, each in enumerate(sketches) if self._is_turn(dtype, place, each)]
        if interface.own and element_type(dtype).is_quantized and "arithmetic" not in scope.pins:
            chosen = list(self._with_arithmetics(dtype, chosen))
        listed = [self._series(dtype, sketch, fills) for sketch in chosen]
        is_first = dtype == self.operator.dtypes[0]
        if scope.judges_memory and not self.is_sampled and (is_first or not interface.own):
            handing = HandoverDealer(self.operator, interface, scope)
            listed = list(map(handing.added_to, listed, chosen))
            if not (interface.own or scope.shapes):
                listed = handing.with_large_tensors(listed, chosen)
        yield from listed
        if interface.arrays == "jax" and (is_first or not self.is_sampled):
            plain = (each for each in sketches if each.is_core and not each.needs)
            yield from self._in_other_modes(dtype, list(plain))

    def _has_codes(self, dtype: str) -> bool:
        return element_type(dtype).is_quantized or self.operator.per_axis

    def _is_turn(self, dtype: str, place: int, sketch: Sketch) -> bool:
        """Most of our own programs run in one dtype only, being so many."""
        dtypes = self.operator.dtypes
        if dtype not in dtypes:  # it was asked for, and takes turns with no other
            dtypes = (dtype,)
        dtypes = tuple(each for each in dtypes if self.operator.suits(each, sketch.attrs))
        if "per_channel" in sketch.needs:
            dtypes = tuple(filter(self._has_codes, dtypes))
        if any(each.is_for_floats for each in sketch.classes.values()):
            dtypes = tuple(name for name in dtypes if name in FLOATS)
        if self.interface.own and place and (self.is_sampled or not sketch.is_core):
            return bool(dtypes) and dtype == dtypes[place % len(dtypes)]
        return dtype in dtypes

    def _fitted(self, place: int, sketch: Sketch) -> Sketch:
        """`sketch`, with an `out_qinfo` that each fill chooses for itself."""
        operator = self.operator
        is_turn = (place + 1) % _DEFAULT_QINFO_PERIOD == 0 and "out_qinfo" in operator.defaults
        is_fixed = "out_qinfo" in self.scope.fixed(operator, self.interface)
        if "out_qinfo" not in operator.attribute_names or is_fixed or is_turn:
            return sketch
        fitted = sketch.attrs | {"out_qinfo": FITTED}
        return sketch._replace(attrs=fitted) if operator.admits(sketch.shapes, fitted) else sketch

    def _with_arithmetics(self, dtype: str, sketches: list[Sketch]) -> Iterator[Sketch]:
        """The named arithmetics in turn: beside each sketch, or in a sample for every other one."""
        turns = itertools.count()
        for i, sketch in enumerate(sketches):
            is_cheap = self.operator.terms(sketch.shapes, sketch.attrs) <= _MOST_ORDERED_TERMS
            is_due = is_cheap and sketch.is_core and (i % 2 or not self.is_sampled)
            named = self._named(dtype, sketch, next(turns)) if is_due else None
            if not (named and self.is_sampled):
                yield sketch
            if named:
                yield named

    def _named(self, dtype: str, sketch: Sketch, turn: int) -> Sketch | None:
        """`sketch` under the arithmetic whose turn it is, or the next one that admits it."""
        names, start = self.operator.arithmetics_for(dtype), turn + sum(map(sum, sketch.shapes))
        for offset in range(len(names)):
            attrs = sketch.attrs | {"arithmetic": names[(start + offset) % len(names)]}
            # Some arithmetics keep the input's quantization.
            for each in (attrs, attrs | {"out_qinfo": None}):
                if self.operator.admits(sketch.shapes, each):
                    return sketch._replace(attrs=each)
        return None

    def _program(self, dtype: str, sketch: Sketch) -> Program:
        operator, scope = self.operator, self.scope
        program = scope.program(operator, self.interface, dtype, sketch.shapes, sketch.attrs)
        program = replace(program, variants=(*sketch.variants, *program.variants))
        if self.interface.arrays == "jax" and self._has_int64_bias(program):
            program = replace(program, variants=(*program.variants, INT32_BIAS))
        # Some kernels take int8 weights only as converters emit them.
        always = "always_per_channel" in scope.opt_in and dtype == "qasymm8_signed"
        has_channels = operator.per_axis or (operator.channel_axis and len(sketch.shapes[1]) > 1)
        if has_channels and ("per_channel" in sketch.needs or (always and not operator.per_axis)):
            program = replace(program, per_channel=True)
        # Only JAX can be told when to work in place. Another kernel does so whenever it can.
        is_in_place = self.interface.arrays != "jax" and IN_PLACE in scope.opt_in
        if is_in_place and self._fits_in_place(program):
            program = replace(program, mode=IN_PLACE)
        return program

    def _has_int64_bias(self, program: Program) -> bool:
        """JAX would cut it to 32 bits."""
        is_layer = self.operator.channel_axis and len(program.shapes) > 2
        return bool(is_layer) and self.operator.input_dtypes(program.dtype).get(2) == "int64"

    def _series(self, dtype: str, sketch: Sketch, dealers: _Dealers) -> Series:
        fills = tuple(self.operator.fills_of(dtype, sketch.shapes, sketch.attrs))
        # Where an attribute chooses other fills, such as a pool's kind, it chooses other code too.
        names = self._dealt(fills, sketch, dealers[() if self.is_sampled else fills])
        return Series(self._program(dtype, sketch), tuple(map(Fill, names)))

    def _dealt(self, fills: Sequence[str], sketch: Sketch, dealer: Dealer[str]) -> Sequence[str]:
        """A program at the user's own shapes gets every fill."""
        if not any(map(math.prod, sketch.shapes)):
            return fills[:1]
        if self.scope.shapes or not sketch.classes:
            return fills
        most = int(_WORK[self.scope.suite] / max(sketch.work, 1))
        if not self.is_sampled:
            leading = _LEADING_FILLS if most < len(fills) else 1
            most += _LEADING_FILLS * bool(most)
            # A window or a sum of one term hides faults, so it does not stand for longer ones.
            is_single = self.operator.terms(sketch.shapes, sketch.attrs) == 1
            traits = [(trait, is_single) for trait in sketch.traits]
            return dealer.deal(fills, traits, leading, max(leading, 2), most)
        # A sample is too small to pair each fill with each class. It goes where it says most.
        outputs = math.prod(self.operator.output_shape(*sketch.shapes, **sketch.attrs))
        is_trivial = sketch.classes.get("length") is ONE  # as a softmax of one score is
        if is_trivial or (outputs < _FEW_OUTPUTS and most >= len(fills)):
            return fills[:1]
        return dealer.deal(fills, (), 2, min(max(most, 2), _SAMPLED_FILLS), most)

    def _in_other_modes(self, dtype: str, plain: list[Sketch]) -> Iterator[Series]:
        """The first few in place, with run-time attributes, and with dynamic shapes."""
        count = _MODE_PROGRAMS[self.scope.suite]
        fitting = (each for each in plain if self._fits_in_place(self._program(dtype, each)))
        chosen: dict[str, Iterable[Sketch]] = {
            IN_PLACE: itertools.islice(fitting, count),
            RUNTIME: plain[: _RUNTIME_PROGRAMS * count] if self.operator.runtime else [],
            DYNAMIC: plain[:count] if self.operator.growth else [],
        }
        for mode in (mode for mode in chosen if self.scope.allows(mode, self.interface)):
            for sketch in chosen[mode]:
                program = self._program(dtype, sketch)
                names = self.operator.fills_of(dtype, sketch.shapes, sketch.attrs)[:_MODE_FILLS]
                for each in self._grown(program) if mode == DYNAMIC else [program]:
                    yield Series(replace(each, mode=mode), tuple(map(Fill, names)))

    def _fits_in_place(self, program: Program) -> bool:
        attrs = self.operator.defaults | dict(program.attrs)
        return self.operator.fits_in_place(program.dtype, program.shapes, attrs)

    def _grown(self, program: Program) -> Iterator[Program]:
        """A growing axis is `step * d + size`, with a `d` for each place counted from the last."""
        assert self.operator.growth
        steps = self.operator.growth(program.shapes, self.operator.defaults | dict(program.attrs))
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
            yield replace(program, shapes=shapes, symbolic=symbolic)
