"""A graph with its inputs: all that the judges may ask about one call."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.grid import Array
from jaxval.core.accelerator import Accelerator
from jaxval.core.boxes import Box, index_of
from jaxval.graph.analysis import Prepared
from jaxval.graph.cones import cone
from jaxval.graph.context import Context
from jaxval.graph.drawing import Draws, with_draws
from jaxval.graph.evaluate import Bounds, enclose
from jaxval.graph.picks import open_choice, with_picks


@dataclass(frozen=True, eq=False)
class Instance:
    """Nothing is computed before it is asked for."""

    prepared: Prepared
    inputs: Sequence[Array]
    context: Context
    accelerator: Accelerator | None = None
    _narrowed: dict[tuple[int, Box], "Instance"] = field(default_factory=dict, init=False)

    @functools.cached_property
    def bounds(self) -> Bounds:
        return Bounds(self.prepared, self.inputs, self.context, self.accelerator)

    @functools.cached_property
    def draws(self) -> Draws:
        return Draws(self.prepared, self.inputs, self.context, self.accelerator)

    @functools.cached_property
    def enclosures(self) -> tuple[Enclosure, ...]:
        """Of the whole outputs."""
        evaluation = self.prepared, self.inputs, self.context
        return with_draws(with_picks(enclose(*evaluation), *evaluation), *evaluation)

    @property
    def can_be_cut(self) -> bool:
        """Indices that may trade places are judged together."""
        graph = self.prepared.graph
        return not any(open_choice(slot, graph, self.context) for slot in graph.outputs)

    def narrowed(self, output: int, box: Box) -> "Instance":
        """Its only output is that `box`. It is on the host, and starts from the inputs."""
        if (output, box) not in self._narrowed:
            graph = self.prepared.graph
            found = cone(graph, {graph.outputs[output]: box})
            given = {**graph.constants, **dict(zip(graph.inputs, self.inputs))}
            inputs = [given[slot][*index_of(read), ...] for slot, read in found.reads.items()]
            prepared = replace(self.prepared, graph=found.graph)
            self._narrowed[output, box] = Instance(prepared, inputs, self.context)
        return self._narrowed[output, box]
