"""Each rule gives the same on a tile as on the whole, and on a device as in NumPy."""

import importlib.util
import os
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

from jaxval.core import boxes
from jaxval.core.accelerator import Accelerator
from jaxval.frontends.tracing import trace
from jaxval.graph import tiling
from jaxval.graph.analysis import prepare
from jaxval.graph.context import Context
from jaxval.graph.evaluate import Bounds
from jaxval.graph.instance import Instance
from jaxval.graph.tiling import Part
from jaxval.targets.screeners import opened
from tests.graph.test_rules import FUNCTIONS, inputs

# JAX compiles each new operation, which takes a while. So a few stand for the families of rules.
IN_JAX = ("softmax", "batched_dot", "scatter_set")
SCREENED = [
    ("jax", name) for name in (FUNCTIONS if os.getenv("JAXVAL_TEST_EVERY_RULE") else IN_JAX)
]
if importlib.util.find_spec("torch"):
    SCREENED += [("torch", name) for name in FUNCTIONS]


def instance_of(name):
    def variants(x, y):
        return FUNCTIONS[name](x, y), FUNCTIONS[name](x * 0.9, y * 0.9)

    arrays = inputs("float32")
    return Instance(prepare(trace(variants, *arrays, is_spec=True).graph), arrays, Context())


class RulesInPartsTest(parameterized.TestCase):
    @parameterized.named_parameters((name, name) for name in FUNCTIONS)
    def test_a_tile_has_the_values_of_the_whole(self, name):
        instance = instance_of(name)
        with mock.patch.object(tiling, "BLOCK", 8):
            bounds = Bounds(instance.prepared, instance.inputs, Context())
        for i, slot in enumerate(instance.prepared.graph.outputs):
            expected = np.broadcast_to(instance.enclosures[i].value, slot.shape)
            for box in boxes.tiles(slot.shape, [max(2 * size // 5, 1) for size in slot.shape]):
                staged = bounds.enclosure(Part(i, box))
                for found in (staged, instance.narrowed(i, box).enclosures[0]):
                    wanted = expected[boxes.index_of(box)]
                    np.testing.assert_allclose(found.value, wanted, rtol=1e-12, atol=1e-14)

    @parameterized.named_parameters((f"{each[1]}_in_{each[0]}", *each) for each in SCREENED)
    def test_a_device_gives_the_same_bounds(self, library, name):
        instance = instance_of(name)
        # Of several updates to one place, a device may let any win. The interval holds them all.
        parts = ("low", "high") if name == "scatter_set" else ("value", "low", "high")
        with Accelerator.opened(opened(library, None), seed=0) as accelerator:
            screen = Instance(instance.prepared, instance.inputs, Context(), accelerator)
            for i, theirs in enumerate(instance.enclosures):
                ours = screen.bounds.enclosure(Part(i))
                with np.errstate(invalid="ignore"):
                    width = np.nan_to_num(theirs.high - theirs.low)
                    for part in parts:
                        a, b = np.asarray(getattr(ours, part)), getattr(theirs, part)
                        is_close = np.abs(a - b) <= 1e-4 * width + 1e-12 * np.abs(b)
                        self.assertTrue(
                            np.all(is_close | (a == b) | np.isnan(a) & np.isnan(b)), part
                        )


if __name__ == "__main__":
    absltest.main()
