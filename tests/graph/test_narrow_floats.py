"""Specs that round to float8 or float4: in range, past it, and where the result is returned."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import Input

E4M3, E5M2, E2M1, E8M0 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float4_e2m1fn, jnp.float8_e8m0fnu


def through(x, dtype):
    return x.astype(dtype).astype(jnp.float32)


def row_scale(x, dtype):
    return (jnp.abs(x).max(-1, keepdims=True) + 1e-12) / float(jnp.finfo(dtype).max)


def fake_quantized(x, dtype):
    top, scale = float(jnp.finfo(dtype).max), row_scale(x, dtype)
    return through(jnp.clip(x / scale, -top, top), dtype) * scale


def checked(kernel, spec, *inputs):
    return jaxval.check_function(kernel, spec, *inputs, arrays="jax")


class RangeTest(parameterized.TestCase):
    @parameterized.parameters(E4M3, E5M2, E2M1)
    def test_the_largest_element_of_a_scaled_row_is_judged(self, dtype):
        def spec(x):
            return fake_quantized(x, dtype)

        def spoiled(factor):
            return lambda x: spec(x) * jnp.where(abs(x) == abs(x).max(-1, keepdims=True), factor, 1)

        checked(spec, spec, Input((8, 32))).assert_ok()
        for factor in (jnp.nan, -1, 2):
            self.assertNotEmpty(checked(spoiled(factor), spec, Input((8, 32))).failures)

    def test_a_product_of_scaled_rows_is_judged(self):
        def spec(x, w):
            return jnp.dot(fake_quantized(x, E4M3), w, precision="highest")

        inputs = Input((8, 32)), Input((32, 8))
        checked(spec, spec, *inputs).assert_ok()
        self.assertNotEmpty(checked(lambda x, w: 2 * spec(x, w), spec, *inputs).failures)

    @parameterized.parameters(
        (E4M3, 448, [448], [np.nan, -1e9, 480]),
        (E4M3, 1000, [448, np.nan], [-448, 0, -12345, np.inf]),
        (E5M2, 1e6, [57344, np.inf], [0, -np.inf, np.nan]),
        (E5M2, np.inf, [57344, np.inf], [0, -np.inf, np.nan]),
        (E2M1, 100, [6], [np.nan, 0, -6, 100]),
    )
    def test_what_a_large_value_may_become(self, dtype, value, allowed, refused):
        x = np.float32([1, 2, -3, value])
        for result in (*allowed, *refused):
            output = np.float32([2, 4, -6, 2 * result])
            report = jaxval.check_function(
                lambda x, output=output: output, lambda x: 2 * through(x, dtype), x, arrays="numpy"
            )
            self.assertEqual(not report.failures, result in allowed, result)

    def test_nothing_but_nan_is_not_ok_where_everything_overflows(self):
        def spec(x):
            return through(abs(x) * 1e3 + 1e3, E4M3) + x

        self.assertFalse(checked(lambda x: x * jnp.nan, spec, Input((8, 32))).ok)
        self.assertNotEmpty(checked(jnp.ones_like, spec, Input((8, 32))).failures)

    def test_a_format_with_no_zero_and_no_sign(self):
        def spec(x):
            return through(x, E8M0)

        self.assertEmpty(checked(spec, spec, np.float32([0, -1, 4, 0.3])).failures)
        self.assertNotEmpty(checked(lambda x: 4 * spec(x), spec, np.float32([4, 32])).failures)


class ReturnedCastTest(parameterized.TestCase):
    @parameterized.parameters(E4M3, jnp.float16, jnp.bfloat16)
    def test_later_steps_use_the_value_that_is_returned(self, dtype):
        def quantizer(divisor):
            def quantize(x):
                exact = jnp.clip(abs(x).max(-1, keepdims=True) / 6, 2.0**-6, 448)
                stored = exact.astype(dtype)
                return x / divisor(exact, stored.astype(jnp.float32)), stored[:, 0]

            return quantize

        spec, unrounded = quantizer(lambda _, stored: stored), quantizer(lambda exact, _: exact)
        checked(spec, spec, Input((64, 16))).assert_ok()
        self.assertNotEmpty(checked(unrounded, spec, Input((64, 16))).failures)

    @parameterized.named_parameters(
        ("padded", lambda exact, stored: jnp.pad(stored, (0, 3)), False),
        ("cast_again", lambda exact, stored: exact.astype(E4M3), False),
        ("in_a_loop", lambda exact, stored: stored, True),
    )
    def test_however_it_is_returned(self, returned, in_a_loop):
        def quantizer(uses_stored):
            def quantize(x):
                exact = jnp.clip(abs(x).max(-1, keepdims=True) / 6, 2.0**-6, 448)
                stored = jax.lax.optimization_barrier(exact.astype(E4M3))
                divisor = stored.astype(jnp.float32) if uses_stored else exact
                return x / divisor, returned(exact, stored)

            return (lambda x: jax.lax.map(quantize, x)) if in_a_loop else quantize

        rows = Input((16, 16))
        checked(quantizer(True), quantizer(True), rows).assert_ok()
        self.assertNotEmpty(checked(quantizer(False), quantizer(True), rows).failures)

    @parameterized.parameters((E4M3, (-1,), 20), (E2M1, (-1, 2), 22))
    def test_codes_that_are_returned_as_bytes(self, dtype, shape, dropped_bits):
        def spec(x):
            return jax.lax.bitcast_convert_type((x * 1.5).astype(dtype).reshape(shape), jnp.uint8)

        def truncating(x):
            bits = (x * 1.5).view(jnp.uint32) >> dropped_bits << dropped_bits
            return spec(bits.view(jnp.float32) / 1.5)

        checked(spec, spec, Input((256,))).assert_ok()
        self.assertNotEmpty(checked(truncating, spec, Input((256,))).failures)

    def test_a_cast_that_is_returned_widened_may_be_left_out(self):
        def spec(x):
            return through(x, jnp.bfloat16), through(x, jnp.bfloat16) + 1

        checked(lambda x: (x, x + 1), spec, Input((64,))).assert_ok()

    def test_a_cast_that_is_not_returned_may_be_left_out(self):
        def spec(x):
            return jnp.exp(through(x, jnp.bfloat16) / 64)

        checked(jax.jit(lambda x: jnp.exp(x / 64)), spec, Input((64,), within=(-9, 9))).assert_ok()


if __name__ == "__main__":
    absltest.main()
