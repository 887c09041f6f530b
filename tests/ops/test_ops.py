"""Every operator against its reference, by dtype and layout, on the best device present."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import QArray, QuantInfo, catalog, ops, quant
from jaxval.api.checking import run_to_report
from jaxval.runner.settings import Settings

OPERATORS = {name: op for name, op in catalog.operators().items() if catalog.is_builtin(op)}


@functools.cache
def quick_results():
    """One run serves every test, so that programs compile in packs and side by side."""
    return run_to_report(Settings(ops=tuple(OPERATORS), seed=1), isolate=True).results


def combinations():
    for name, operator in OPERATORS.items():
        for dtype in operator.dtypes:
            yield f"{name}_{dtype}", name, dtype


class OperatorsTest(parameterized.TestCase):
    def assert_all_pass(self, results):
        self.assertEmpty("\n".join(str(result) for result in results if result.failed))
        self.assertTrue(any(result.status == "pass" for result in results))

    @parameterized.named_parameters(combinations())
    def test_dtype(self, op, dtype):
        self.assert_all_pass([r for r in quick_results() if (r.op, r.dtype) == (op, dtype)])

    @parameterized.named_parameters(
        (f"{name}_{layout}", name, layout)
        for name, op in OPERATORS.items()
        for layout in op.layouts
    )
    def test_layout(self, op, layout):
        self.assert_all_pass([r for r in quick_results() if (r.op, r.layout) == (op, layout)])


class CompilerTrapsTest(parameterized.TestCase):
    """Inputs on which the plain `lax` expression is wrong on some device or version."""

    def assert_right(self, op, *inputs, **attrs):
        result = jaxval.compare(op, getattr(ops, op)(*inputs, **attrs), *inputs, **attrs)
        self.assertEqual(result.status, "pass", result)

    @parameterized.parameters(
        ("pool2d", {"kind": "max", "window": (2, 2), "stride": (2, 2)}),
        ("pool2d", {"kind": "max", "window": None}),
        ("reduce_max", {"axes": (1, 2)}),
        ("reduce_min", {"axes": (3,)}),
    )
    def test_a_large_maximum_keeps_nan(self, op, attrs):
        x = np.random.default_rng(0).standard_normal((1, 32, 32, 16), np.float32)
        x[0, 0, 0, 0] = np.nan
        self.assert_right(op, x, **attrs)

    def test_dilation_does_not_spread_nan(self):
        x, w = np.ones((1, 2, 1, 6, 1), np.float32), np.ones((2, 3, 4, 1, 5), np.float32)
        x[0, 0, 0, 0] = np.nan
        geometry = {"stride": (3, 2, 1), "padding": ((1, 0), (2, 1), (1, 3)), "dilation": (2, 1, 3)}
        self.assert_right("conv3d", x, w, **geometry)

    def test_a_filter_larger_than_the_input_does_not_spread_nan(self):
        x, w = np.float16([np.nan, 1]).reshape(1, 1, 1, 2), np.ones((2, 1, 2, 513), np.float16)
        self.assert_right("conv2d", x, w, stride=(3, 1), padding=((0, 1), (2, 0)))

    def test_a_filter_of_more_taps_than_float32_sums_exactly(self):
        rng = np.random.default_rng(0)
        shapes = (1, 133, 134, 1), (130, 130, 1, 2)
        x, w = (QArray(rng.integers(-128, 128, shape, np.int8), QuantInfo(1.0)) for shape in shapes)
        self.assert_right("conv2d", x, w, padding=((1, 0), (0, 2)), out_qinfo=QuantInfo(2e4))

    def test_a_float16_bias_keeps_minus_infinity(self):
        x = np.float16([-np.inf, 1, 1, 1]).reshape(1, 1, 1, 1, 4)
        w, bias = np.ones((3, 1, 3, 4, 4), np.float16), np.ones(4, np.float16)
        self.assert_right("conv3d", x, w, bias, padding=((1, 1),) * 3)

    def test_a_short_int8_product_is_not_doubled(self):
        a = QArray(np.arange(27, dtype=np.int8).reshape(3, 9), QuantInfo(1.0))
        self.assert_right("matmul", a, a, transpose_b=True, out_qinfo=QuantInfo(50.0))

    def test_a_depthwise_int8_convolution_reads_its_own_channel(self):
        rng = np.random.default_rng(0)
        shapes = (1, 6, 6, 16), (3, 3, 1, 16)
        x, w = (QArray(rng.integers(-128, 128, shape, np.int8), QuantInfo(1.0)) for shape in shapes)
        self.assert_right("conv2d", x, w, groups=16, out_qinfo=QuantInfo(400.0))

    def test_a_long_bfloat16_window_does_not_stall(self):
        self.assert_right(
            "pool2d", np.ones((1, 64, 64, 1), jnp.bfloat16), kind="avg", window=(63, 63)
        )


class RoundedOnceTest(absltest.TestCase):
    """The bounds let a code near a tie go either way, but jaxval's own operators promise more."""

    def test_ties_go_away_from_zero_and_any_size_saturates(self):
        steps = np.arange(-128, 128)
        for scale, zero_point in (0.1, 3), (0.37, -4):
            x, out = QArray(np.int8(steps), QuantInfo(scale)), QuantInfo(2 * scale, zero_point)
            halves = np.sign(steps) * ((abs(steps) + 1) // 2)
            found = ops.requantize(x, out_qinfo=out).values
            np.testing.assert_array_equal(found, halves + zero_point)
        for scale in 2.0**25, 2.0**46, 2.0**52, 2.0**100:
            found = ops.requantize(QArray(np.int8(steps), QuantInfo(scale)), out_qinfo=out).values
            ends = np.select([steps < 0, steps > 0], [-128, 127], zero_point)
            np.testing.assert_array_equal(found, ends)

    def test_a_long_row_of_nearly_equal_codes_keeps_its_variance(self):
        x = QArray(np.full(2**20 + 1, 255, np.uint8), QuantInfo(0.3))
        x.values[0] = 254
        # One among n + 1 lies √n deviations from the mean, and the others 1 / √n.
        for scale, place, code in (2.0**4, 0, 64), (2.0**-16, 1, 192):
            y = ops.layer_norm(x, epsilon=0, out_qinfo=QuantInfo(scale, 128))
            self.assertEqual(np.asarray(y.values)[place], code)


class CallingTest(absltest.TestCase):
    def test_lists_serve_as_tuples_and_codes_come_back_as_a_qarray(self):
        x = QArray(np.uint8([[[[10], [20]], [[30], [41]]]]), QuantInfo(0.5, 10))
        y = ops.pool2d(x, kind="avg", window=[2, 2], padding=[[0, 0], [0, 0]])
        self.assertEqual((y.qinfo, y.values.dtype, y.values.item()), (x.qinfo, np.uint8, 25))

    def test_every_public_function_says_what_it_does(self):
        functions = [getattr(side, name) for side in (ops, jaxval.reference) for name in OPERATORS]
        functions += filter(callable, (getattr(quant, name) for name in quant.__all__))
        self.assertEmpty([each.__name__ for each in functions if not each.__doc__])

    def test_operators_compose_with_vmap_and_grad(self):
        x = jnp.arange(8.0).reshape(2, 1, 2, 2, 1)
        largest = jax.grad(lambda x: ops.pool2d(x, kind="max", window=(2, 2)).sum())
        np.testing.assert_array_equal(jax.vmap(largest)(x).reshape(2, 4), [[0, 0, 0, 1]] * 2)


if __name__ == "__main__":
    absltest.main()
