"""Right kernels that move data pass, and faulty ones are caught."""

import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import ops, reference
from tests.kernel_tables import assert_passes, codes, is_caught, real, table, widened


def batch_to_space(order=(2, 3, 0, 4, 1, 5), side=0):
    def kernel(x, *, block, crops):
        _, h, w, c = x.shape
        y = (
            x.reshape(*block, -1, h, w, c)
            .transpose(order)
            .reshape(-1, h * block[0], w * block[1], c)
        )
        (top, bottom), (left, right) = (pair[::-1] if side else pair for pair in crops)
        return y[:, top : y.shape[1] - bottom, left : y.shape[2] - right]

    return kernel


def space_to_depth(dcr=(2, 4, 5), crd=(5, 2, 4)):
    def kernel(x, *, block, mode):
        n, h, w, _ = x.shape
        y = x.reshape(n, h // block, block, w // block, block, -1)
        y = y.transpose(0, 1, 3, *(dcr if mode == "DCR" else crd))
        return y.reshape(*y.shape[:3], -1)

    return kernel


def depth_to_space(x, *, block, mode="DCR"):
    n, h, w, _ = x.shape
    if mode == "DCR":
        y = x.reshape(n, h, w, block, block, -1).transpose(0, 1, 3, 2, 4, 5)
    else:
        y = x.reshape(n, h, w, -1, block, block).transpose(0, 1, 4, 2, 5, 3)
    return y.reshape(n, h * block, w * block, -1)


def shuffle(x, *, groups):
    return x.reshape(*x.shape[:3], groups, -1).swapaxes(3, 4).reshape(x.shape)


def pad(x, *, padding, mode="constant", value=0):
    return np.pad(x, padding, mode, **({"constant_values": value} if mode == "constant" else {}))


def pad_codes(x, *, padding, value):
    return pad(x.values, padding=padding, value=codes(np.float32(value), x.qinfo, x))


def strided_slice(x, *, begin, end, stride):
    return x[tuple(map(slice, begin, end, stride or [1] * len(begin)))]


def scatter(x, indices, updates, *, axis, reduction):
    y, at = x.copy(), list(np.indices(indices.shape))
    at[axis] = indices
    ufuncs = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
    if reduction == "none":
        y[tuple(at)] = updates
    else:
        ufuncs[reduction].at(y, tuple(at), updates)
    return y


def scatter_backwards(x, indices, updates, *, axis, reduction):
    flipped = (np.flip(each, axis) for each in (indices, updates))
    return scatter(x, *flipped, axis=axis, reduction=reduction)


def scatter_codes(x, indices, updates, *, axis, reduction, out_qinfo):
    return codes(
        scatter(real(x), indices, real(updates), axis=axis, reduction=reduction), out_qinfo, x
    )


def scatter_without_atomics(x, indices, updates, *, axis, reduction):
    y, at = x.copy(), list(np.indices(indices.shape))
    at[axis] = indices
    y[tuple(at)] += updates
    return y if reduction == "add" else scatter(x, indices, updates, axis=axis, reduction=reduction)


def without_tail(y):
    y = y.copy()
    y[..., y.shape[-1] // 256 * 256 or y.shape[-1] :] = 0
    return y


class MovementTest(parameterized.TestCase):
    @table(
        batch_to_space=("batch_to_space", "float32", batch_to_space()),
        space_to_depth=("space_to_depth", "bfloat16", space_to_depth()),
        depth_to_space=("depth_to_space", "int32", depth_to_space),
        channel_shuffle=("channel_shuffle", "float16", shuffle),
        pad=("pad", "float32", pad),
        pad_codes=("pad", "qasymm8", pad_codes),
        concatenate=("concatenate", "float32", lambda *xs, axis: np.concatenate(xs, axis)),
        concatenate_two=(
            "concatenate",
            "int32",
            lambda a, b, *, axis: np.concatenate([a, b], axis),
        ),
        concatenate_codes=(
            "concatenate",
            "qasymm8_signed",
            lambda *xs, axis, out_qinfo: codes(
                np.concatenate([*map(real, xs)], axis), out_qinfo, xs[0]
            ),
        ),
        strided_slice=("strided_slice", "float32", strided_slice),
        gather=("gather", "float16", lambda x, indices, *, axis: np.take(x, indices, axis)),
        scatter=("scatter", "float32", scatter),
        scatter_backwards=("scatter", "float16", widened(scatter_backwards)),
        scatter_codes=("scatter", "qasymm8", scatter_codes),
        transpose=("transpose", "float32", lambda x, *, permutation: x.transpose(permutation)),
        tile=("tile", "int32", lambda x, *, repeats: np.tile(x, repeats)),
        reverse=("reverse", "qasymm8", lambda x, *, axes: np.flip(x.values, axes)),
    )
    def test_passes(self, op, dtype, kernel):
        assert_passes(op, dtype, kernel)

    @table(
        blocks_by_column=("batch_to_space", "float32", batch_to_space(order=(2, 3, 1, 4, 0, 5))),
        crops_swapped=("batch_to_space", "float32", batch_to_space(side=1)),
        depth_by_column=("space_to_depth", "float32", space_to_depth(crd=(5, 4, 2))),
        mode_ignored=(
            "depth_to_space",
            "int32",
            lambda x, *, block, mode: depth_to_space(x, block=block),
        ),
        unshuffles=(
            "channel_shuffle",
            "float32",
            lambda x, *, groups: shuffle(x, groups=x.shape[3] // groups),
        ),
        reflect_repeats_edge=(
            "pad",
            "float32",
            lambda x, *, padding, mode: np.pad(x, padding, mode.replace("reflect", "symmetric")),
        ),
        value_ignored=("pad", "float16", lambda x, *, padding, value: np.pad(x, padding)),
        pads_code_zero=("pad", "qasymm8", lambda x, *, padding: np.pad(x.values, padding)),
        joins_raw_codes=(
            "concatenate",
            "qasymm8",
            lambda *xs, axis: np.concatenate([x.values for x in xs], axis),
        ),
        joins_out_of_order=(
            "concatenate",
            "float32",
            lambda *xs, axis: np.concatenate(xs[:2] + xs[:1:-1], axis),
        ),
        negative_begin_clamped=(
            "strided_slice",
            "float32",
            lambda x, *, begin, end: strided_slice(
                x, begin=[max(b or 0, 0) for b in begin], end=end, stride=None
            ),
        ),
        negative_index_clamped=(
            "gather",
            "float32",
            lambda x, i, *, axis: np.take(x, i, axis, mode="clip"),
        ),
        index_in_16_bits=(
            "gather",
            "float32",
            lambda x, i, *, axis: np.take(x, i.astype(np.int16), axis),
        ),
        scatter_races=("scatter", "float32", scatter_without_atomics),
        scatter_in_halves=("scatter", "float16", scatter),
        inverse_permutation=(
            "transpose",
            "float32",
            lambda x, *, permutation: (
                np.moveaxis(x, range(x.ndim), permutation) if permutation else x.T
            ),
        ),
        transpose_drops_tail=("transpose", "float32", lambda x: without_tail(x.T)),
        transpose_loses_sign=("transpose", "float32", lambda x: x.T + 0),
        tile_repeats=(
            "tile",
            "float32",
            lambda x, *, repeats: np.kron(x, np.ones(repeats, x.dtype)),
        ),
        reverses_one_axis=("reverse", "float32", lambda x, *, axes: np.flip(x, axes[0])),
        reverse_through_floats=("reverse", "int32", widened(lambda x, *, axes: np.flip(x, axes))),
    )
    def test_catches(self, op, dtype, kernel):
        self.assertTrue(is_caught(op, dtype, kernel))

    @parameterized.parameters(
        ("pad", pad, {"padding": ((0, 0), (2, 1)), "mode": "reflect"}),
        ("transpose", lambda x: x.swapaxes(1, 2), {"permutation": (0, 2, 1)}),
        ("strided_slice", strided_slice, {"stride": (2, -1)}),
        ("concatenate", lambda *xs: np.concatenate(xs, 2), {"axis": 2}),
        ("gather", lambda x, indices: x[indices], {"axis": 0}),
    )
    def test_pins_keep_long_axes(self, op, kernel, pins):
        report = jaxval.check(op, kernel, dtypes="float32", arrays="numpy", **pins)
        report.assert_ok()
        self.assertGreater(max(r.case.program.elements for r in report.results), 2**16)

    @parameterized.parameters("reflect", "symmetric", "wrap")
    def test_padding_may_be_wider_than_the_axis(self, mode):
        x = np.arange(3, dtype=np.int32)
        for module in (ops, reference):
            y = module.pad(x, padding=[(7, 8)], mode=mode)
            np.testing.assert_array_equal(y, np.pad(x, (7, 8), mode))

    @parameterized.parameters(3, -4)
    def test_index_out_of_range_is_refused(self, index):
        x, indices = np.ones(3, np.float32), np.int32([index])
        for module in (ops, reference):
            with self.assertRaisesRegex(ValueError, "out of range"):
                module.gather(x, indices)
            with self.assertRaisesRegex(ValueError, "out of range"):
                module.scatter(x, indices, x[:1])

    def test_diagnosis_keeps_indices_in_range(self):
        x, indices = np.ones((2, 5), np.float32), np.full((2, 1), 4, np.int32)
        result = jaxval.compare("scatter", x, x, indices, -x[:, :1], axis=1)
        self.assertEqual(result.status, "fail")

    @parameterized.parameters((5, "pass"), (7, "pass"), (1, "fail"), (12, "fail"))
    def test_any_of_several_updates_may_stay(self, kept, status):
        inputs = np.float32([1, 2]), np.int32([0, 0]), np.float32([5, 7])
        self.assertEqual(jaxval.compare("scatter", np.float32([kept, 2]), *inputs).status, status)


if __name__ == "__main__":
    absltest.main()
