"""No parameter of a primitive is ignored: it is understood, or refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.sharding import Mesh, PartitionSpec

import jaxval
from jaxval.frontends.primitives import Untranslatable, translated
from jaxval.frontends.tracing import trace

A, B = np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)
BYTES = np.uint8([0x12, 0xF7, 0x80, 0x3C])


def checked(kernel, spec, *inputs):
    return jaxval.check_function(kernel, spec, *inputs, arrays="jax", device="cpu")


class UnderstoodTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("algorithm", lambda a, b: jnp.dot(a, b, precision="F16_F16_F16"), A, B),
        (
            "mixed_operands",
            lambda a, b: jnp.einsum("ij,jk", a, b, preferred_element_type=jnp.bfloat16),
            A,
            B.astype(jnp.bfloat16),
        ),
        ("int4_bits", lambda x: lax.bitcast_convert_type(x, jnp.int4).astype(jnp.float32), BYTES),
        (
            "float4_bits",
            lambda x: lax.bitcast_convert_type(x, jnp.float4_e2m1fn).astype(jnp.float32),
            BYTES,
        ),
        (
            "int4_shift",
            lambda x: (x.astype(jnp.int4) >> jnp.int4(1)).astype(jnp.int32),
            np.int8([-8, 3, -1, 6]),
        ),
        ("int4_result", lambda x: lax.bitcast_convert_type(x, jnp.int4), BYTES),
        ("accuracy", lambda x: lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST), A),
        ("polynomial", jax.scipy.special.ndtr, A),
        ("through_float32", lambda x: x.astype(jnp.bfloat16), np.int32([2**24 + 2**16 + 1, 5, 99])),
        ("signed_zero", lambda x: 1 / lax.sign(x) + x, np.float32([-0.0, 1, -3, 7])),
        (
            "initial_value",
            lambda x: lax.reduce_window(x, 1.0, lax.add, (2,), (1,), "SAME"),
            A[0] * 99,
        ),
    )
    def test_xla_passes_and_a_wrong_kernel_fails(self, spec, *inputs):
        self.assertEmpty(checked(jax.jit(spec), spec, *inputs).failures)
        self.assertNotEmpty(checked(lambda *xs: -spec(*xs), spec, *inputs).failures)

    def test_a_widening_product_does_not_wrap(self):
        def spec(a, b):
            return lax.mul(a, b, out_dtype=jnp.int32)

        inputs = [jaxval.Input((64,), "int8")] * 2
        checked(spec, spec, *inputs).assert_ok()
        self.assertNotEmpty(checked(lambda a, b: (a * b).astype(jnp.int32), spec, *inputs).failures)

    def test_a_cube_may_be_two_products(self):
        cube = checked(lambda x: x * x * x, lambda x: x**3.0, A.astype(jnp.bfloat16))
        cube.assert_ok()

    def test_the_gradient_of_the_exact_gelu(self):
        def spec(x):
            return jax.nn.gelu(x, approximate=False)

        jaxval.check_function(jax.jit(spec), spec, jaxval.Input((64,)), gradients=True).assert_ok()

    def test_64_bit_integers_are_exact(self):
        with jax.enable_x64():
            x = np.int64([2**60, -1, 5])
            for spec in (lambda x: x + 1, lax.clz, lambda x: (x * 16.0).astype(jnp.int64)):
                self.assertEmpty(checked(spec, spec, x).failures)
            wrong = checked(lambda x: (x + 1).at[0].add(50), lambda x: x + 1, x)
        self.assertNotEmpty(wrong.failures)

    def test_top_k_may_rank_a_computed_nan_anywhere(self):
        def spec(x):
            return lax.top_k(jnp.sqrt(x), 2)[0]

        checked(
            spec, spec, np.float32([[1, -1, 9, 4], *np.abs(A[:, :4]), *np.abs(B[:, :4])])
        ).assert_ok()


class RefusedTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("apply", lambda a, b: a.at[1].apply(jnp.ones_like), "'scatter' with update_jaxpr"),
        (
            "integer_product",
            lambda a, b: lax.dot(a, b, preferred_element_type=jnp.int32),
            "preferred_element_type=int32 on floats",
        ),
        (
            "algorithm_of_a_convolution",
            lambda a, b: lax.conv(
                a[None], b[None], (1,), "SAME", precision=lax.DotAlgorithmPreset.BF16_BF16_F32
            ),
            "precision=BF16_BF16_F32",
        ),
        (
            "several_passes",
            lambda a, b: jnp.dot(a, b, precision="BF16_BF16_F32_X3"),
            "precision=BF16_BF16_F32_X3",
        ),
    )
    def test_it_is_named(self, spec, words):
        with self.assertRaisesRegex(jaxval.UsageError, words):
            checked(spec, spec, A, B)

    def test_so_is_one_that_a_later_jax_adds(self):
        (step,) = trace(lax.exp, A).graph.steps
        self.assertEqual(translated("exp", {}, step.inputs, step.outputs), ("exp", {}))
        with self.assertRaisesRegex(Untranslatable, "with rounding"):
            translated("exp", {"rounding": "down"}, step.inputs, step.outputs)


class AuditTest(absltest.TestCase):
    def test_a_write_to_a_reference_is_kept(self):
        def model(x):
            ref = jax.new_ref(jnp.zeros_like(x))
            ref[...] = x * 2
            return ref[...] + 1

        np.testing.assert_array_equal(jaxval.audit(model, A).output, A * 2 + 1)

    def test_shard_map_runs_and_is_named(self):
        mesh, rows = Mesh(np.array(jax.devices()[:1]), ("d",)), PartitionSpec("d")
        double = jax.shard_map(lambda x: x * 2, mesh=mesh, in_specs=rows, out_specs=rows)
        audit = jaxval.audit(lambda x: double(x) + 1, A)
        np.testing.assert_array_equal(audit.output, A * 2 + 1)
        self.assertRegex(str(audit), "not judged: .*shard_map")


class QuantizeTest(absltest.TestCase):
    def test_ties_go_to_even_before_the_zero_point_is_added(self):
        qinfo, x = jaxval.QuantInfo(0.5, 3), np.arange(40, dtype=np.float32) / 4

        def status(codes):
            output = jaxval.QArray(codes.astype(np.uint8), qinfo)
            return jaxval.compare("quantize", output, x, out_qinfo=qinfo).status

        self.assertEqual(status(np.rint(x / 0.5) + 3), "pass")
        self.assertEqual(status(np.rint(x / 0.5 + 3)), "fail")

    def test_the_suite_has_such_ties(self):
        def shifted_first(x, *, out_qinfo, to="qasymm8"):
            if to != "qasymm8" or np.ndim(out_qinfo.scale):
                raise NotImplementedError
            codes = np.rint(x / np.float32(out_qinfo.scale) + out_qinfo.zero_point)
            codes = np.clip(np.nan_to_num(codes, nan=out_qinfo.zero_point), 0, 255)
            return jaxval.QArray(codes.astype(np.uint8), out_qinfo)

        self.assertNotEmpty(jaxval.check("quantize", shifted_first, dtypes="float32").failures)


if __name__ == "__main__":
    absltest.main()
