"""Joins elementwise steps on a large tensor, so that what lies between them is never whole."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from jaxval.graph.blocks import BLOCK, Assembly, indices, part
from jaxval.graph.program import Program, Step
from jaxval.graph.rules import arithmetic, comparisons, elementary
from jaxval.graph.values import Value

_ELEMENTWISE = {*arithmetic.RULES, *comparisons.RULES, *elementary.RULES, "convert_element_type"}


def chained(program: Program) -> Program:
    steps: list[Step] = []
    chain: list[Step] = []
    for position, step in enumerate(program.steps):
        is_link = step.name in _ELEMENTWISE and math.prod(step.shape) > BLOCK
        reads_chain = any(link.outputs[0] in step.inputs for link in chain)
        if chain and (step.shape != chain[0].shape if is_link else reads_chain):
            steps.append(_joined(chain, program, position))
            chain = []
        (chain if is_link else steps).append(step)
    steps += [_joined(chain, program, len(program.steps))] if chain else []
    return replace(program, steps=steps)


def run_chain(
    step: Step, run: Callable[[Program, Sequence[Value]], list[Value]], *operands: Value
) -> list[Value]:
    body = functools.cache(step.bodies[0].broadcast)
    assemblies = [Assembly(step.shape) for _ in step.outputs]
    for at in indices(step.shape):
        shape = np.broadcast_to(False, step.shape)[at].shape
        for assembly, piece in zip(assemblies, run(body(shape), [part(x, at) for x in operands])):
            assembly.put(at, piece)
    return [assembly.whole() for assembly in assemblies]


def _joined(chain: list[Step], program: Program, end: int) -> Step:
    """`chain` as one step, which gives whatever is read from step `end` on."""
    later = {slot for step in program.steps[end:] for slot in step.inputs} | {*program.outputs}
    made = [link.outputs[0] for link in chain]
    inputs = tuple(dict.fromkeys(x for link in chain for x in link.inputs if x not in made))
    outputs = tuple(slot for slot in made if slot in later or slot == made[-1])
    return Step("chain", inputs, outputs, {}, bodies=(Program(inputs, {}, chain, outputs),))
