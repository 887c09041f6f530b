"""A type of code is one row of `CODE_TYPES`: the 16-bit ones that are there, and new 4-bit ones."""

import importlib
import inspect
import sys

import jax
import ml_dtypes
import numpy as np
from absl.testing import absltest, parameterized
from numpy.testing import assert_array_equal

ROWS = {"qsymm16": "int16", "qasymm16": "uint16", "qsymm4": "int4", "qasymm4": "uint4"}
SHAPE = (2, 4, 6, 4)
WINDOW = {"window": (2, 3), "padding": ((1, 0), (1, 1))}
# The operator, how many inputs it gets, and its attributes.
SAMPLE = [
    ("tanh", 1, {}),
    ("neg", 1, {}),
    ("activation", 1, {"activation": "hard_swish"}),
    ("add", 2, {}),
    ("mul", 2, {}),
    ("less", 2, {}),
    ("pad", 1, {"padding": ((1, 0),) * 4, "value": 1e9}),
    ("transpose", 1, {}),
    ("concatenate", 2, {"axis": 1}),
    ("space_to_batch", 1, {"block": (3, 2), "padding": ((1, 1), (0, 2))}),
    ("resize", 1, {"size": (7, 5)}),
    ("pool2d", 1, {"kind": "max", **WINDOW}),
    ("pool2d", 1, {"kind": "avg", **WINDOW}),
    ("max_pool_with_indices", 1, WINDOW),
    ("reduce_mean", 1, {"axes": (1, 2)}),
    ("reduce_sum", 1, {"axes": (3,)}),
    ("reduce_min", 1, {"axes": (0,)}),
    ("argmax", 1, {"axis": 2}),
    ("cumsum", 1, {"axis": 3}),
    ("layer_norm", 1, {}),
    ("rms_norm", 1, {"axis": 1}),
    ("softmax", 1, {"scale": 0.5}),
    ("log_softmax", 1, {"axis": 1}),
]
jaxval = None


def own_modules():
    return {name: each for name, each in sys.modules.items() if name.split(".")[0] == "jaxval"}


def setUpModule():
    """Imports a second copy of the package, as it would be with the rows in its source."""
    global jaxval, original
    original = own_modules()
    for name in original:
        del sys.modules[name]
    dtypes = importlib.import_module("jaxval.core.dtypes")
    dtypes.CODE_TYPES.update(ROWS)
    dtypes.RARE_CODES = tuple(ROWS)
    jaxval = importlib.import_module("jaxval")


def tearDownModule():
    for name in own_modules():
        del sys.modules[name]
    sys.modules.update(original)


def limits(dtype):
    info = ml_dtypes.iinfo(ROWS[dtype])
    return int(info.min), int(info.max)


def qinfo_of(dtype, span=8.3):
    low, high = limits(dtype)
    return jaxval.QuantInfo(span / (high - low), (low + high) // 2 + 1)


def codes(dtype, seed=0):
    """Random codes, with the lowest and the highest among them."""
    values = np.random.default_rng(seed).integers(*limits(dtype), SHAPE, endpoint=True)
    values.flat[:2] = limits(dtype)
    return jaxval.QArray(values.astype(ROWS[dtype]), qinfo_of(dtype, 8.3 + seed))


@parameterized.parameters(*ROWS)
class OtherCodeTypesTest(parameterized.TestCase):
    def assert_same(self, actual, expected, message=""):
        for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            assert_array_equal(np.asarray(a), b, message, strict=np.ndim(b) > 0)

    def test_quantize_saturates_and_dequantize_undoes_it(self, dtype):
        x, (low, high) = codes(dtype), limits(dtype)
        values = jaxval.quant.dequantize(x)
        assert_array_equal(values, jaxval.reference.dequantize(x).astype(np.float32))
        assert_array_equal(jaxval.ops.dequantize(x), values)
        self.assert_same(jaxval.quant.quantize(values, x.qinfo, dtype), x)
        far = jaxval.quant.quantize(np.float32([-np.inf, 1e9, np.nan]), x.qinfo, dtype)
        self.assertEqual(np.asarray(far.values).tolist(), [low, high, x.qinfo.zero_point])

    def test_conversions_match_the_reference(self, dtype):
        x = np.random.default_rng(0).normal(0, 3, 999).astype(np.float32)
        narrow = jaxval.QArray(np.arange(256, dtype=np.uint8), jaxval.QuantInfo(0.04, 99))
        for name, given, attrs in (
            ("quantize", x, {"to": dtype, "out_qinfo": qinfo_of(dtype)}),
            ("requantize", narrow, {"to": dtype, "out_qinfo": qinfo_of(dtype)}),
            ("requantize", codes(dtype), {"to": "qasymm8", "out_qinfo": narrow.qinfo}),
        ):
            expected = getattr(jaxval.reference, name)(given, **attrs)
            self.assert_same(getattr(jaxval.ops, name)(given, **attrs), expected, name)

    def test_accumulators_are_requantized_to_the_whole_range(self, dtype):
        sums = np.int32([-(2**30), -8, 16, 2**30])
        found = np.asarray(jaxval.quant.requantize(sums, 0.125, 3, dtype))
        self.assertEqual(found.dtype, ROWS[dtype])
        self.assertEqual(found.tolist(), [limits(dtype)[0], 2, 5, limits(dtype)[1]])

    def test_fake_quant_has_no_gradient_past_the_range(self, dtype):
        low, high = limits(dtype)
        fake = jax.value_and_grad(lambda x: jaxval.quant.fake_quant(x, jaxval.QuantInfo(1), dtype))
        value, gradient = jax.vmap(fake)(np.float32([low - 1, low, high - 0.75, high + 1]))
        assert_array_equal(value, [low, low, high - 1, high])
        assert_array_equal(gradient, [0, 1, 1, 0])

    def test_operators_match_the_reference(self, dtype):
        for name, count, attrs in SAMPLE:
            inputs = [codes(dtype, seed) for seed in range(count)]
            if "out_qinfo" in inspect.signature(getattr(jaxval.ops, name)).parameters:
                attrs = attrs | {"out_qinfo": qinfo_of(dtype, 6.7)}
            expected = getattr(jaxval.reference, name)(*inputs, **attrs)
            self.assert_same(getattr(jaxval.ops, name)(*inputs, **attrs), expected, name)

    def test_a_long_sum_does_not_wrap(self, dtype):
        x = jaxval.QArray(np.full(70_000, limits(dtype)[1], ROWS[dtype]), qinfo_of(dtype))
        mean = jaxval.ops.reduce_mean(x, axes=0)
        self.assertEqual(int(np.asarray(mean.values)), limits(dtype)[1])

    def test_what_is_not_for_these_codes_refuses(self, dtype):
        x = codes(dtype)
        narrow = jaxval.QArray(x.values.astype(np.int8), x.qinfo)
        with self.assertRaisesRegex(jaxval.UsageError, f"only for 8-bit codes, not {dtype}"):
            if dtype.endswith("4"):
                jaxval.ops.matmul(x, x, transpose_b=True)
            jaxval.ops.integer_matmul(narrow, x, transpose_b=True)
        for side in (jaxval.ops, jaxval.reference):
            with self.assertRaisesRegex(jaxval.UsageError, f"onnxruntime is not for {dtype}"):
                side.add(x, x, arithmetic="onnxruntime")


if __name__ == "__main__":
    absltest.main()
