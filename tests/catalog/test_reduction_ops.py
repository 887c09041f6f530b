"""Right reductions pass, and faulty ones are caught."""

import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import ops, reference
from tests.kernel_tables import BF16, assert_passes, codes, is_caught, real, table, widened


def reducing(function, **extra):
    return lambda x, *, axes, keepdims: function(x, axis=axes, keepdims=keepdims, **extra)


def by_rows(function):
    """A reduction from a function of a matrix that has the reduced axes along its rows."""

    def kernel(x, *, axes):
        moved = np.moveaxis(x, axes, range(-len(axes), 0))
        kept = moved.shape[: x.ndim - len(axes)]
        return function(moved.reshape(int(np.prod(kept)), -1)).reshape(kept)

    return kernel


def whole_tiles(rows):
    return rows[:, : rows.shape[1] // 256 * 256 or None]


def zero_padded(rows):
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % 8)))


def on_codes(function, whole=np.rint):
    return lambda x, *, axes, out_qinfo: codes(function(real(x), axes), out_qinfo, x, whole)


def index(find, through=lambda x: x, stored=np.int32):
    def kernel(x, *, axis, keepdims, select_last_index):
        values = through(real(x))
        found = find(
            np.flip(values, axis) if select_last_index else values, axis, keepdims=keepdims
        )
        found = x.shape[axis] - 1 - found if select_last_index else found
        return np.asarray(found).astype(stored).astype(np.int32)

    return kernel


def scan(inclusive=lambda x: np.cumsum(x, -1, x.dtype)):
    def kernel(x, *, axis, exclusive, reverse):
        step = -1 if reverse else 1
        sums = inclusive(np.moveaxis(x, axis, -1)[..., ::step])
        if exclusive:
            sums = np.concatenate([np.zeros_like(sums[..., :1]), sums[..., :-1]], -1)
        return np.moveaxis(sums[..., ::step], -1, axis)

    return kernel


def by_doubling(x):
    x = x.copy()
    for step in 2 ** np.arange(x.shape[-1].bit_length()):
        x[..., step:] = x[..., step:] + x[..., :-step]
    return x


def without_carry(x):
    return np.concatenate([part.cumsum(-1) for part in np.split(x, [1024], -1)], -1)


class ReductionTest(parameterized.TestCase):
    @table(
        sum=("reduce_sum", "float32", reducing(np.sum)),
        sum_of_halves=("reduce_sum", "float16", widened(reducing(np.sum))),
        sum_wraps=("reduce_sum", "int32", reducing(np.sum, dtype=np.int32)),
        sum_of_codes=("reduce_sum", "qasymm8", on_codes(np.sum)),
        prod=("reduce_prod", "float32", reducing(np.prod)),
        prod_of_halves=("reduce_prod", "bfloat16", widened(reducing(np.prod))),
        prod_wraps=("reduce_prod", "int32", reducing(np.prod, dtype=np.int32)),
        prod_of_codes=("reduce_prod", "qasymm8_signed", on_codes(np.prod)),
        min=("reduce_min", "float16", reducing(np.min)),
        max=("reduce_max", "int32", reducing(np.max)),
        max_of_codes=("reduce_max", "qasymm8", on_codes(np.max)),
        argmin=("argmin", "qasymm8_signed", index(np.argmin)),
        argmax=("argmax", "float32", index(np.argmax)),
        cumsum=("cumsum", "float32", scan()),
        cumsum_by_doubling=("cumsum", "bfloat16", widened(scan(by_doubling))),
    )
    def test_passes(self, op, dtype, kernel):
        assert_passes(op, dtype, kernel)

    @table(
        sum_drops_tail=("reduce_sum", "float32", by_rows(lambda r: whole_tiles(r).sum(1))),
        sum_in_halves=("reduce_sum", "float16", by_rows(lambda r: r.cumsum(1)[:, -1])),
        sum_skips_nan=("reduce_sum", "float32", reducing(np.nansum)),
        sum_through_floats=("reduce_sum", "int32", widened(reducing(np.sum))),
        sum_truncates=("reduce_sum", "qasymm8", on_codes(np.sum, np.trunc)),
        prod_drops_tail=("reduce_prod", "float32", by_rows(lambda r: whole_tiles(r).prod(1))),
        prod_in_halves=("reduce_prod", "float16", by_rows(lambda r: r.cumprod(1)[:, -1])),
        prod_pads_zero=("reduce_prod", "float32", by_rows(lambda r: zero_padded(r).prod(1))),
        prod_truncates=("reduce_prod", "qasymm8", on_codes(np.prod, np.trunc)),
        max_starts_at_zero=("reduce_max", "float32", reducing(np.max, initial=0)),
        max_starts_finite=("reduce_max", "float16", reducing(np.max, initial=-65504)),
        max_skips_nan=("reduce_max", "float32", reducing(np.fmax.reduce)),
        max_drops_tail=("reduce_max", "bfloat16", by_rows(lambda r: whole_tiles(r).max(1))),
        min_pads_zero=("reduce_min", "int32", by_rows(lambda r: zero_padded(r).min(1))),
        min_through_floats=("reduce_min", "int32", widened(reducing(np.min))),
        argmax_in_16_bits=("argmax", "float32", index(np.argmax, stored=np.uint16)),
        argmax_narrows=("argmax", "float32", index(np.argmax, lambda x: x.astype(BF16))),
        argmax_skips_nan=("argmax", "float32", index(np.argmax, lambda x: np.fmax(x, -np.inf))),
        argmin_through_floats=("argmin", "int32", index(np.argmin, np.float32)),
        argmin_takes_last=(
            "argmin",
            "float32",
            lambda x, *, axis: index(np.argmin)(
                x, axis=axis, keepdims=False, select_last_index=True
            ),
        ),
        cumsum_in_halves=("cumsum", "float16", scan()),
        cumsum_loses_carry=("cumsum", "float32", scan(without_carry)),
        cumsum_subtracts=(
            "cumsum",
            "float32",
            lambda x, *, axis, exclusive: x.cumsum(axis) - x if exclusive else x.cumsum(axis),
        ),
    )
    def test_catches(self, op, dtype, kernel):
        self.assertTrue(is_caught(op, dtype, kernel))

    @parameterized.parameters(
        ("reduce_sum", 0), ("reduce_prod", 1), ("reduce_min", np.inf), ("reduce_max", -np.inf)
    )
    def test_nothing_reduces_to_the_identity(self, op, identity):
        for module in (ops, reference):
            y = getattr(module, op)(np.zeros((2, 0), np.float32), axes=(1,))
            np.testing.assert_array_equal(y, [identity] * 2)

    def test_product_may_overflow_only_if_some_order_does(self):
        def status(result, *factors):
            x = np.array(factors, np.float32)
            return jaxval.compare("reduce_prod", np.float32(result), x, axes=(0,)).status

        for result in (1, np.inf, 0, np.nan):
            self.assertNotEqual(status(result, *2.0 ** np.array([100, 100, -100, -100])), "fail")
        for result in (np.inf, 0, np.nan):
            self.assertEqual(status(result, *2.0 ** np.array([50, 50, -50, -50])), "fail")

    def test_reference_product_outlasts_float64(self):
        x = np.repeat(np.float32([2.0**100, 2.0**-100]), 600)
        self.assertEqual(reference.reduce_prod(x, axes=(0,)), 1)

    def test_pinned_axis_gets_long_rows(self):
        kernel = lambda x: x.argmax(-1).astype(np.int32)  # noqa: E731
        report = jaxval.check("argmax", kernel, dtypes="float32", arrays="numpy", axis=-1)
        report.assert_ok()
        self.assertGreater(max(r.case.program.shapes[0][-1] for r in report.results), 2**16)


if __name__ == "__main__":
    absltest.main()
