"""Sums of codes that leave int32: exact by default, and wrapped under a named arithmetic."""

import numpy as np
from absl.testing import absltest, parameterized

from jaxval import QArray, QuantInfo, ops, reference
from jaxval.catalog.arithmetics import ALL_ARITHMETICS

# Under the first, a sum of 2^31 is 64 codes.
TINY, UNIT = QuantInfo(2.0**-25), QuantInfo(1.0)


def both(op, *inputs, **attrs):
    outputs = (getattr(module, op)(*inputs, **attrs) for module in (ops, reference))
    return [np.asarray(y.values).ravel().tolist() for y in outputs]


def with_a_huge_bias(op, arithmetic):
    """The sums are just past -2^31 and 2^31."""
    x, w = np.int8([[127]]), np.int8([[-127], [127]])
    if op == "conv2d":
        x, w = x[None, None], w.T[None, None]
    bias = np.int32([100 - 2**31, 2**31 - 100])
    return both(op, QArray(x, UNIT), QArray(w, TINY), bias, arithmetic=arithmetic)


class WrappingTest(parameterized.TestCase):
    @parameterized.parameters(
        *(("conv2d", name) for name in ALL_ARITHMETICS), ("fully_connected", "litert")
    )
    def test_a_bias_carries_the_sum_around(self, op, arithmetic):
        self.assertEqual(with_a_huge_bias(op, arithmetic), [[64, -64]] * 2)

    @parameterized.parameters("litert", "onnxruntime")
    def test_a_mean_wraps(self, arithmetic):
        """The sum is 3 * 2^30, which an int32 holds as -2^30."""
        x = QArray(np.zeros(512, np.int8), QuantInfo(1.0, -3 * 2**21))
        attrs = {"axes": (0,), "out_qinfo": QuantInfo(2.0**16), "arithmetic": arithmetic}
        self.assertEqual(both("reduce_mean", x, **attrs), [[-32]] * 2)

    def test_a_product_that_is_shifted_past_int64_saturates(self):
        x = QArray(np.int8([0]), QuantInfo(1.0, -(2**20)))
        attrs = {"out_qinfo": QuantInfo(2.0**-29), "arithmetic": "litert"}
        self.assertEqual(both("mul", x, x, **attrs), [[127]] * 2)


class ExactTest(parameterized.TestCase):
    @parameterized.parameters("conv2d", "fully_connected")
    def test_a_bias_carries_the_sum_past_int32(self, op):
        self.assertEqual(with_a_huge_bias(op, None), [[-64, 64]] * 2)

    @parameterized.parameters(
        ("matmul", (1, 33_040), (33_040, 1)),
        ("matmul", (2**17,), (2**17,)),
        ("conv2d", (1, 2, 2, 8_260), (2, 2, 8_260, 1)),
    )
    def test_the_products_alone_pass_int32(self, op, x_shape, w_shape):
        x = QArray(np.full(x_shape, -128, np.int8), QuantInfo(1.0, 127))
        w = QArray(np.full(w_shape, -128, np.int8), QuantInfo(2.0**-27, 127))
        expected = round(w.values.size * 255**2 / 2**27)
        self.assertEqual(both(op, x, w, out_qinfo=UNIT), [[expected]] * 2)


if __name__ == "__main__":
    absltest.main()
