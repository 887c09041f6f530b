"""The rules run unchanged on arrays that stay on a device, and give the bounds that NumPy does."""

import os

import jax
import numpy as np
from absl.testing import absltest, parameterized

from jaxval.frontends.tracing import trace
from jaxval.graph.analysis import prepare
from jaxval.graph.context import Context
from jaxval.graph.evaluate import enclose
from tests.graph.on_device import OnDevice
from tests.graph.test_rules import FUNCTIONS, inputs

# Each new operation is compiled, which takes a while. So a few stand for each family of rules.
SAMPLE = (
    *(
        "softmax",
        "gelu",
        "var",
        "erf",
        "divide",
        "float8_round_trip",
        "batched_dot",
        "conv_dilated",
    ),
    *("argsort", "top_k", "scatter_set", "max_pool_gradient", "cond", "int_add"),
)
TRIED = FUNCTIONS if os.environ.get("JAXVAL_TEST_EVERY_RULE") else SAMPLE


def on_host(x):
    return np.asarray(x.array if isinstance(x, OnDevice) else x)


class OnDeviceTest(parameterized.TestCase):
    @parameterized.named_parameters((name, name) for name in TRIED)
    def test_same_bounds(self, name):
        def variants(x, y):
            return FUNCTIONS[name](x, y), FUNCTIONS[name](x * 0.9, y * 0.9)

        arrays = inputs("float32")
        prepared = prepare(trace(variants, *arrays, is_spec=True).graph)
        expected = enclose(prepared, arrays, Context())
        # Of several updates to one place, a device may let any win. The interval holds them all.
        parts = ("low", "high") if name == "scatter_set" else ("value", "low", "high")
        with jax.enable_x64():
            found = enclose(prepared, list(map(OnDevice, arrays)), Context())
            for ours, theirs in zip(found, expected):
                width = np.nan_to_num(theirs.high - theirs.low)
                for part in parts:
                    a, b = on_host(getattr(ours, part)), getattr(theirs, part)
                    is_close = np.abs(a - b) <= 1e-4 * width + 1e-12 * np.abs(b)
                    self.assertTrue(np.all(is_close | (a == b) | np.isnan(a) & np.isnan(b)), part)


if __name__ == "__main__":
    absltest.main()
