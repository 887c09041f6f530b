"""What each layer may import and change."""

import ast

from absl.testing import absltest, parameterized

from jaxval.core import dtypes
from tests import support

WITHOUT_JAX = """
import sys
sys.modules["jax"] = sys.modules["jaxlib"] = None
import numpy as np
import jaxval, jaxval.reference
from jaxval.reference import conv3d, pool2d
x = jaxval.QArray(np.full((1, 2, 2, 1), 9, np.uint8), jaxval.QuantInfo(0.5, 1))
print(pool2d(x, kind="avg", window=None, arithmetic="acl").values.item())
print(conv3d(np.ones((1, 2, 2, 2, 3), np.float16), np.ones((2, 2, 2, 3, 1), np.float16)).item())
print(jaxval.check("abs", np.abs, dtypes="int32").ok)
"""
SETTINGS = """
import jax, numpy as np, os
before = dict(jax.config.values), dict(os.environ)
import jaxval, jaxval.ops, jaxval.quant, jaxval.reference, jaxval.testing
jaxval.ops.exp(jaxval.QArray(np.uint8([1]), jaxval.QuantInfo(1.0)))
jaxval.check("neg", dtypes="int32").assert_ok()
print(before == (dict(jax.config.values), dict(os.environ)), jax.numpy.ones(1).dtype)
"""


def imports_in(package):
    for path in (support.ROOT / "jaxval" / package).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


class IsolationTest(parameterized.TestCase):
    def test_the_reference_and_numpy_kernels_run_with_jax_blocked(self):
        done = support.python("-c", WITHOUT_JAX)
        self.assertEqual(done.stdout.split(), ["9", "24.0", "True"], done.stderr)

    def test_the_formats_that_spare_an_import_are_the_real_ones(self):
        for name in (*dtypes.FLOATS, *dtypes.FLOAT8):
            self.assertEqual(dtypes.element_type(name).format, dtypes.float_format(name))

    def test_no_global_jax_setting_changes(self):
        done = support.python("-c", SETTINGS)
        self.assertEqual(done.stdout.split(), ["True", "float32"], done.stderr)

    @parameterized.parameters(
        ("reference", ("jax.", "jaxval.ops", "jaxval.quant.")),
        ("bounds", ("jax.", "jaxval.ops", "jaxval.quant.")),
        ("ops", ("jaxval.reference", "jaxval.bounds")),
        ("quant", ("jaxval.reference", "jaxval.bounds")),
    )
    def test_the_two_sides_share_no_arithmetic(self, package, forbidden):
        names = list(imports_in(package))
        self.assertNotEmpty(names)
        self.assertEmpty([name for name in names if f"{name}.".startswith(forbidden)])


if __name__ == "__main__":
    absltest.main()
