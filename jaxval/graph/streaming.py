"""Joins elementwise steps on a large tensor, so that what lies between them is never whole."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from jaxval.graph.blocks import BLOCK, Assembly, are_on_host, indices, part
from jaxval.graph.program import Graph, Step
from jaxval.graph.values import Value
from jaxval.graph.vocabulary import ELEMENTWISE

_ELEMENTWISE = {*ELEMENTWISE, "mask", "softmax_shift"}


def streamed(graph: Graph) -> Graph:
    steps: list[Step] = []
    chain: list[Step] = []
    for position, step in enumerate(graph.steps):
        is_link = step.name in _ELEMENTWISE and math.prod(step.shape) > BLOCK
        reads_chain = any(link.outputs[0] in step.inputs for link in chain)
        if chain and (step.shape != chain[0].shape if is_link else reads_chain):
            steps.append(_joined(chain, graph, position))
            chain = []
        (chain if is_link else steps).append(step)
    if chain:
        steps.append(_joined(chain, graph, len(graph.steps)))
    return replace(graph, steps=tuple(steps))


def run_stream(
    step: Step, run: Callable[[Graph, Sequence[Value]], list[Value]], *operands: Value
) -> list[Value]:
    if not are_on_host(operands):
        return run(step.bodies[0], operands)
    body = functools.cache(step.bodies[0].broadcast)
    assemblies = [Assembly(step.shape) for _ in step.outputs]
    for at in indices(step.shape):
        shape = np.broadcast_to(False, step.shape)[at].shape
        for assembly, piece in zip(assemblies, run(body(shape), [part(x, at) for x in operands])):
            assembly.put(at, piece)
    return [assembly.whole() for assembly in assemblies]


def _joined(chain: list[Step], graph: Graph, end: int) -> Step:
    """`chain` as one step, which gives whatever is read from step `end` on."""
    later = {slot for step in graph.steps[end:] for slot in step.inputs} | {*graph.outputs}
    made = [link.outputs[0] for link in chain]
    inputs = tuple(dict.fromkeys(x for link in chain for x in link.inputs if x not in made))
    outputs = tuple(slot for slot in made if slot in later or slot == made[-1])
    return Step("stream", inputs, outputs, bodies=(Graph(inputs, tuple(chain), outputs),))
