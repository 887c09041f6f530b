"""Convolutions, matrix products, pooling and resize: right kernels pass, faulty ones are caught."""

import functools

import numpy as np
from absl.testing import absltest, parameterized
from numpy.testing import assert_array_equal

import jaxval
from jaxval import QArray, QuantInfo, ops, reference
from jaxval.core.dtypes import element_type
from tests.kernel_tables import assert_passes, is_caught

F32, F64 = np.float32, np.float64


def tf32(x):
    return (x.view(np.int32) & np.int32(-(2**13))).view(F32)


def conv(x, w, bias=None, *, stride, padding, dilation, groups, fault=None):
    """A float32 sum, tap by tap, over the padded input."""
    dtype, x, w = x.dtype, np.pad(x.astype(F32), ((0, 0), *padding, (0, 0))), w.astype(F32)
    if fault == "tf32" and len(w[0, 0]) >= 64:
        x, w = tf32(x), tf32(w)
    if fault == "channel tail":
        w[:, :, 256:] = 0
    x = x.reshape(*x.shape[:3], groups, -1)
    if fault == "interleaved groups":
        x = x.reshape(*x.shape[:3], -1, groups).swapaxes(-1, -2)
    if fault == "group tail":
        x[..., 256:, :] = 0
    extent = [(taps - 1) * step + 1 for taps, step in zip(w.shape, dilation)]
    windows = np.lib.stride_tricks.sliding_window_view(x, extent, (1, 2))
    windows = windows[:, :: stride[0], :: stride[1], ..., :: dilation[0], :: dilation[1]]
    total = F32(0) if bias is None else bias.astype(F32).reshape(groups, -1)
    for tap in np.ndindex(w.shape[:2]):
        matrices = w[tap].reshape(w.shape[2], groups, -1)
        total = total + np.einsum("nhwgi,igo->nhwgo", windows[..., *tap], matrices)
        total = total.astype(dtype).astype(F32) if fault == "half accumulator" else total
    return total.reshape(*total.shape[:3], -1).astype(dtype)


def deconv(x, w, *, stride, padding, output_padding, dilation, fault=None):
    """Zeros between the cells, a full convolution with mirrored weights, then the cropping."""
    spread = np.zeros((len(x), *np.multiply(x.shape[1:3], stride), x.shape[3]), x.dtype)
    spread[:, :: stride[0], :: stride[1]] = x
    reach = [(taps - 1) * step for taps, step in zip(w.shape, dilation)]
    w = w if fault == "not mirrored" else w[::-1, ::-1]
    margins = [(cells, cells + extra) for cells, extra in zip(reach, output_padding)]
    y = conv(spread, w.swapaxes(2, 3), stride=(1, 1), padding=margins, dilation=dilation, groups=1)
    for axis, (before, after), step, extra in zip((1, 2), padding, stride, output_padding):
        y = y.take(range(before, y.shape[axis] - after - step + 1), axis)
        if fault == "output padding is zero" and extra:
            y.swapaxes(0, axis)[-extra:] = 0
    return y


def requantized(total, x, w, out_qinfo, fault):
    scale = F32(np.ravel(w.qinfo.scale)[0] if fault == "first scale" else w.qinfo.scale)
    steps = total.astype(F32) * (F32(x.qinfo.scale) * scale / F32(out_qinfo.scale))
    codes = (np.trunc if fault == "truncation" else np.rint)(steps) + out_qinfo.zero_point
    limits = np.iinfo(x.values.dtype)
    return codes.clip(limits.min, limits.max).astype(x.values.dtype)


def steps_of(x):
    return x.values.astype(F64) - x.qinfo.zero_point


def quantized_conv(x, w, bias=0, *, padding, groups, out_qinfo, fault=None):
    margins = ((0, 0), *padding, (0, 0))
    outside = -x.qinfo.zero_point if fault == "pads with code 0" else 0
    total = reference.conv2d(
        np.pad(steps_of(x), margins, constant_values=outside), steps_of(w), groups=groups
    )
    return requantized(total + bias, x, w, out_qinfo, fault)


def quantized_layer(x, w, bias=None, *, out_qinfo, fault=None):
    weights = w.values.astype(F64) if fault == "symmetric weights" else steps_of(w)
    total = steps_of(x) @ weights.T
    if fault == "float32 sum":
        total = np.cumsum(steps_of(x)[..., None, :] * weights, -1, F32)[..., -1]
    return requantized(total if bias is None else total + bias, x, w, out_qinfo, fault)


def layer(x, w, bias=None, *, fault=None):
    total = x.astype(F32) @ w.astype(F32).T
    total = total.astype(x.dtype).astype(F32) if fault == "rounds before the bias" else total
    return (total if bias is None else total + bias.astype(F32)).astype(x.dtype)


def product(a, b, *, transpose_a, transpose_b, fault=None):
    """The two halves of each sum apart, as in a split-K kernel."""
    dtype = F32 if a.itemsize == 1 else a.dtype
    a = (a.swapaxes(-1, -2) if transpose_a else a).astype(F32)
    if transpose_b and not (fault == "square b not transposed" and b.shape[-1] == b.shape[-2]):
        b = b.swapaxes(-1, -2)
    b = b.astype(F32)
    if fault == "tf32":
        a, b = tf32(a), tf32(b)
    if fault == "batch wraps" and b.ndim > 2:
        b = b[np.arange(len(b)) % 256]
    halves = np.array_split(np.arange(a.shape[-1]), 2)
    first, second = (a[..., half] @ b.take(half, -min(b.ndim, 2)) for half in halves)
    if fault == "half partial sums":
        first = first.astype(np.float16).astype(F32)
    return np.asarray(first + second).astype(dtype)


def average(x, *, kind, window, stride, padding, dilation, fault=None):
    """A float32 sum times the reciprocal of the count."""
    window = window or x.shape[1:4]
    steps = (1, *dilation[1:]) if fault == "depth not dilated" else dilation
    taps = tuple(slice(None, cells * step, step) for cells, step in zip(window, steps))

    def sums(cells, outside):
        cells = np.pad(cells, ((0, 0), *padding, (0, 0)), constant_values=outside)
        extent = [(n - 1) * step + 1 for n, step in zip(window, dilation)]
        view = np.lib.stride_tricks.sliding_window_view(cells, extent, (1, 2, 3))
        return view[:, :: stride[0], :: stride[1], :: stride[2]][..., *taps].sum((-1, -2, -3))

    count = sums(np.ones(x.shape, F32), fault == "counts padding")
    return (sums(x.astype(F32), 0) * (1 / count)).astype(x.dtype)


def indexed(x, *, window, stride, padding, fault=None):
    """One pass over each window, in which a later NaN replaces an earlier one."""
    places = np.arange(x[0, ..., 0].size).reshape(1, *x.shape[1:3], 1)
    margins = ((0, 0), *padding, (0, 0))
    values, places = (
        np.lib.stride_tricks.sliding_window_view(
            np.pad(each, margins, constant_values=-1), window, (1, 2)
        )[:, :: stride[0], :: stride[1]]
        for each in (x, places)
    )
    best, at = np.zeros(values.shape[:4], x.dtype), np.full(values.shape[:4], -1)
    for tap in np.ndindex(*window):
        value, place = values[..., *tap], places[..., *tap]
        wins = value >= best if fault == "last of a tie" else value > best
        wins = (wins | (at < 0) | (np.isnan(value) & (fault != "skips NaN"))) & (place >= 0)
        best, at = np.where(wins, value, best), np.where(wins, place, at)
    return best, at.astype(np.uint16 if fault == "16-bit index" else int).astype(np.int32)


def resize(x, *, size, method, coordinates, fault=None):
    """float32 coordinates, and a + (b - a) * t."""
    y = x.astype(F32)
    for axis, outputs in zip((1, 2), size):
        cells, index = x.shape[axis], np.arange(outputs, dtype=F32)
        if coordinates == "align_corners":
            position = index * (F32(cells - 1) / F32(max(outputs - 1, 1)))
        elif coordinates == "asymmetric" or (coordinates != "half_pixel" and outputs == 1):
            position = index / (F32(outputs) / F32(cells))
        else:
            position = (index + F32(0.5)) * (F32(cells) / F32(outputs)) - F32(0.5)
        position = position.astype(np.float16).astype(F32) if fault == "half position" else position
        position = position.clip(-1 if fault == "extrapolates" else 0, cells - 1)
        if method == "nearest":
            cell = np.rint(position) if fault == "ties to even" else np.ceil(position - F32(0.5))
            y = y.take(cell.astype(int), axis, mode="clip")
            continue
        cell = position.astype(int)
        weight = (position - cell.astype(F32)).reshape(-1, *[1] * (3 - axis))
        weight = np.rint(weight * 2048) / 2048 if fault == "11-bit weights" else weight
        before, after = y.take(cell, axis), y.take(cell + 1, axis, mode="clip")
        y = before + (after - before) * weight
    return y.astype(x.dtype)


PER_CHANNEL = {"opt_in": ["per_channel"]}
# The operator, a kernel, its dtype, options for check, and the faults that the kernel can be given.
KERNELS = (
    ("conv2d", conv, "float32", {}, ("tf32", "channel tail", "interleaved groups", "group tail")),
    ("conv2d", conv, "float16", {"groups": 1}, ("half accumulator",)),
    ("conv2d", quantized_conv, "qasymm8", PER_CHANNEL, ("first scale", "pads with code 0")),
    ("conv_transpose2d", deconv, "float32", {}, ("not mirrored", "output padding is zero")),
    ("fully_connected", layer, "bfloat16", {}, ("rounds before the bias",)),
    (
        "fully_connected",
        quantized_layer,
        "qasymm8_signed",
        PER_CHANNEL,
        ("first scale", "truncation", "symmetric weights", "float32 sum"),
    ),
    ("matmul", product, "float32", {}, ("tf32", "square b not transposed", "batch wraps")),
    ("matmul", product, "float8_e4m3fn", {}, ("half partial sums",)),
    ("matmul", product, "float8_e5m2", {}, ("half partial sums",)),
    ("pool3d", average, "float32", {"kind": "avg"}, ("depth not dilated", "counts padding")),
    (
        "max_pool_with_indices",
        indexed,
        "float32",
        {},
        ("last of a tie", "skips NaN", "16-bit index"),
    ),
    ("resize", resize, "float32", {}, ("extrapolates", "ties to even", "11-bit weights")),
    ("resize", resize, "float16", {}, ("half position",)),
)


class VerdictTest(parameterized.TestCase):
    @parameterized.named_parameters((f"{row[0]}_{row[2]}", *row[:4]) for row in KERNELS)
    def test_right_kernel_passes(self, op, kernel, dtype, options):
        assert_passes(op, dtype, kernel, **options)

    @parameterized.named_parameters(
        (f"{row[0]}_{row[2]}_{fault}", *row[:4], fault) for row in KERNELS for fault in row[4]
    )
    def test_fault_is_caught(self, op, kernel, dtype, options, fault):
        self.assertTrue(is_caught(op, dtype, functools.partial(kernel, fault=fault), **options))

    def test_depthwise_can_be_pinned(self):
        def depthwise(x, w, *, stride, padding, dilation):
            self.assertEqual(w.shape[2], 1)
            return conv(x, w, stride=stride, padding=padding, dilation=dilation, groups=x.shape[3])

        jaxval.check("conv2d", depthwise, dtypes=["float32"], groups=None).assert_ok()

    def test_pool2d_hands_dilation_to_keywords_only_if_it_is_set(self):
        seen = set()

        def kernel(x, **attrs):
            seen.add(attrs.get("dilation"))
            return reference.pool2d(x, **attrs).astype(x.dtype)

        for pins in ({}, {"dilation": (2, 3)}):
            jaxval.check("pool2d", kernel, dtypes=["float32"], kind="max", **pins).assert_ok()
        self.assertEqual(seen, {None, (2, 3)})


@parameterized.parameters((ops,), (reference,))
class DefinitionTest(parameterized.TestCase):
    def test_transposed_convolution_is_the_adjoint(self, module):
        rng = np.random.default_rng(0)
        x, w = (rng.integers(-9, 9, shape).astype(F32) for shape in ((2, 9, 8, 6), (2, 3, 2, 12)))
        attrs = {"stride": (2, 3), "padding": ((1, 0), (2, 1)), "dilation": (2, 1), "groups": 3}
        y = np.asarray(module.conv2d(x, w, **attrs), F32)
        back = module.conv_transpose2d(y, w, output_padding=(1, 2), **attrs)
        self.assertEqual(np.sum(np.asarray(back, F64) * x), np.sum(y.astype(F64) ** 2))

    def test_padding_past_the_kernel_crops_a_grouped_result(self, module):
        rng = np.random.default_rng(0)
        x, w = (rng.integers(-9, 9, shape).astype(F32) for shape in ((3, 16, 5, 2), (16, 4, 1, 2)))
        attrs = {"groups": 4, "layout": "NCHW"}
        cropped = module.conv_transpose2d(x, w, padding=((2, 2), (2, 0)), **attrs)
        assert_array_equal(cropped, reference.conv_transpose2d(x, w, **attrs)[..., 2:-2, 2:])

    def test_indices_count_within_a_plane(self, module):
        x = QArray(np.uint8([[0, 0, 7], [0, 0, 7]] * 2).reshape(1, 2, 2, 3), QuantInfo(0.5, 3))
        y, at = module.max_pool_with_indices(
            x, window=(2, 2), padding=((0, 0), (1, 0)), layout="NCHW"
        )
        self.assertEqual(y.qinfo, x.qinfo)
        assert_array_equal(y.values, np.uint8([0, 0, 7] * 2).reshape(1, 2, 1, 3), strict=True)
        assert_array_equal(at, np.int32([0, 0, 2] * 2).reshape(1, 2, 1, 3), strict=True)

    def test_resize_keeps_an_infinity_to_itself(self, module):
        x = F32([0, 4, np.inf]).reshape(1, 1, 3, 1)
        y = module.resize(x, size=(1, 5), coordinates="align_corners")
        assert_array_equal(np.ravel(y), [0, 2, 4, np.inf, np.inf])

    def test_float8_products_are_not_rounded_to_float8(self, module):
        a = np.array([448, 1.125], element_type("float8_e4m3fn").storage)
        self.assertEqual(F32(module.matmul(a, a)), 448**2 + 1.125**2)

    def test_a_vector_has_no_channels_to_scale(self, module):
        a, b = (QArray(np.int8([1, 2]), QuantInfo(scale)) for scale in (1.0, [1.0, 2.0]))
        with self.assertRaisesRegex(jaxval.UsageError, "output channel"):
            module.matmul(a, b)


if __name__ == "__main__":
    absltest.main()
