"""jaxval.quant against exact integer and IEEE arithmetic."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import QArray, QuantInfo, ops, quant, reference
from tests import support

PYTREE = """
import sys, jax, numpy as np
from jaxval import QArray, QuantInfo
print(len(jax.tree.leaves(QArray(np.uint8([1]), QuantInfo(1.0)))), "jaxval.quant" in sys.modules)
"""
ROUNDINGS = {
    "half_away": lambda q: np.trunc(q + np.copysign(0.5, q)),
    "half_even": np.rint,
    "to_zero": np.trunc,
}


class QuantizeTest(parameterized.TestCase):
    @parameterized.product(rounding=list(ROUNDINGS), dtype=["qasymm8", "qasymm8_signed"])
    def test_divides_truly_at_every_tie(self, rounding, dtype):
        limits = (0, 255) if dtype == "qasymm8" else (-128, 127)
        for scale in np.random.default_rng(0).uniform(0.001, 3, 20).astype(np.float32):
            ties = (np.arange(-600, 600) / 2 * scale).astype(np.float32)
            x = np.concatenate([ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9)])
            expected = np.clip(ROUNDINGS[rounding]((x / scale).astype(np.float64)) + 7, *limits)
            codes = quant.quantize(x, QuantInfo(scale, 7), dtype, rounding=rounding)
            np.testing.assert_array_equal(codes.values, expected)

    def test_infinities_saturate_and_nan_is_the_zero_point(self):
        codes = quant.quantize(np.float32([np.inf, -np.inf, np.nan, 1e30]), QuantInfo(0.1, 9))
        np.testing.assert_array_equal(codes.values, [255, 0, 9, 255])

    def test_dequantize_is_one_float32_product(self):
        codes = QArray(np.arange(256, dtype=np.uint8), QuantInfo(0.0371, -3))
        expected = (np.arange(256) + 3).astype(np.float32) * np.float32(0.0371)
        np.testing.assert_array_equal(np.asarray(quant.dequantize(codes)), expected, strict=True)

    def test_per_channel_scales_follow_the_axis(self):
        qinfo = QuantInfo([0.5, 0.25], 0)
        codes = quant.quantize(np.ones((2, 3), np.float32), qinfo, "qasymm8_signed", axis=0)
        np.testing.assert_array_equal(codes.values, [[2] * 3, [4] * 3])
        with self.assertRaisesRegex(jaxval.UsageError, "scale has 2 entries"):
            quant.dequantize(codes)

    def test_a_qarray_is_a_pytree_without_this_package(self):
        done = support.python("-c", PYTREE)
        self.assertEqual(done.stdout.split(), ["3", "False"], done.stderr)

    def test_one_program_serves_every_scale(self):
        traces = []
        dequantize = jax.jit(lambda x: traces.append(1) or quant.dequantize(x))
        values = [dequantize(QArray(np.uint8([5]), QuantInfo(s, 1)))[0] for s in (0.5, 2.0)]
        self.assertEqual((values, len(traces)), ([2.0, 8.0], 1))


class FakeQuantTest(parameterized.TestCase):
    @parameterized.parameters(jnp.float32, jnp.bfloat16)
    def test_value_and_straight_through_gradient(self, dtype):
        x = jnp.array([-3.0, -0.3, 0.3, 100.0, 200.0], dtype)
        fake = jax.jit(
            jax.vmap(jax.value_and_grad(lambda v: quant.fake_quant(v, QuantInfo(0.5, 2))))
        )
        value, gradient = fake(x)
        self.assertEqual(value.dtype, dtype)
        np.testing.assert_array_equal(np.float32(value), [-1.0, -0.5, 0.5, 100.0, 126.5])
        np.testing.assert_array_equal(np.float32(gradient), [0, 1, 1, 1, 0])

    @parameterized.parameters(
        ("qasymm8", np.float32(0.25), np.float32(99.6), -1),
        ("qasymm8_signed", np.float32([0.25, 0.125, 2]), np.float32([-20.5, 0, 140]), 0),
    )
    def test_gradients_are_those_of_a_rounding_that_is_the_identity(self, dtype, scale, zero, axis):
        x, weights = np.random.default_rng(0).normal(0, 30, (2, 3, 50)).astype(np.float32)
        low, high = (0, 255) if dtype == "qasymm8" else (-128, 127)

        def rounded(v):
            return v + jax.lax.stop_gradient(jnp.round(v) - v)

        def plain(x, scale, zero):
            scale, zero = scale[..., None], rounded(zero)[..., None]
            code = rounded(x / scale) + zero
            code = jnp.where(code < low, low, jnp.where(code > high, high, code))
            return (weights * scale * (code - zero)).sum()

        def fake(x, scale, zero):
            return (weights * quant.fake_quant(x, QuantInfo(scale, zero), dtype, axis=axis)).sum()

        both = (jax.jit(jax.value_and_grad(f, (0, 1, 2)))(x, scale, zero) for f in (fake, plain))
        for found, expected in zip(*map(jax.tree.leaves, both), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-2)

    def test_the_gradient_of_a_scale_is_finite_and_summed_in_float32(self):
        x = jnp.array([np.nan, np.inf] + [1e4] * 1000, jnp.float16)
        total = jax.grad(lambda s: quant.fake_quant(x, QuantInfo(s, 4)).astype(np.float32).sum())
        self.assertEqual(total(0.5), 1001 * 251)

    def test_a_wrapped_float_operator_is_a_right_quantized_kernel(self):
        jaxval.check("sin", quant.quantized(jnp.sin), dtypes=["qasymm8_signed"]).assert_ok()

    def test_a_wrapped_convolution_scales_its_bias(self):
        rng = np.random.default_rng(0)
        x = QArray(rng.integers(0, 256, (1, 3, 3, 3, 2), np.uint8), QuantInfo(0.25, 128))
        w = QArray(rng.integers(0, 256, (2, 2, 2, 2, 3), np.uint8), QuantInfo(0.125, 120))
        bias, out = np.int32([9000, -20000, 5]), QuantInfo(32.0, 130)
        wrapped = quant.quantized(ops.conv3d)(x, w, bias, out_qinfo=out)
        np.testing.assert_array_equal(
            wrapped.values, reference.conv3d(x, w, bias, out_qinfo=out).values
        )


class RequantizeTest(parameterized.TestCase):
    @parameterized.parameters(0.75, 0.5, 0.3, 1e-3, 1.0, 3.7)
    def test_acl_truncates_from_one_half_up_and_rounds_below(self, multiplier):
        exact = Fraction(float(np.float32(multiplier)))
        sums = (np.arange(-120, 120) / min(multiplier, 1) / max(multiplier, 1)).astype(np.int32)
        nudge = Fraction(1, 2) if exact < 0.5 else 0
        codes = quant.requantize(sums, multiplier, dtype="qasymm8_signed")
        np.testing.assert_array_equal(codes, [math.floor(int(s) * exact + nudge) for s in sums])

    def test_acl_2023_rounds_twice(self):
        codes = quant.requantize(np.int32([1, -1, -3, 5]), 0.25, 10, arithmetic="acl-2023")
        np.testing.assert_array_equal(codes, [11, 10, 9, 12])

    @parameterized.parameters((1e-30, [3, 3]), (1e30, [255, 0]))
    def test_extreme_multipliers(self, multiplier, expected):
        codes = quant.requantize(np.int32([2**31 - 1, -(2**31)]), multiplier, 3)
        np.testing.assert_array_equal(codes, expected)

    def test_split_multiplier_is_exact(self):
        multipliers = np.float32([0.1, 1.0, 777.7, 1e-12])
        mantissa, exponent = map(np.asarray, quant.split_multiplier(multipliers))
        np.testing.assert_array_equal(
            np.ldexp(mantissa.astype(np.float64), exponent - 31), multipliers
        )

    @parameterized.parameters(
        (0.3, round(0.6 * 2**31), -1), (1 - 2.0**-33, 2**30, 1), (0.5 + 2.0**-32, 2**30 + 1, 0)
    )
    def test_split_multiplier_rounds_a_float64_once(self, multiplier, mantissa, exponent):
        self.assertEqual(quant.split_multiplier(multiplier), (mantissa, exponent))
        constant = jax.jit(lambda: quant.split_multiplier(multiplier))()
        np.testing.assert_array_equal(constant, np.int32([mantissa, exponent]), strict=True)

    def test_split_multiplier_of_subnormals(self):
        self.assertEqual(quant.split_multiplier(3 * 2.0**-1074), (3 * 2**29, -1072))
        self.assertEqual(quant.split_multiplier(np.float32(2.0**-149)), (2**30, -148))

    @parameterized.parameters("0.5", "half", None, 1j, ([1, [2]],))
    def test_split_multiplier_refuses_what_is_no_number(self, multiplier):
        with self.assertRaisesRegex(jaxval.UsageError, "must be numbers"):
            quant.split_multiplier(multiplier)

    @parameterized.parameters(0.0, -0.5, np.inf, np.nan)
    def test_split_multiplier_refuses_what_has_no_parts(self, multiplier):
        with self.assertRaisesRegex(jaxval.UsageError, "positive and finite"):
            quant.split_multiplier(multiplier)


class ExactSumsTest(parameterized.TestCase):
    @parameterized.product(storage=[np.uint8, np.int8], layout=["NDHWC", "NCDHW"])
    def test_convolution_is_exact_up_to_the_int32_limit(self, storage, layout):
        """32,400 products near 255², of which the bias leaves only the last few units."""
        rng, low = np.random.default_rng(1), np.iinfo(storage).min
        x = (low + 255 - (rng.random((1, 3, 3, 6, 1200)) < 2e-4)).astype(storage)
        w = (low + 255 - (rng.random((3, 3, 3, 1200, 8)) < 2e-4)).astype(storage)
        if layout == "NCDHW":
            x, w = x.transpose(0, 4, 1, 2, 3), w.transpose(4, 3, 0, 1, 2)
        bias = np.full(8, 13 * 255 - 32400 * 255**2, np.int32)
        arguments = QArray(x, QuantInfo(1, low)), QArray(w, QuantInfo(1, low)), bias
        attrs = {"layout": layout, "out_qinfo": QuantInfo(31.7, low + 128)}
        expected = reference.conv3d(*arguments, **attrs).values
        self.assertGreater(len(np.unique(expected)), 5)
        np.testing.assert_array_equal(ops.conv3d(*arguments, **attrs).values, expected)


if __name__ == "__main__":
    absltest.main()
