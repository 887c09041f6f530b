"""16-bit codes in products, in LiteRT's arithmetic, and in suites."""

import numpy as np
from absl.testing import absltest, parameterized
from numpy.testing import assert_array_equal

import jaxval
from benchmarks import runtimes as benchmark
from jaxval import QArray, QuantInfo, ops, reference
from jaxval.core.quantized import dtype_of
from jaxval.targets.runtimes import load_runtime
from jaxval.verdict.integer import suspects
from tests.verdict.test_integer_causes import drawn, with_bits

SHAPES = [((9, 1031), (5, 1031), (5,)), ((30, 7), (8, 7))]


def layer(accumulator=np.int64, multiplier=lambda exact: exact, whole=np.rint):
    """A 16x8 kernel, which knows of no zero point."""

    def kernel(x, w, bias=None, *, out_qinfo):
        total = np.int64(x.values) @ np.int64(w.values).T + (0 if bias is None else bias)
        total = total.astype(accumulator)
        steps = whole(total * multiplier(x.qinfo.scale * w.qinfo.scale / out_qinfo.scale))
        return QArray(steps.clip(-(2**15), 2**15 - 1).astype(np.int16), out_qinfo)

    return kernel


class SumsTest(parameterized.TestCase):
    @parameterized.parameters(
        (np.int16, np.int8), (np.uint16, np.uint8), (np.int16, np.uint16), (np.int8, np.int16)
    )
    def test_every_bit_of_a_long_sum_counts(self, storage, of_weights):
        """The bias takes off all of each sum but a remainder, which is then the code."""
        x = drawn((1, 2, 2, 700), storage, np.iinfo(storage).min + 3, 1.0)
        zeros = np.iinfo(of_weights).max - np.array([0, 5, 77])
        w = drawn((3, 3, 700, 3), of_weights, zeros, np.ones(3), seed=1)
        steps = np.int64(x.values[0]) - x.qinfo.zero_point, np.int64(w.values[1:, 1:]) - zeros
        sums = np.einsum("hwi,hwio->o", *steps)
        self.assertGreater(np.abs(sums).min(), 2**32)
        bias, attrs = np.array([7, 0, 99]) - sums, {"out_qinfo": QuantInfo(1.0)}
        rows = QArray(x.values.ravel(), x.qinfo), QArray(w.values[1:, 1:].reshape(-1, 3).T, w.qinfo)
        if storage == np.int8:  # whose bias is int32
            attrs["out_qinfo"], bias = QuantInfo(2.0**29), None
        wanted = np.rint(sums / 2**29) if bias is None else [7, 0, 99]
        for side in (ops, reference):
            y = side.conv2d(x, w, bias, padding=((1, 0), (1, 0)), **attrs)
            assert_array_equal(np.ravel(y.values), wanted)
            assert_array_equal(side.fully_connected(*rows, bias, **attrs).values, wanted)

    def test_an_int64_bias_is_only_for_16_bits(self):
        x = drawn((2, 2), np.int8, 0)
        with self.assertRaisesRegex(jaxval.UsageError, "bias must have dtype int32, got int64"):
            reference.fully_connected(x, x, np.zeros(2, np.int64))


class LiteRtTest(parameterized.TestCase):
    @parameterized.parameters(*benchmark.LAYERS)
    def test_ops_reference_and_runtime_agree(self, name):
        counts = benchmark.count(name, "litert", 60_000, benchmark.uses_runtime("litert"), 16)
        self.assertEqual((counts["ops"], counts["reference"]), (0, 0))

    @parameterized.product(op=["conv2d", "fully_connected"], bias=[None, np.int32, np.int64])
    def test_only_an_int32_bias_makes_the_sum_wrap(self, op, bias):
        shapes = ((1, 1, 1, 999), (1, 1, 999, 1)) if op == "conv2d" else ((1, 999), (1, 999))
        x, w = np.full(shapes[0], 30_000, np.int16), np.full(shapes[1], 100, np.int8)
        inputs = QArray(x, QuantInfo(1.0)), QArray(w, QuantInfo(1.0)), bias and np.zeros(1, bias)
        total = 999 * 30_000 * 100 - 2**32 * (bias == np.int32)
        runtime = [load_runtime("litert")] if benchmark.uses_runtime("litert") else []
        for side in (ops, reference, *runtime):
            y = getattr(side, op)(*inputs, out_qinfo=QuantInfo(2.0**17), arithmetic="litert")
            self.assertEqual(y.values.item(), round(total / 2**17), side)

    def test_its_short_multiplier_passes_and_is_recognised(self):
        _, call = next(benchmark.calls("depthwise", "litert", 16))
        y, attrs = reference.conv2d(*call.inputs, **call.attrs), call.attrs | {"arithmetic": None}
        self.assertGreater(np.sum(y.values != reference.conv2d(*call.inputs, **attrs).values), 99)
        result = jaxval.compare("conv2d", y, *call.inputs, **attrs)
        self.assertEqual((result.status, result.arithmetics[:1]), ("pass", ("litert",)))


class SuiteTest(parameterized.TestCase):
    def check(self, kernel):
        options = {"dtypes": "int16", "arrays": "numpy", "assume": "contiguous"}
        return jaxval.check("fully_connected", kernel, shapes=SHAPES, **options)

    def test_a_right_kernel_passes(self):
        self.check(layer()).assert_ok()

    @parameterized.parameters(
        ({"accumulator": np.int32}, suspects.SUM_WRAPS),
        ({"multiplier": with_bits(12)}, suspects.COARSE_MULTIPLIER),
        ({"whole": np.floor}, "truncation"),
    )
    def test_a_fault_is_named(self, fault, cause):
        causes = [each.cause for each in self.check(layer(**fault)).failures]
        self.assertTrue(any(each.startswith(cause) for each in causes), causes)

    def test_no_kernel_gets_them_unasked(self):
        seen = set()

        def kernel(x, *, out_qinfo, to):
            seen.update([dtype_of(x), to or dtype_of(x)])
            return reference.requantize(x, out_qinfo=out_qinfo, to=to)

        jaxval.check("requantize", kernel, shapes=[(40,)], arrays="numpy").assert_ok()
        self.assertEqual(seen, {"qasymm8", "qasymm8_signed"})

    def test_the_operator_passes_its_own_suite(self):
        jaxval.check(
            "fully_connected", dtypes="qasymm16", shapes=SHAPES[:1], activation=None
        ).assert_ok()


if __name__ == "__main__":
    absltest.main()
