"""A plain function as an operator record, so that the runner treats it as any other."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model
from jaxval.cases.inputs import Input, Sizes, named_sizes
from jaxval.cases.space import Space
from jaxval.catalog.record import Attrs, Operator, Shapes
from jaxval.core.call import Attachment, Call, OutputSpec, Shape
from jaxval.core.dtypes import is_float
from jaxval.core.errors import UsageError, require
from jaxval.core.grounds import listing
from jaxval.core.memory import require_memory
from jaxval.core.quantized import Array
from jaxval.core.result import THE_OUTPUT, Result
from jaxval.frontends.calling import ROOT, Convention, Place, PyTree, placed
from jaxval.frontends.filling import Filler
from jaxval.frontends.flat import flat_record
from jaxval.frontends.fronts import Front, JaxFront
from jaxval.frontends.sizing import Sizing
from jaxval.frontends.stored import attachment, saved_bounds
from jaxval.graph.analysis import Prepared, prepare
from jaxval.graph.context import Context
from jaxval.graph.evaluate import BYTES_PER_ELEMENT, require_supported
from jaxval.graph.instance import Instance
from jaxval.graph.program import Graph
from jaxval.graph.scaling import is_scaled_up
from jaxval.graph.tiling import is_large, room_for
from jaxval.graph.vocabulary import summed_terms
from jaxval.targets.libraries import is_module
from jaxval.targets.naming import Kernel

HEADROOM = 2.0**20
"""A kernel may rearrange a spec, so what comes within this factor of overflow may overflow."""
# Of each input and output: ours, the kernel's, and one to check the guards by.
_COPIES = 3

# A step of a spec costs about a third of what an element of an operator's case does.
_STEPS_PER_ELEMENT = 3


class Labels(NamedTuple):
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
    strides: Mapping[int, Shape] = field(default_factory=dict)
    """Those of the `given` inputs that are views."""
    examples: Mapping[int, np.ndarray] = field(default_factory=dict)
    """By position, values for one case, of inputs that are filled in the others."""
    front: Front = field(default_factory=JaxFront)
    updates_in_place: bool = False
    """Whether `function` writes to its mutable inputs, and does not return their new values."""
    _untraced: dict[str, None] = field(default_factory=dict, init=False)
    _places: tuple[Place, ...] = ()
    _programs: dict[Shapes, Graph] = field(default_factory=dict, init=False)
    _prepared: dict[tuple[Shapes, object], Prepared] = field(default_factory=dict, init=False)
    _last: Instance | None = None

    def __getstate__(self) -> dict[str, object]:
        """Graphs are traced again where they are needed."""
        kept = {
            name: value for name, value in vars(self).items() if name not in ("sizing", "first")
        }
        return kept | {"_programs": {}, "_prepared": {}, "_last": None}

    def record(self) -> Operator:
        named = type(self.function) if is_module(self.function) else self.function
        name = getattr(named, "__name__", "spec")
        name = f"spec_{name}" if name.isidentifier() and name != "spec" else "spec"
        first = self.first
        output_dtype = first.outputs[0].dtype.name
        return replace(
            flat_record(name, [x.dtype for x in first.inputs], self.outputs, self.bound),
            output_shape=lambda *shapes: self.program(shapes).outputs[0].shape,
            output_dtype=lambda dtype, attrs: output_dtype,
            check=self.check,
            check_values=self.filler.check_values,
            space=self.space(),
            completed=self._completed_if_traced,
            is_scaled_up=self.is_scaled_up,
            fills_at=self.filler.names,
            left_out=self.left_out,
            strides=self.strides,
            mutable_inputs=frozenset(self.convention.mutable),
            given_inputs=self._given_inputs,
            drawn_inputs=self.filler.drawn,
            inputs=self.filler.arrays,
            terms=self.terms,
            instance=self.instance,
            attachment=self._attachment,
            has_convolution=self.has_convolution,
            int64_inputs=lambda library: () if library == "jax" else self.int64_inputs,
            input_labels=self.labels.inputs,
            describe_fill=self.filler.describe,
            describe_sizes=self.describe_sizes,
        )

    def traced(self) -> Self:
        """Raises now whatever keeps the spec from being read."""
        if self.convention.gradients and (mutable := self.convention.mutable):
            updated = listing(self.input_names[i] for i in mutable)
            raise UsageError(
                f"gradients cannot be judged with mutable inputs: the spec updates {updated}"
            )
        self._require_new_values()
        return self

    @property
    def filler(self) -> Filler:
        return Filler(self)

    @property
    def input_names(self) -> Sequence[str]:
        return self.names or self.convention.input_names(self.function)

    @property
    def kernel_convention(self) -> Convention:
        """How a kernel is called, and how its outputs are paired with the spec's."""
        return replace(self.convention, outputs=self._places)

    def describe_sizes(self, shapes: Shapes) -> str:
        sizes = named_sizes(self.inputs, shapes)
        return ", ".join(f"{name}={size}" for name, size in sizes.items())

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
        described = zip(self.program(call.shapes).outputs, self.labels.outputs, self.labels.axes)
        narrowed = "int32" if self.front.narrows else None
        return tuple(
            OutputSpec(
                y.shape, y.dtype.name, may_be_int64=y.dtype.name == narrowed, name=n, axes=axes
            )
            for y, n, axes in described
        )

    def bound(self, call: Call, model: Model) -> tuple[Enclosure, ...]:
        return self.instance(call, model).enclosures

    def instance(self, call: Call, model: Model) -> Instance:
        # The judge first tries a model that keeps subnormals. Where they may be flushed, one
        # evaluation serves both, and the output alone tells whether they were.
        model = replace(model, subnormals="any") if self.model.subnormals == "any" else model
        last = self._last
        if last is None or last.inputs is not call.inputs or last.context.model != model:
            is_roomy = "overflow" not in self.extras and not self.is_all_given
            headroom = HEADROOM if is_roomy else 1.0
            context = Context(model, headroom, self.convention.gradients, grades_branches=True)
            last = self._last = Instance(self._prepare(call.shapes, model), call.inputs, context)
        return last

    def check(self, shapes: Shapes, attrs: Attrs) -> None:
        if is_large(program := self.program(shapes)):
            plan = self._prepare(shapes, self.model).plan(room_for(BYTES_PER_ELEMENT, None))
            slots = (*program.inputs, *program.outputs)
            arrays = sum(math.prod(slot.shape) * slot.dtype.itemsize for slot in slots)
            require_memory("the spec", _COPIES * arrays + BYTES_PER_ELEMENT * plan.footprint)

    def _prepare(self, shapes: Shapes, model: Model) -> Prepared:
        if (key := (shapes, model.steps)) not in self._prepared:
            self._prepared[key] = prepare(self.program(shapes), model.allow)
        return self._prepared[key]

    def is_scaled_up(self, shapes: Shapes, larger: Shapes, attrs: Attrs, times: int) -> bool:
        return is_scaled_up(self.program(shapes), self.program(larger), times)

    def terms(self, shapes: Shapes, attrs: Attrs) -> int:
        return max(map(summed_terms, self.program(shapes).all_steps()), default=1)

    def has_convolution(self, call: Call) -> bool:
        return any(step.name == "conv" for step in self.program(call.shapes).all_steps())

    @functools.cached_property
    def sizing(self) -> Sizing:
        names = list(dict.fromkeys(name for x in self.inputs for name in x.names))
        return Sizing.of(names, lambda sizes: self.program(self.shapes_at(sizes)))

    def space(self, **attributes: tuple[object, ...]) -> Space:
        return Space(
            lambda point: self.shapes_at(self.sizing.sizes(point)),
            self.sizing.factors() | attributes,
            work=lambda point: self.sizing.work(point) / _STEPS_PER_ELEMENT,
        )

    def shapes_at(self, sizes: Sizes) -> Shapes:
        return tuple(x.shape_at(sizes) for x in self.inputs)

    def completed(self, shapes: Shapes) -> Shapes:
        """The shapes of the function's own inputs, and then those of any cotangents."""
        if not self.convention.gradients:
            return shapes
        return *shapes, *(x.shape for x in self._cotangents(shapes))

    @functools.cached_property
    def first(self) -> Graph:
        """One of its programs, with any gradients."""
        return self.program(self.completed(self.shapes_at(self.sizing.traces[0][0])))

    def left_out(self) -> Iterator[str]:
        yield from self.front.left_out()
        if untraced := list(self._untraced):
            yield f"{len(untraced)} sizes that the spec refuses, such as {untraced[0]}"

    @property
    def is_all_given(self) -> bool:
        return len(self.given) == len(self.inputs)

    @functools.cached_property
    def labels(self) -> Labels:
        """The cotangents follow the function's own inputs, and the gradients its outputs."""
        first, inputs = self.first, self.input_names
        outputs = [f"output {place}" if place.path else THE_OUTPUT for place in self._places]
        if mutable := self.convention.mutable:
            outputs[-len(mutable) :] = (f"the new value of {inputs[i]}" for i in mutable)
        cotangents, gradients = [], []
        if self.convention.gradients:
            ys, xs = zip(outputs, first.outputs), zip(inputs, self.inputs)
            cotangents = [f"the cotangent of {name}" for name, y in ys if is_float(y.dtype)]
            gradients = [f"the gradient of {name}" for name, x in xs if is_float(x.dtype)]
            gradients += (f"the gradient of {name}" for name in self.convention.parameters)
        return Labels((*inputs, *cotangents), (*outputs, *gradients), self._axis_names())

    def _axis_names(self) -> list[tuple[str, ...]]:
        """An output's axis has the name of the dimension whose size it has in every program."""
        sizes, programs = zip(*self.sizing.traces)
        by_series = {tuple(each[name] for each in sizes): name for name in sizes[0]}
        axes = []
        for shapes in zip(*([y.shape for y in each.outputs] for each in programs)):
            has_one_rank = len(set(map(len, shapes))) == 1
            axes.append(tuple(by_series.get(s, "") for s in zip(*shapes)) if has_one_rank else ())
        if self.convention.gradients:
            floats = (x for x in self.inputs if is_float(x.dtype))
            axes += (tuple(n if isinstance(n, str) else "" for n in x.shape) for x in floats)
            axes += [()] * len(self.convention.parameters)
        return axes

    def _completed_if_traced(self, shapes: Shapes) -> Shapes:
        named_sizes(self.inputs, shapes)
        try:
            self.check(completed := self.completed(shapes), {})
        except UsageError:
            self._untraced[self.describe_sizes(shapes)] = None
            raise
        return completed

    def _require_new_values(self) -> None:
        """The last outputs of the spec must be fit to take the place of its mutable inputs."""
        program, mutable = self.first, self.convention.mutable
        updated = [program.inputs[i] for i in mutable]
        due, got = (
            [f"{x.dtype}{list(x.shape)}" for x in slots]
            for slots in (updated, program.outputs[-len(mutable) :] if mutable else ())
        )
        message = "the spec must return the new values of the mutable inputs last, in order"
        require(got == due, f"{message}: expected {', '.join(due)}, got {', '.join(got)}")

    @property
    def _given_inputs(self) -> frozenset[int]:
        return frozenset(self.given) | self.filler.drawn

    def _noting_places(self, /, *arguments: PyTree, **keywords: PyTree) -> PyTree:
        returned = self.function(*arguments, **keywords)
        pairs = list(placed(returned))
        if self.updates_in_place:
            arrays = self.convention.arrays_among((*arguments, *keywords.values()))
            updated = [arrays[i] for i in self.convention.mutable]
            pairs = [(place, y) for place, y in pairs if not any(y is x for x in updated)]
            pairs += ((ROOT.below(i), x) for i, x in enumerate(updated, len(pairs)))
        self._places = tuple(place for place, _ in pairs)
        return [y for _, y in pairs]

    def flat(self, *arrays: Array) -> list[Array]:
        """The function as the runner calls a kernel."""
        held = self.front.holdings.tensors
        return self.convention.call(self._noting_places, *arrays, held=held)

    def _traced(self, structs: list[jax.ShapeDtypeStruct]) -> Graph:
        try:
            program = self.front.trace(self.flat, structs)
        except UsageError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{x.dtype}{list(x.shape)}" for x in structs)
            cause = f"{type(error).__name__}: {error}"
            message = f"{self.front.library} cannot trace the spec on {shapes}: {cause}"
            raise UsageError(message) from error
        require(program.outputs, "the spec returns no array")
        require_supported(program)
        return program

    def _cotangents(self, shapes: Shapes) -> list[jax.ShapeDtypeStruct]:
        floats = [slot for slot in self.program(shapes).outputs if is_float(slot.dtype)]
        has_inputs = self.convention.parameters or any(is_float(x.dtype) for x in self.inputs)
        has_floats = floats and has_inputs
        require(has_floats, "gradients need a float input and a float output")
        return [jax.ShapeDtypeStruct(slot.shape, slot.dtype) for slot in floats]

    def _attachment(self, call: Call, model: Model, failure: Result) -> Attachment:
        specs = self.outputs(call)
        enclosures, patches = saved_bounds(self.bound, self.instance, call, specs, model, failure)
        given = self.int64_inputs, failure.draws, self.strides, self._given_inputs
        return attachment(self.kernel_convention, specs, enclosures, *given, patches)
