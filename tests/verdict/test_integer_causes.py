"""The likely causes of wrong codes, on kernels that have each trait in several ways."""

from dataclasses import dataclass, field

import numpy as np
from absl.testing import absltest, parameterized
from numpy.lib.stride_tricks import sliding_window_view

import jaxval
from jaxval import QArray, QuantInfo, reference
from jaxval.verdict.integer import suspects

PAD = ((1, 1), (2, 1))


def drawn(shape, storage, zero_point, scale=0.013, seed=0):
    limits = np.iinfo(storage)
    values = np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape)
    return QArray(values.astype(storage), QuantInfo(scale, zero_point))


def scales(count):
    return np.geomspace(0.011, 0.037, count)


def stored(steps, like, out):
    limits = np.iinfo(like.values.dtype)
    codes = np.clip(np.rint(steps) + out.zero_point, limits.min, limits.max)
    return QArray(codes.astype(like.values.dtype), out)


def in_pairs(products, narrow=lambda pairs: pairs.clip(-(2**15), 2**15 - 1)):
    even = np.pad(products, [(0, 0)] * (products.ndim - 1) + [(0, products.shape[-1] % 2)])
    return narrow(even[..., ::2] + even[..., 1::2]).sum(-1)


def flat(products, axes=3):
    return products.reshape(*products.shape[:-axes], -1)


def with_bits(bits, whole=np.rint):
    def coarse(multiplier):
        fraction, exponent = np.frexp(multiplier)
        return np.ldexp(whole(fraction * 2**bits), exponent - bits)

    return coarse


@dataclass
class Layer:
    """A right convolution in NHWC, each of whose steps can be replaced."""

    storage: type = np.uint8
    zero_point: int = 121
    weights: tuple = (np.int8, 0)
    per_channel: bool = True
    channels: int = 3
    groups: int = 1
    bias: int = 900
    attrs: dict = field(default_factory=dict)
    origins: tuple = (0, 0)
    """What is taken off the codes before they are multiplied. The rest is corrected exactly."""
    pad_code: int | None = None
    add_up: object = lambda products: flat(products).sum(-1)
    """Of (..., height, width, channels)."""
    accumulate: object = lambda total: total
    multiplier: object = lambda exact: exact
    whole: object = np.rint

    def judged(self):
        x = drawn((2, 7, 6, self.channels * self.groups), self.storage, self.zero_point)
        scale = scales(6) if self.per_channel else 0.021
        w = drawn((3, 3, self.channels, 6), *self.weights, scale, seed=1)
        bias = np.int32(self.bias * np.array([1, -1, 1, -1, 0, 1]))
        reach = max(self.bias, 40_000 * self.channels**0.5)
        out = QuantInfo(reach * 3.1e-6, 128 if self.storage == np.uint8 else -5)
        code = self.zero_point if self.pad_code is None else self.pad_code
        image = np.pad(np.int64(x.values), ((0, 0), *PAD, (0, 0)), constant_values=code)
        windows = np.moveaxis(sliding_window_view(image, (3, 3), (1, 2)), 3, -1)
        rows = np.stack(np.split(windows, self.groups, -1), 3).repeat(6 // self.groups, 3)
        filters = np.moveaxis(np.int64(w.values), -1, 0)
        products = (rows - self.origins[0]) * (filters - self.origins[1])
        exact = (rows - self.zero_point) * (filters - w.qinfo.zero_point)
        total = self.accumulate(self.add_up(products) + flat(exact - products).sum(-1) + bias)
        multiplier = self.multiplier(x.qinfo.scale * np.float64(w.qinfo.scale) / out.scale)
        steps = self.whole(total * multiplier)
        y = stored(steps.clip(0) if "activation" in self.attrs else steps, x, out)
        if self.attrs.get("layout") == "NCHW":
            x, y = (QArray(each.values.transpose(0, 3, 1, 2), each.qinfo) for each in (x, y))
            w = QArray(w.values.transpose(3, 2, 0, 1), w.qinfo)
        attrs = {"padding": PAD, "groups": self.groups, "out_qinfo": out, **self.attrs}
        return jaxval.compare("conv2d", y, x, w, bias, **attrs)


def saturating(arrange=flat, **others):
    return Layer(add_up=lambda products: in_pairs(arrange(products)), **others)


DEPTHWISE = {"channels": 1, "groups": 3}
SIGNED = {"storage": np.int8, "zero_point": -9}
RELU, NCHW = {"activation": "relu"}, {"layout": "NCHW"}
HUGE = 2**31 - 1000
LAYERS = {
    suspects.PAIRS_SATURATE: {
        "im2col": saturating(),
        "channels_first": saturating(lambda p: flat(np.moveaxis(p, -1, -3)), attrs=NCHW),
        "by_tap": Layer(add_up=lambda p: in_pairs(p).sum((-1, -2))),
        "by_row": Layer(add_up=lambda p: in_pairs(flat(p, 2)).sum(-1), **DEPTHWISE),
        "depthwise": saturating(**DEPTHWISE, attrs=RELU),
        "grouped": saturating(channels=4, groups=2, zero_point=250),
        "int8_moved_up": saturating(**SIGNED, origins=(-128, 0), per_channel=False),
        "unsigned_weights": saturating(**SIGNED, weights=(np.uint8, 130)),
        "centered": saturating(zero_point=20, weights=(np.uint8, 90), origins=(20, 90)),
        "pinned": saturating(attrs={"arithmetic": "onnxruntime"}),
    },
    suspects.SUM_WRAPS: {
        "dense": Layer(bias=HUGE, accumulate=np.int32),
        "depthwise": Layer(bias=HUGE, accumulate=np.int32, **DEPTHWISE, **SIGNED, attrs=RELU),
    },
    suspects.COARSE_MULTIPLIER: {
        "8_bits": Layer(multiplier=with_bits(8)),
        "truncated": Layer(multiplier=with_bits(7, np.floor), per_channel=False, attrs=RELU),
        "float16": Layer(multiplier=np.float16, **SIGNED),
        "q15": Layer(multiplier=lambda m: np.rint(m * 2**15) / 2**15, **DEPTHWISE, attrs=NCHW),
        "a_shift": Layer(multiplier=with_bits(1, np.floor)),
    },
    suspects.PADDED_WITH_0: {
        "dense": Layer(pad_code=0, attrs=RELU),
        "depthwise": Layer(pad_code=0, **DEPTHWISE, **SIGNED, attrs=NCHW),
    },
    "": {
        "pairs_wrap": Layer(add_up=lambda p: in_pairs(flat(p), np.int16)),
        "taps_saturate": Layer(add_up=lambda p: p.sum(-1).clip(-(2**15), 2**15 - 1).sum((-1, -2))),
        "sum_wraps_in_int16": Layer(accumulate=np.int16),
        "sum_wraps_in_24_bits": Layer(bias=2**23, accumulate=lambda t: t << 40 >> 40),
        "sum_loses_low_bits": Layer(accumulate=lambda total: total >> 8 << 8),
        "multiplier_is_off": Layer(multiplier=lambda m: m * 1.01),
        "one_multiplier_for_all": Layer(multiplier=lambda m: m[0]),
        "no_multiplier": Layer(multiplier=lambda m: 0 * m),
        "rounds_up": Layer(whole=np.ceil),
        "pads_with_code_1": Layer(pad_code=1),
    },
}


class CauseTest(parameterized.TestCase):
    def assert_cause(self, result, cause):
        self.assertEqual((result.status, result.cause), ("fail", cause))

    @parameterized.parameters({}, DEPTHWISE | SIGNED | {"attrs": NCHW}, {"bias": HUGE})
    def test_the_layer_is_right(self, **options):
        self.assertEqual(Layer(**options).judged().status, "pass")

    @parameterized.parameters((cause, name) for cause in LAYERS for name in LAYERS[cause])
    def test_convolution(self, cause, name):
        self.assert_cause(LAYERS[cause][name].judged(), cause)

    @parameterized.parameters(
        ("fully_connected", (2, 3, 9), (5, 9), {}),
        ("matmul", (2, 1, 4, 9), (3, 9, 5), {}),
        ("matmul", (9, 4), (2, 5, 9), {"transpose_a": True, "transpose_b": True}),
        ("matmul", (9,), (2, 9, 5), {}),
        ("matmul", (2, 30, 9), (9,), {}),
    )
    def test_pairs_of_a_matrix_product(self, op, a_shape, b_shape, attrs):
        a, b = drawn(a_shape, np.uint8, 128), drawn(b_shape, np.int8, 0, seed=1)
        left = np.int64(a.values.swapaxes(-1, -2) if attrs else a.values)
        right = np.int64(b.values if op == "matmul" and not attrs else b.values.swapaxes(-1, -2))
        terms = [(left * one_hot) @ right for one_hot in np.eye(9, dtype=int)]
        total = in_pairs(np.stack(terms, -1)) - np.full_like(left, 128) @ right
        out = QuantInfo(0.1, 128)
        y = stored(total * a.qinfo.scale * b.qinfo.scale / out.scale, a, out)
        result = jaxval.compare(op, y, a, b, out_qinfo=out, **attrs)
        self.assert_cause(result, suspects.PAIRS_SATURATE)

    def test_no_trait_is_blamed_for_rounding_unlike_a_pinned_arithmetic(self):
        x, w = drawn((99, 1), np.int8, 0, 1.0), QArray(np.int8([[1]]), QuantInfo(1.0))
        attrs = {"out_qinfo": QuantInfo(2.0), "arithmetic": "litert"}
        y = stored(x.values / 2, x, attrs["out_qinfo"])
        self.assert_cause(jaxval.compare("fully_connected", y, x, w, **attrs), "")

    def test_a_left_shift_wraps(self):
        x, out = QArray(np.int8([127, 0, -127]), QuantInfo(1.0)), QuantInfo(2.0**-17)
        y = stored(np.int32(np.int64(x.values) * 127 << 18) / 2, x, out)
        factor = QArray(np.int8([127]), x.qinfo)
        self.assert_cause(jaxval.compare("mul", y, x, factor, out_qinfo=out), suspects.SHIFT_WRAPS)

    @parameterized.parameters(
        ("avg", True, False), ("avg", False, False), ("avg", True, True), ("max", True, True)
    )
    def test_a_pool_pads_with_code_0(self, kind, exclude_padding, ceil_mode):
        x = drawn((1, 8, 8, 16), np.int8, -40)
        widths = (0, 0), (1, 1 + ceil_mode), (1, 1 + ceil_mode), (0, 0)

        def windows(image):
            return sliding_window_view(np.pad(image, widths), (3, 3), (1, 2))[:, ::2, ::2]

        steps = windows(np.int64(x.values)) + 40
        count = windows(np.ones(x.shape)).sum((-1, -2)) if exclude_padding else 9
        pooled = steps.max((-1, -2)) if kind == "max" else steps.sum((-1, -2)) / count
        attrs = {"kind": kind, "exclude_padding": exclude_padding, "ceil_mode": ceil_mode}
        attrs |= {"window": (3, 3), "stride": (2, 2), "padding": ((1, 1), (1, 1))}
        result = jaxval.compare("pool2d", stored(pooled, x, x.qinfo), x, **attrs)
        self.assert_cause(result, suspects.PADDED_WITH_0)

    def test_a_transposed_convolution_spreads_its_input_over_code_0(self):
        x, w = drawn((1, 4, 4, 2), np.uint8, 30), drawn((3, 3, 2, 2), np.int8, 0)
        image = np.zeros((1, 10, 10, 2), np.uint8)
        image[:, 1:8:2, 1:8:2] = x.values
        mirrored = QArray(w.values[::-1, ::-1].swapaxes(2, 3), w.qinfo)
        out = QuantInfo(0.1, 128)
        y = reference.conv2d(QArray(image, x.qinfo), mirrored, out_qinfo=out)
        attrs = {"stride": (2, 2), "padding": ((1, 1), (1, 1)), "output_padding": (1, 1)}
        result = jaxval.compare("conv_transpose2d", y, x, w, out_qinfo=out, **attrs)
        self.assert_cause(result, suspects.PADDED_WITH_0)

    def test_padding_on_its_own(self):
        x = drawn((1, 3, 3, 1), np.uint8, 30)
        widths = (0, 0), (1, 0), (0, 1), (0, 0)
        y = QArray(np.pad(x.values, widths), x.qinfo)
        self.assert_cause(jaxval.compare("pad", y, x, padding=widths), suspects.PADDED_WITH_0)
        y = reference.space_to_batch(y, block=(2, 2))
        result = jaxval.compare("space_to_batch", y, x, block=(2, 2), padding=widths[1:3])
        self.assert_cause(result, suspects.PADDED_WITH_0)

    @parameterized.parameters(
        (28 / 256, True, 400, suspects.COARSE_MULTIPLIER),
        (28 / 256, False, 400, suspects.COARSE_MULTIPLIER),
        (28 / 256, True, 2, ""),  # too few to tell
        (1 / 10, False, 400, ""),
    )
    def test_the_reciprocal_of_a_mean(self, reciprocal, on_raw_codes, count, cause):
        x, out = drawn((count, 9), np.uint8, 77), QuantInfo(0.011, 60)
        total = np.int64(x.values).sum(1)
        mean = total * reciprocal - 77 if on_raw_codes else (total - 9 * 77) * reciprocal
        y = stored(mean * x.qinfo.scale / out.scale, x, out)
        self.assert_cause(jaxval.compare("reduce_mean", y, x, axes=(1,), out_qinfo=out), cause)


if __name__ == "__main__":
    absltest.main()
