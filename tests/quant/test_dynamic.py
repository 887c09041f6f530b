"""Dynamic quantization: the same bits everywhere, and a bound that tells right from wrong."""

from dataclasses import dataclass

import jax
import numpy as np
from absl.testing import absltest, parameterized
from numpy.testing import assert_array_equal

import jaxval
from benchmarks.runtimes import uses_runtime
from jaxval import ops, quant, reference
from jaxval.targets.runtimes import load_runtime

ONE, STEPS = np.float32(1), np.float32(255)


@dataclass
class Kernel:
    """A right one in float32, each of whose steps can be replaced."""

    ends: object = lambda x: (x.min(initial=0), x.max(initial=0))
    scale: object = lambda low, high: (high - low) / STEPS
    empty_scale: float = 1.0
    zero_point: object = np.rint
    codes: object = lambda x, scale, zero: np.rint(x / scale) + zero
    saturate: object = lambda codes: codes.clip(0, 255)

    def __call__(self, x):
        low, high = self.ends(x.ravel())
        scale = np.float32(self.scale(low, high) if high > low else self.empty_scale)
        zero = self.zero_point(np.clip(-low / scale, 0, 255))
        codes = self.saturate(self.codes(x, scale, zero)).astype(np.int32).astype(np.uint8)
        return codes, np.asarray(scale), np.asarray(zero).astype(np.uint8)


RIGHT = {
    "plain": Kernel(),
    "onnx": Kernel(empty_scale=1 / 255),
    "reciprocals": Kernel(
        scale=lambda low, high: (high - low) * (ONE / STEPS),
        codes=lambda x, scale, zero: np.rint(x * (ONE / scale)) + zero,
    ),
    "ends_apart": Kernel(scale=lambda low, high: high / STEPS - low / STEPS),
    "offset_first": Kernel(codes=lambda x, scale, zero: np.rint(x / scale + zero)),
    "float64": Kernel(scale=lambda low, high: (float(high) - float(low)) / 255),
}
WRONG = {
    "range_without_zero": Kernel(ends=lambda x: (x.min(), x.max())),
    "tail_skipped": Kernel(ends=lambda x: Kernel.ends(x[: x.size // 8 * 8])),
    "256_steps": Kernel(scale=lambda low, high: (high - low) / 256),
    "half_scale": Kernel(scale=lambda low, high: np.float16((high - low) / STEPS)),
    "epsilon": Kernel(scale=lambda low, high: (high - low) / STEPS + np.float32(1e-8)),
    "zero_scale": Kernel(empty_scale=0.0),
    "truncated_zero_point": Kernel(zero_point=np.trunc),
    "truncated_codes": Kernel(codes=lambda x, scale, zero: np.trunc(x / scale + zero)),
    "unrounded_zero_point": Kernel(
        codes=lambda x, scale, zero: np.rint((x - x.min(initial=0)) / scale)
    ),
    "wraps": Kernel(saturate=lambda codes: codes),
}


def samples():
    rng = np.random.default_rng(0)
    for _ in range(40):
        yield np.float32(rng.normal(rng.choice([0, 3, -3]), 1, 99) * 2 ** rng.uniform(-60, 60))
        yield np.float32(rng.integers(-5, 6, 99) * rng.choice([0.5, 51, 0.1]))
    yield np.zeros(99, np.float32)


class DynamicTest(parameterized.TestCase):
    def assert_same(self, side, x):
        for a, b in zip(side.dynamic_quantize(x), reference.dynamic_quantize(x), strict=True):
            assert_array_equal(np.asarray(a), b, strict=True)

    @parameterized.parameters(*RIGHT, *WRONG)
    @np.errstate(all="ignore")
    def test_verdict(self, name):
        options = {"dtypes": "float32", "arrays": "numpy", "assume": "contiguous"}
        kernel = (RIGHT | WRONG)[name]
        report = jaxval.check("dynamic_quantize", kernel, shapes=[(7, 301), (5,)], **options)
        self.assertEqual(report.verdict, "right" if name in RIGHT else "wrong")

    def test_the_operator_gives_the_bits_of_the_reference(self):
        edges = [np.inf, -np.inf, np.nan, -2, 7], [3e38, -3e38], [1e-37, 0]
        for x in (*samples(), *(np.resize(np.float32(each), 99) for each in edges)):
            self.assert_same(ops, x)

    def test_so_does_onnxruntime(self):
        if not uses_runtime("onnxruntime"):
            self.skipTest("onnxruntime is not installed, or this is a run for the GPU")
        for x in samples():
            self.assert_same(load_runtime("onnxruntime"), x)

    def test_nothing_is_claimed_where_onnx_says_nothing(self):
        x = np.float32([np.inf, 1, -2])
        result = jaxval.compare("dynamic_quantize", reference.dynamic_quantize(x), x)
        self.assertEqual(result.status, "inconclusive")

    def test_it_feeds_fake_quantization_and_has_signed_codes(self):
        x = np.float32([-1, 0.5, 4.1])
        y = quant.dynamic_quantize(x, "int8")
        self.assertEqual((y.values.tolist(), y.qinfo.zero_point), ([-128, -53, 127], -78))

        def total(x):
            return quant.fake_quant(x, quant.dynamic_quantize(x).qinfo).sum()

        assert_array_equal(jax.jit(jax.grad(total))(x), [1, 1, 1])


if __name__ == "__main__":
    absltest.main()
