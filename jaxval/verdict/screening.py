"""Judges a large case on an accelerator, and holds what that finds against NumPy.

docs/large.md tells why a fault of the accelerator can neither fail a kernel nor pass one.
"""

import logging
import traceback
import zlib

import numpy as np

from jaxval.bounds.grid import Array
from jaxval.bounds.sharpness import picked, spaced
from jaxval.core import boxes
from jaxval.core.accelerator import Accelerator, Screener, ScreenError
from jaxval.core.boxes import Box, patch_around, spot_around
from jaxval.core.call import Shape
from jaxval.core.dtypes import element_type
from jaxval.core.progress import tracked
from jaxval.graph.tiling import Part
from jaxval.verdict.blocks import Block, SpecBlocks, block_index
from jaxval.verdict.contract import Arrays
from jaxval.verdict.findings import Examine, Finding

_SAMPLE = 64
_log = logging.getLogger("jaxval")


def screened(
    tiles: SpecBlocks, outputs: Arrays, examine: Examine, screener: Screener
) -> list[Finding] | None:
    """None if the host must judge the case itself."""
    try:
        with Accelerator.opened(screener, _seed(outputs)) as accelerator:
            try:
                return _Screening(tiles, outputs, examine, accelerator).findings()
            except Exception as error:
                # The frames hold tensors, which must be gone before the memory is handed back.
                traceback.clear_frames(error.__traceback__)
                raise
    except Exception as error:  # it may be out of memory, or lack an operation
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        _log.warning("The host judges a case, as the %s screen failed. %s", screener.name, cause)
        return None


class _Screening:
    def __init__(
        self, tiles: SpecBlocks, outputs: Arrays, examine: Examine, accelerator: Accelerator
    ) -> None:
        self._on_host, self._tiles = tiles, tiles.on(accelerator)
        self._outputs, self._examine, self._accelerator = outputs, examine, accelerator

    def findings(self) -> list[Finding]:
        parts = self._tiles.parts
        found = list(tracked(map(self._screened, parts), len(parts)))
        branches = self._tiles.instance.bounds.branches
        if failures := [each for each in found if each.is_wrong]:
            return [self._confirmed(failures), *map(Finding.without_worst, found)]
        if silent := next((part for part, each in zip(parts, found) if not each.comparison), None):
            corner = tuple(line.start for line in silent.box or ())
            if self._from_the_inputs(silent.output, self._patch(silent.output, corner)).comparison:
                raise ScreenError("it has no opinion where NumPy has one")
            return found
        for output, y in enumerate(self._outputs):
            own = [each for each in found if each.output == output]
            if y.size:
                self._passing_spot(
                    output, max(own, key=Finding.share).position(), boxes.whole(y.shape)
                )
        return [found[0]._replace(branches=branches), *found[1:]]

    def _screened(self, part: Part) -> Finding:
        """One tile of each output has a random spot, where an error is then planted."""
        block, whole = self._tiles.block(part), self._outputs[part.output]
        output, box = whole[block_index(part.box)], part.box or ()
        finding = self._examine(block, self._accelerator.put(output))
        position = self._accelerator.random_position(part.output, whole.shape)
        if boxes.contains(box, position) and finding.comparison and not finding.is_wrong:
            spot, planted = self._passing_spot(part.output, position, box), output.copy()
            index = block_index(boxes.relative(spot_around(position, box), box))
            planted[index] = _nonsense(planted[index])
            is_due = self._examine(spot, planted[index]).is_wrong
            if is_due and not self._examine(block, self._accelerator.put(planted)).is_wrong:
                raise ScreenError("it passes an error that was planted")
        return finding

    def _passing_spot(self, output: int, position: Shape, within: Box) -> Block:
        spot = self._tiles.block(Part(output, spot_around(position, within), is_on_host=True))
        if self._on_numpy(spot).is_wrong:
            raise ScreenError("it passes elements that NumPy fails")
        return spot

    def _confirmed(self, failures: list[Finding]) -> Finding:
        """NumPy's own finding around the worst element of the first wrong output."""
        output = failures[0].output
        worst = max((each for each in failures if each.output == output), key=Finding.share)
        # The second judge may need all the elements that it has pooled.
        for box in (self._patch(output, worst.position()), worst.wrong_box()):
            if (finding := self._from_the_inputs(output, box)).is_wrong:
                return finding
        raise ScreenError("it fails elements that NumPy passes")

    def _patch(self, output: int, position: Shape) -> Box:
        return patch_around(position, self._outputs[output].shape)

    def _from_the_inputs(self, output: int, box: Box) -> Finding:
        return self._on_numpy(self._on_host.from_the_inputs(output, box))

    def _on_numpy(self, block: Block) -> Finding:
        return self._examine(block, self._outputs[block.output][block_index(block.at)])


def _seed(outputs: Arrays) -> int:
    """So each case is audited in other places, and in the same ones when it runs again."""
    samples = (picked(y, y.shape, spaced(y.size, _SAMPLE)) for y in outputs)
    return zlib.crc32(b"".join(each.tobytes() for each in samples))


def _nonsense(values: np.ndarray) -> Array:
    format = element_type(values.dtype).format
    if format is None:
        return ~values
    return np.nan if format.has_nan else np.where(values > 0, format.lowest, format.max)
