from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax import lax

import jaxval
from jaxval.frontends import stepping
from tests.function_corpus.entry import tf32


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def deep(params, x):
    def layer(x, w):
        return jax.nn.relu(jnp.dot(x, w, precision="highest")), x.sum()

    x, sums = lax.scan(layer, x, params["w"], reverse=True)
    x = lax.while_loop(lambda x: x.max() > 1, lambda x: x / 4, x)
    return {"y": lax.cond(sums[0] > 0, jax.nn.softmax, jnp.tanh, x), "sums": sums}


def with_tf32():
    """A device that narrows the operands of a product at default precision."""
    run = stepping.run_on_device

    def narrowing(step, operands):
        if (
            step.primitive.name in ("dot_general", "conv_general_dilated")
            and not step.params["precision"]
        ):
            operands = [jnp.asarray(tf32(x)) for x in operands]
        return run(step, operands)

    return mock.patch.object(stepping, "run_on_device", narrowing)


class AuditTest(absltest.TestCase):
    def test_a_deep_model_is_judged_throughout(self):
        args = {"w": normal(20, 32, 32) / 4}, normal(2, 32)
        audit = jaxval.audit(deep, *args)
        audit.assert_ok()
        self.assertEqual(audit.judged["dot_general"], 20)
        for name, expected in jax.jit(deep)(*args).items():
            np.testing.assert_allclose(audit.output[name], expected, rtol=1e-3)

    def test_a_product_of_a_tensor_with_itself_is_clean(self):
        with jax.default_matmul_precision("highest"):
            jaxval.audit(lambda x: x @ x, normal(256, 256)).assert_ok()

    def test_a_half_accumulator_is_found_with_its_line(self):
        def pooled(x):
            return lax.reduce_window(
                x * 2, np.zeros((), x.dtype), lax.add, (63, 63), (1, 1), "VALID"
            )

        audit = jaxval.audit(pooled, jnp.ones((64, 64), jnp.bfloat16))
        if float(audit.output[0, 0]) > 7000:
            self.skipTest("this XLA accumulates in float32")
        (finding,) = audit.failures
        self.assertEqual(finding.primitive, "reduce_window_sum")
        self.assertRegex(finding.source, r"test_audit.py:\d+.*pooled")
        with self.assertRaisesRegex(AssertionError, "elements are wrong"):
            audit.assert_ok()

    def test_tf32_is_found_in_short_and_long_sums(self):
        def model(x, short, long):
            x = lax.conv_general_dilated(x, short, (1, 1), "SAME")
            return lax.conv_general_dilated(jax.nn.relu(x), long, (1, 1), "SAME")

        args = normal(1, 3, 4, 4), normal(512, 3, 3, 3), normal(8, 512, 3, 3)
        with with_tf32():
            failures = jaxval.audit(model, *args).failures
            jaxval.audit(model, *args, operands="tf32").assert_ok()
            with jax.default_matmul_precision("highest"):
                jaxval.audit(model, *args).assert_ok()
        self.assertLen({finding.source for finding in failures}, 2)
        for finding in failures:
            self.assertIn("TF32", finding.result.cause)
        self.assertEqual([bool(finding.result.notes) for finding in failures], [False, True])

    def test_unknown_primitives_run_and_are_listed(self):
        def model(x, steps):
            return lax.lgamma(x + 1)[:steps] + jax.random.normal(jax.random.key(0), (3,))

        audit = jaxval.audit(model, 4 * np.eye(3, dtype=np.float32), 2)
        self.assertEqual((audit.ok, audit.failures), (False, []))
        self.assertRegex(str(audit), r"not judged: the primitive 'lgamma', from .*test_audit")
        self.assertEqual(audit.output.shape, (2, 3))

    def test_nothing_judged_is_not_ok(self):
        self.assertFalse(jaxval.audit(lambda x: x, normal(2)).ok)

    def test_shapes_are_refused(self):
        with self.assertRaisesRegex(jaxval.UsageError, "needs arrays"):
            jaxval.audit(jnp.sin, jax.ShapeDtypeStruct((2,), jnp.float32))


if __name__ == "__main__":
    absltest.main()
