"""Compares whole outputs with the reference and its bound, a block at a time."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.grid import Array
from jaxval.bounds.model import Model
from jaxval.bounds.sharpness import sampled
from jaxval.catalog import Operator
from jaxval.core.boxes import patch_around
from jaxval.core.call import Call, OutputSpec, Shape
from jaxval.core.errors import UsageError
from jaxval.graph.tiling import each_tile, is_large
from jaxval.verdict.blocks import (
    Batch,
    Block,
    Index,
    SpecBlocks,
    block_index,
    enclosures,
    split_blocks,
)
from jaxval.verdict.contract import Arrays
from jaxval.verdict.elements import compare_elements
from jaxval.verdict.findings import Comparison, Examine, Finding
from jaxval.verdict.screening import screened

Rounding = Callable[[Enclosure, OutputSpec], Enclosure]


@np.errstate(all="ignore")
def compare_outputs(
    operator: Operator,
    call: Call,
    outputs: Arrays,
    model: Model,
    rounding: Rounding | None = None,
    sample: bool = False,
) -> Comparison:
    """`outputs` have the right shapes and dtypes. `rounding` stands in for rounding to nearest."""
    specs, found = operator.output_specs(call), Comparison()

    def examine(block: Block, output: Array) -> Finding:
        spec, enclosure = specs[block.output], block.enclosure()
        rounded = rounding(enclosure, spec) if rounding else enclosure
        comparison = compare_elements(output, rounded, spec, model)
        is_sampled = sample and comparison.wrong is None
        few = sampled(rounded, output.shape, spec, block.shift) if is_sampled else None
        traits = enclosure.branches, bool(enclosure.drawn), enclosure.is_deep
        return Finding(block.output, block.at, comparison, few, *traits)

    for finding in findings(operator, call, outputs, model, examine):
        found.add(finding, specs[finding.output].shape)
    return found


def findings(
    operator: Operator, call: Call, outputs: Arrays, model: Model, examine: Examine
) -> Iterator[Finding]:
    """What `examine` finds in each block, on whichever device is fastest."""

    def on_host(block: Block) -> Finding:
        return examine(block, outputs[block.output][block_index(block.at)])

    def of_batch(batch: Batch) -> list[Finding]:
        return list(map(on_host, batch()))

    is_finite = bool(model.steps) and all(np.isfinite(output).all() for output in outputs)
    tiles = SpecBlocks.of(operator, call, model, is_finite)
    screener = tiles and operator.screener(tiles.instance.prepared.work)
    if tiles and screener and (found := screened(tiles, outputs, examine, screener)):
        yield from found
    elif tiles and is_large(tiles.instance.prepared.graph):
        # The first computes the tensors that are held, and needs all the threads for that.
        parts = tiles.parts
        first = on_host(tiles.block(parts[0]))
        others = list(each_tile(lambda part: on_host(tiles.block(part)), parts[1:]))
        yield from (first._replace(branches=tiles.instance.bounds.branches), *others)
    else:
        batches = split_blocks(operator, call, model, is_finite)
        yield from itertools.chain.from_iterable(each_tile(of_batch, batches))


@np.errstate(all="ignore")
def exact_near(
    operator: Operator, call: Call, model: Model, output: int, position: Shape
) -> tuple[Index, np.ndarray]:
    """The exact values of an output, or of a part of a large one, and where those lie."""
    if operator.patches:
        (block,) = (x for x in split_blocks(operator, call, model, True)[0]() if x.output == output)
        return block_index(block.at), block.enclosure().value
    tiles = SpecBlocks.of(operator, call, model, is_finite=True)
    if not (tiles and is_large(tiles.instance.prepared.graph)):
        return ..., exact_output(operator, call, model, output)
    block = tiles.from_the_inputs(output, patch_around(position, tiles.specs[output].shape))
    return block_index(block.at), block.enclosure().value


@np.errstate(all="ignore")
def exact_output(operator: Operator, call: Call, model: Model, output: int = 0) -> np.ndarray:
    specs = operator.output_specs(call)
    value = enclosures(operator, call, specs, model, for_finite_outputs=True)[output].value
    return np.broadcast_to(value, specs[output].shape)


@np.errstate(all="ignore")
def relative_error(operator: Operator, call: Call, output: np.ndarray, model: Model) -> float:
    """The norm of the first output's error, over the norm of its exact value."""
    exact = exact_output(operator, call, model)
    return float(np.linalg.norm(output.astype(np.float64) - exact) / np.linalg.norm(exact))


def is_valid(operator: Operator, call: Call) -> bool:
    """Whether the operator still defines a call whose attributes or inputs have been changed."""
    try:
        operator.check(call.shapes, call.attrs)
        operator.check_values(call)
    except UsageError:
        return False
    return True
