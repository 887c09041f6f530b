"""What an audit needs to know of one step of a model, in whichever library that runs."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from jaxval.bounds.model import Model
from jaxval.catalog import Operator
from jaxval.core.call import Call, OutputSpec
from jaxval.frontends.flat import flat_record
from jaxval.graph.analysis import is_deep, prepare
from jaxval.graph.context import Context
from jaxval.graph.instance import Instance
from jaxval.graph.program import Graph, Slot
from jaxval.graph.vocabulary import MOVES, PRODUCTS, longest_sum, summed_terms


class Meaning(NamedTuple):
    """What a step computes from its operands."""

    record: Operator
    """The step alone as an operator."""
    only_moves: bool = False
    terms: int = 1
    """The most that one output adds up."""
    is_product: bool = False
    """Whether it has one matrix product or convolution of floats."""
    summed: int = 0
    """The operand whose zeros make its sums short."""

    @classmethod
    def of(cls, name: str, graph: Graph) -> Self:
        steps = list(graph.all_steps())
        products = [step for step in graph.steps if step.name in PRODUCTS]
        summed = _operand_behind(graph, products[0].inputs[1]) if products else 0
        return cls(
            _record(name, graph),
            only_moves=all(step.name in MOVES for step in steps),
            terms=max(map(longest_sum, graph.steps), default=1) if graph.inputs else 1,
            is_product=len(products) == 1 and products[0].is_float,
            summed=summed,
        )

    def call(self, operands: Sequence[object]) -> Call:
        # The runner takes a call's dtype from its inputs, so a step with none gets one.
        return Call(tuple(map(np.asarray, operands)) or (np.zeros((), self.record.dtypes[0]),), {})


class Spelling(NamedTuple):
    """A step as source for a reproducer."""

    source: str
    """Defines `operator(*inputs)`, which gives a list of outputs."""
    is_standalone: bool
    """Whether a new process would run the same kernel."""


class Step(Hashable, Protocol):
    """Equal values, such as the turns of a traced loop, have one result between them."""

    @property
    def name(self) -> str:
        """As its library calls it."""

    @property
    def source(self) -> str:
        """Where it is in the model, with the file and the line."""

    @property
    def layer(self) -> str:
        """The name of the part of the model that it is in, if there is one."""


class Computation(Step, Protocol):
    @property
    def meaning(self) -> Meaning: ...

    @property
    def kind(self) -> Hashable:
        """Equal for two steps only if they run the same kernel."""

    @property
    def spelling(self) -> Spelling | None:
        """None if a reproducer can export it."""

    def run(self, operands: Sequence[Any]) -> Sequence[Any]:
        """Its outputs for other operands, which are arrays of its library."""


class Visitor(Protocol):
    """Is shown each step of a model, once that has run."""

    def visit(self, step: Computation, operands: Sequence[Any], outputs: Sequence[Any]) -> None:
        """The arrays may change or vanish after this call."""

    def pass_view(self, step: Step, call: Call) -> None:
        """The step has touched no element. Only the shapes and dtypes in `call` count."""

    def skip(self, why: str, source: str, only_moves: bool = False) -> None:
        """Something has run that cannot be judged."""


def _record(name: str, graph: Graph) -> Operator:
    specs = tuple(OutputSpec(slot.shape, slot.dtype.name) for slot in graph.outputs)
    prepared = functools.cache(functools.partial(prepare, graph))

    def instance(call: Call, model: Model) -> Instance:
        # The draws have no room for a float32 transform's errors, which an audit accepts.
        context = Context(model, half_sums=False, draws=bool(model.steps) or is_deep(graph))
        return Instance(prepared(model.allow), call.inputs[: len(graph.inputs)], context)

    dtypes = [slot.dtype for slot in graph.inputs or graph.outputs[:1]]
    return replace(
        flat_record(name, dtypes, lambda call: specs, lambda *args: instance(*args).enclosures),
        instance=instance,
        terms=lambda shapes, attrs: max(map(summed_terms, graph.steps), default=1),
        has_convolution=lambda call: any(step.name == "conv" for step in graph.steps),
    )


def _operand_behind(graph: Graph, slot: Slot) -> int:
    while (step := graph.maker(slot)) and step.inputs:
        slot = step.inputs[0]
    return graph.inputs.index(slot) if slot in graph.inputs else 0
