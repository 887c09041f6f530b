"""A plain JAX function as an operator record, so that the runner treats it as any other."""

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import NamedTuple

import jax
import numpy as np

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model
from jaxval.cases.generate import BALANCED, GIVEN, Request
from jaxval.cases.inputs import Input, named_sizes
from jaxval.cases.registry import FILLS, find
from jaxval.cases.spec_inputs import OPTIONAL_FILLS, SPEC_FILLS, Roles, filled
from jaxval.catalog.common import AROUND_TILES, PAST_A_TILE
from jaxval.catalog.record import Attrs, Operator, Shapes, Sketch
from jaxval.catalog.record.computation import enclosed
from jaxval.core.call import Attachment, Call, OutputSpec
from jaxval.core.dtypes import is_float
from jaxval.core.errors import UsageError, require
from jaxval.core.grounds import listing
from jaxval.core.memory import require_memory
from jaxval.core.result import THE_OUTPUT
from jaxval.frontends.calling import Convention, Place, PyTree, placed
from jaxval.frontends.stored import attachment, flat_record
from jaxval.frontends.tracing import trace
from jaxval.graph.analysis import Prepared, is_deep, prepare
from jaxval.graph.context import Context
from jaxval.graph.drawing import with_draws
from jaxval.graph.evaluate import enclose, require_supported
from jaxval.graph.parameters import GAIN, USUAL, Size, may_saturate, parameter_sizes
from jaxval.graph.picks import with_picks
from jaxval.graph.program import Graph
from jaxval.graph.vocabulary import summed_terms
from jaxval.targets.naming import Kernel

HEADROOM = 2.0**20
"""A kernel may rearrange a spec, so what comes within this factor of overflow may overflow."""
# In elements computed: what all of a program's fills may cost, and the later phases of its combs.
_WORK = {"quick": (1.5e9, 3e7), "full": (2e10, 1e9)}
_FEWEST_FILLS, _MOST_PHASES = 12, 64
# A few elements say little, and it takes several dense cases to tell a loss from a constant.
_FEW_ELEMENTS, _CASES_FOR_FEW_ELEMENTS = 32, 6
# Matrix products run so much faster than the other steps.
_PRODUCTS_PER_ELEMENT = 64
# Value and radius in float64, for an operand, a result, and a copy of each.
_BYTES_PER_ELEMENT = 64

# The sizes that named dimensions take.
_SMALL = (5, 7, 3, 6, 9, 2)
_ALIGNED = (64, 128, 32, 16)
# With more names than this large at once, the tensors would be too large.
_MOST_LARGE = 3
_LONG = 1031  # the first prime past four tiles of 256
_FULL_ROUNDS = 12


class _Labels(NamedTuple):
    """What a report calls the inputs, the outputs, and the axes of each output."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    axes: list[tuple[str, ...]]


@dataclass
class Spec:
    function: Kernel
    convention: Convention
    inputs: Sequence[Input]
    given: Mapping[int, np.ndarray]
    """By position, the inputs that are used as they are."""
    model: Model
    suite: str = "quick"
    extras: Sequence[str] = ()
    """Keys of `OPTIONAL_FILLS`."""
    int64_inputs: Collection[int] = ()
    """The inputs that the user gave as int64, and that the spec takes as int32."""
    names: Sequence[str] = ()
    """The names of the inputs, if they are not those that `function` gives them."""
    untraced: list[str] = field(default_factory=list)
    """The sizes that `sketches` has had to leave out."""
    _places: tuple[Place, ...] = ()
    _programs: dict[Shapes, Graph] = field(default_factory=dict)
    _prepared: dict[tuple[Shapes, object], Prepared] = field(default_factory=dict)
    _last: tuple[tuple[np.ndarray, ...], Model, tuple[Enclosure, ...]] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_programs": {}, "_prepared": {}, "_last": None}

    def record(self) -> Operator:
        name = getattr(self.function, "__name__", "spec")
        name = f"spec_{name}" if name.isidentifier() and name != "spec" else "spec"
        first = self.program(self.sketches[0].sizes)
        output_dtype = first.outputs[0].dtype.name
        return replace(
            flat_record(name, [x.dtype for x in first.inputs], self.outputs, self.bound),
            output_shape=lambda *shapes: self.program(shapes).outputs[0].shape,
            output_dtype=lambda dtype, attrs: output_dtype,
            check=self.check,
            check_values=self.check_values,
            sketches=lambda: self.sketches,
            inputs=self.fill,
            terms=self.terms,
            attachment=self._attachment,
            has_convolution=self.has_convolution,
            int64_inputs=lambda library: () if library == "jax" else self.int64_inputs,
            input_labels=self._labels.inputs,
            describe_fill=self.describe_fill,
            describe_sizes=self.describe_sizes,
        )

    @property
    def kernel_convention(self) -> Convention:
        """How a kernel is called, and how its outputs are paired with the spec's."""
        self.program(self.sketches[0].sizes)
        return replace(self.convention, outputs=self._places)

    def describe_sizes(self, shapes: Shapes) -> str:
        sizes = named_sizes(self.inputs, shapes)
        return ", ".join(f"{name}={size}" for name, size in sizes.items())

    def describe_fill(self, fill: str, shapes: Shapes, dtype: str) -> str:
        if fill == GIVEN:
            return find(GIVEN).description
        if fill.partition(".")[0] not in FILLS:  # an earlier release has stored the case
            return ""
        alike: dict[str, list[str]] = {}
        for i, each in self._roles(shapes).assigned(fill).items():
            if i >= len(self.inputs) or is_float(self.inputs[i].dtype):
                alike.setdefault(find(each).description, []).append(self._labels.inputs[i])
        return "; ".join(f"for {listing(names)}, {words}" for words, names in alike.items())

    def program(self, shapes: Shapes) -> Graph:
        """The spec traced at `shapes`, with its gradients if those include the cotangents'."""
        if shapes not in self._programs:
            count = len(self.inputs)
            named_sizes(self.inputs, shapes[:count])
            structs = [jax.ShapeDtypeStruct(s, x.dtype) for s, x in zip(shapes, self.inputs)]
            structs += self._cotangents(shapes[:count]) if len(shapes) > count else []
            require(shapes == tuple(x.shape for x in structs), "a cotangent has the wrong shape")
            self._programs[shapes] = self._traced(structs)
        return self._programs[shapes]

    def outputs(self, call: Call) -> tuple[OutputSpec, ...]:
        described = zip(self.program(call.shapes).outputs, self._labels.outputs, self._labels.axes)
        return tuple(
            OutputSpec(y.shape, y.dtype.name, may_be_int64=y.dtype == np.int32, name=n, axes=axes)
            for y, n, axes in described
        )

    def bound(self, call: Call, model: Model) -> tuple[Enclosure, ...]:
        # The judge first tries a model that keeps subnormals. Where they may be flushed, one
        # evaluation serves both, and the output alone tells whether they were.
        model = replace(model, subnormals="any") if self.model.subnormals == "any" else model
        if self._last is None or self._last[0] is not call.inputs or self._last[1] != model:
            is_roomy = "overflow" not in self.extras and not self._is_all_given
            headroom = HEADROOM if is_roomy else 1.0
            context = Context(model, headroom, self.convention.gradients, grades_branches=True)
            if (key := (call.shapes, model.steps)) not in self._prepared:
                self._prepared[key] = prepare(self.program(call.shapes), model.allow)
            self._last = None  # frees its memory first
            evaluation = self._prepared[key], call.inputs, context
            bounds = with_picks(enclose(*evaluation), *evaluation)
            self._last = call.inputs, model, with_draws(bounds, *evaluation)
        return self._last[2]

    def check(self, shapes: Shapes, attrs: Attrs) -> None:
        self.program(shapes)

    def check_values(self, call: Call) -> None:
        sizes = named_sizes(self.inputs, call.shapes)
        for i, (described, x) in enumerate(zip(self.inputs, call.inputs)):
            if x.dtype == bool and x.ndim and i not in self.given:
                require(x.any(-1).all(), "a row of a mask keeps nothing")
            low, high = described.limits(sizes)
            values = x.astype(np.float64)
            require(not np.any((values < low) | (values > high)), f"values outside {described}")

    def terms(self, shapes: Shapes, attrs: Attrs) -> int:
        return max(map(summed_terms, self.program(shapes).all_steps()), default=1)

    def has_convolution(self, call: Call) -> bool:
        return any(step.name == "conv" for step in self.program(call.shapes).all_steps())

    def fill(self, request: Request) -> tuple[np.ndarray, ...]:
        shapes, name = request.shapes, "normal" if request.fill == GIVEN else request.fill
        sizes, phase = named_sizes(self.inputs, shapes), int(name.partition(".")[2] or 0)
        slots, tensors = self.program(shapes).inputs, dict(self.given)
        is_balanced = name.partition(".")[0] == BALANCED
        parameters = self._parameters(shapes) if is_balanced else {}
        for i, fill in self._roles(shapes).assigned(name).items():
            described = self.inputs[i] if i < len(self.inputs) else Input(shapes[i], slots[i].dtype)
            draw = replace(request.draw, shape=shapes[i], dtype=described.dtype.name, phase=phase)
            if is_balanced:
                # A variance is added to epsilon as a bias would be, but it is near 1.
                is_variance = i in parameters and described.positive
                mean, deviation = GAIN if is_variance else parameters.get(i, USUAL)
                if phase % 2 and i in parameters and not mean:
                    deviation /= 2  # or a stack with no norms outgrows its activations
                draw = replace(draw, span=(mean - deviation, mean + deviation))
            tensors[i] = filled(fill, draw, described.limits(sizes))
        return tuple(tensors[i] for i in range(len(shapes)))

    @functools.cached_property
    def sketches(self) -> list[Sketch]:
        """Sizes at which the spec cannot be traced are left out, as long as some remain."""
        names = list(dict.fromkeys(name for x in self.inputs for name in x.names))
        traced, refusals = [], []
        for sizes in _assignments(names, self.suite):
            shapes = tuple(x.shape_at(sizes) for x in self.inputs)
            try:
                if self.convention.gradients:
                    shapes += tuple(x.shape for x in self._cotangents(shapes))
                self.program(shapes)
                traced.append(shapes)
            except UsageError as refusal:
                refusals.append(refusal)
                self.untraced.append(self.describe_sizes(shapes))
        if not traced:
            raise refusals[0]
        return [Sketch(each, fills=self._fills(each), exhaustive=True) for each in traced]

    @property
    def _is_all_given(self) -> bool:
        return len(self.given) == len(self.inputs)

    @functools.cached_property
    def _labels(self) -> _Labels:
        """The cotangents follow the function's own inputs, and the gradients its outputs."""
        first = self.program(self.sketches[0].sizes)
        inputs = self.names or self.convention.input_names(self.function)
        outputs = [f"output {place}" if place.path else THE_OUTPUT for place in self._places]
        cotangents, gradients = [], []
        if self.convention.gradients:
            ys, xs = zip(outputs, first.outputs), zip(inputs, self.inputs)
            cotangents = [f"the cotangent of {name}" for name, y in ys if is_float(y.dtype)]
            gradients = [f"the gradient of {name}" for name, x in xs if is_float(x.dtype)]
        return _Labels((*inputs, *cotangents), (*outputs, *gradients), self._axis_names())

    def _axis_names(self) -> list[tuple[str, ...]]:
        """An output's axis has the name of the dimension whose size it has in every program."""
        programs = [self.program(sketch.sizes) for sketch in self.sketches]
        sizes = [named_sizes(self.inputs, [x.shape for x in each.inputs]) for each in programs]
        by_series = {tuple(each[name] for each in sizes): name for name in sizes[0]}
        axes = []
        for shapes in zip(*([y.shape for y in each.outputs] for each in programs)):
            has_one_rank = len(set(map(len, shapes))) == 1
            axes.append(tuple(by_series.get(s, "") for s in zip(*shapes)) if has_one_rank else ())
        return axes

    def _noting_places(self, *arguments: PyTree) -> PyTree:
        returned = self.function(*arguments)
        self._places = tuple(place for place, _ in placed(returned))
        return returned

    def _traced(self, structs: list[jax.ShapeDtypeStruct]) -> Graph:
        try:
            flat = functools.partial(self.convention.call, self._noting_places)
            program = trace(flat, *structs, is_spec=True).graph
        except Exception as error:
            shapes = ", ".join(f"{x.dtype}{list(x.shape)}" for x in structs)
            message = f"JAX cannot trace the spec on {shapes}: {type(error).__name__}: {error}"
            raise UsageError(message) from error
        require(program.outputs, "the spec returns no array")
        require_supported(program)
        slots = [*program.inputs, *(slot for step in program.all_steps() for slot in step.outputs)]
        require_memory("the spec", _BYTES_PER_ELEMENT * max(math.prod(x.shape) for x in slots))
        return program

    def _cotangents(self, shapes: Shapes) -> list[jax.ShapeDtypeStruct]:
        floats = [slot for slot in self.program(shapes).outputs if is_float(slot.dtype)]
        has_floats = floats and any(is_float(x.dtype) for x in self.inputs)
        require(has_floats, "gradients need a float input and a float output")
        return [jax.ShapeDtypeStruct(slot.shape, slot.dtype) for slot in floats]

    def _roles(self, shapes: Shapes) -> Roles:
        return Roles.of(self.inputs, shapes, [i for i in range(len(shapes)) if i not in self.given])

    def _parameters(self, shapes: Shapes) -> dict[int, Size]:
        free = [i for i, x in enumerate(self.inputs) if is_float(x.dtype) and i not in self.given]
        return parameter_sizes(self.program(shapes), free)

    def _fills(self, shapes: Shapes) -> tuple[str, ...]:
        if self._is_all_given:
            return (GIVEN,)
        roles, work = self._roles(shapes), max(_work(self.program(shapes)), 1)
        count, phases = (int(budget / work) for budget in _WORK[self.suite])
        chosen = roles.distinct(SPEC_FILLS)[: max(count, _FEWEST_FILLS)]
        program = self.program(shapes)
        if (is_deep(program) or may_saturate(program)) and self._parameters(shapes):
            chosen.insert(1, BALANCED)
        if is_deep(program):
            is_small = math.prod(program.outputs[0].shape) < _FEW_ELEMENTS
            dense, usual = (BALANCED, 2) if BALANCED in chosen else ("normal", 1)
            cases = _CASES_FOR_FEW_ELEMENTS if is_small else usual
            chosen += (f"{dense}.{i}" for i in range(1, cases))
        later = itertools.islice(roles.later_phases(shapes), min(phases, _MOST_PHASES))
        return (*chosen, *later, *(name for extra in self.extras for name in OPTIONAL_FILLS[extra]))

    def _attachment(self, call: Call, model: Model, draws: int) -> Attachment:
        specs = self.outputs(call)
        enclosures = enclosed(self.bound, call, specs, model)
        return attachment(self.kernel_convention, specs, enclosures, self.int64_inputs, draws)


def _work(program: Graph) -> float:
    """About how many elements it takes to bound `program` once."""
    total = 0.0
    for step in program.steps:
        size = math.prod(step.shape)
        is_view = step.name in ("broadcast", "reshape", "transpose")
        total += (0 if is_view else size) + size * summed_terms(step) / _PRODUCTS_PER_ELEMENT
        total += step.params.get("length", 1) * sum(map(_work, step.bodies))
    return total


def _assignments(names: Sequence[str], suite: str) -> Iterator[dict[str, int]]:
    """Small, whole tiles, just off whole tiles, then each name in turn past a tile, long and 1."""
    small = {name: _SMALL[i % len(_SMALL)] for i, name in enumerate(names)}
    yield small
    if not names:
        return
    last = list(reversed(names))[:_MOST_LARGE]
    yield dict.fromkeys(names, 8) | dict(zip(last, _ALIGNED))
    yield small | {name: size + (-1) ** i for i, (name, size) in enumerate(zip(last, _ALIGNED))}
    for i, name in enumerate(names):
        yield small | {name: PAST_A_TILE[i % len(PAST_A_TILE)]}
        yield dict.fromkeys(names, 8) | {name: 512}
        yield small | {name: _LONG}
        yield small | {name: 1}
    random = Random(0)
    for _ in range(_FULL_ROUNDS if suite == "full" else 0):
        chosen = random.sample(names, min(len(names), 2))
        yield small | {name: random.choice(AROUND_TILES + PAST_A_TILE) for name in chosen}
