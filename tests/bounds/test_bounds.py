"""Seeded properties of the bounds: whatever the model allows stays inside, and little else does."""

import ml_dtypes
import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import QArray, QuantInfo, reference
from jaxval.bounds.grid import grid_of, nearest_above, nearest_below
from jaxval.bounds.sums import common_quantum
from jaxval.cases.draw import Draw
from jaxval.cases.float_fills import floats
from jaxval.catalog.common import SUM_FILLS
from jaxval.core.activations import DEFAULT_PARAMETERS
from jaxval.core.dtypes import FLOATS, element_type

BFLOAT16 = ml_dtypes.bfloat16


def truncating_add(a, b):
    """As tensor cores add: toward zero."""
    exact = a.astype(np.float64) + b.astype(np.float64)
    rounded = exact.astype(a.dtype)
    overshot = np.isfinite(rounded) & (np.abs(rounded.astype(np.float64)) > np.abs(exact))
    return np.where(overshot, np.nextafter(rounded, a.dtype.type(0)), rounded)


def sum_in_a_random_order(rng, terms, add, chain):
    """Sums along the first axis, as a random tree or as one chain."""
    pending = list(rng.permutation(terms))
    while len(pending) > 1:
        a, b = (pending.pop(-1 if chain else rng.integers(len(pending))) for _ in range(2))
        pending.append(add(a, b))
    return pending[0]


def dot(x, w, bias=None):
    """x (rows, n) by w (n, columns), as arguments of a pointwise convolution."""
    return x.reshape(1, 1, 1, *x.shape), w.reshape(1, 1, 1, *w.shape), *[bias] * (bias is not None)


def steps_away(x, count):
    return (x.view(f"i{x.itemsize}") + count).view(x.dtype)


class SummationOrderTest(parameterized.TestCase):
    @parameterized.product(
        dtype=FLOATS, mixed_precision=[True, False], add=[np.add, truncating_add]
    )
    @np.errstate(all="ignore")
    def test_any_order_of_a_mean_is_inside(self, dtype, mixed_precision, add):
        rng = np.random.default_rng(0)
        accumulator = np.float32 if mixed_precision else element_type(dtype).storage
        for fill in SUM_FILLS:
            for count, chain in ((2, True), (7, False), (61, True), (300, False), (300, True)):
                x = floats(fill, Draw(rng, (count, 24), dtype, terms=count, axes=(0,)))
                total = sum_in_a_random_order(rng, x.astype(accumulator), add, chain)
                for mean in (total / total.dtype.type(count), total * total.dtype.type(1 / count)):
                    result = jaxval.compare(
                        "reduce_mean",
                        mean.astype(x.dtype),
                        x,
                        axes=[0],
                        mixed_precision=mixed_precision,
                    )
                    self.assertFalse(result.failed, f"{fill}: {result}")

    @parameterized.product(dtype=FLOATS, add=[np.add, truncating_add], chain=[True, False])
    @np.errstate(all="ignore")
    def test_any_order_of_a_convolution_is_inside(self, dtype, add, chain):
        rng = np.random.default_rng(1)
        for fill in SUM_FILLS:
            for count in (1, 5, 200):
                shapes = (9, count), (count, 8), (8,)
                x, w, bias = (floats(fill, Draw(rng, shape, dtype, count, 2)) for shape in shapes)
                products = np.einsum("rn,nc->nrc", x.astype(np.float32), w.astype(np.float32))
                terms = [*products, np.broadcast_to(bias.astype(np.float32), (9, 8))]
                y = sum_in_a_random_order(rng, terms, add, chain).astype(x.dtype)
                result = jaxval.compare("conv3d", y.reshape(1, 1, 1, 9, 8), *dot(x, w, bias))
                self.assertFalse(result.failed, f"{fill}: {result}")

    def test_a_sum_of_small_integers_has_no_slack(self):
        x, w = np.full((1, 5000), 3, np.float32), np.ones((5000, 1), np.float32)
        for off, status in ((0, "pass"), (1, "fail"), (-1, "fail")):
            y = steps_away(np.full((1,) * 5, 15000, np.float32), off)
            self.assertEqual(jaxval.compare("conv3d", y, *dot(x, w)).status, status)

    def test_zero_terms_do_not_loosen_a_bound(self):
        x = np.zeros((1, 5000), np.float32)
        x[0, :2] = 0.1, 0.7
        y = steps_away(reference.reduce_sum(x, axes=[1]).astype(np.float32), 16)
        self.assertEqual(jaxval.compare("reduce_sum", y, x, axes=[1]).status, "fail")
        # A running mean rounds at each zero too, but still far less than bfloat16 would.
        y = reference.reduce_mean(x, axes=[1]).astype(np.float32) * np.float32(1 + 2**-10)
        self.assertEqual(jaxval.compare("reduce_mean", y, x, axes=[1]).status, "fail")

    @parameterized.parameters((3e38, "pass"), (np.inf, "pass"), (-np.inf, "fail"), (np.nan, "fail"))
    def test_a_possible_overflow_passes_either_way(self, mean, status):
        x = np.full(4, 3e38, np.float32)
        self.assertEqual(
            jaxval.compare("reduce_mean", np.float32(mean), x, axes=[0]).status, status
        )

    def test_an_infinite_weight_over_padding_may_be_skipped_or_give_nan(self):
        x, w = np.ones((1, 1, 1, 1, 1), np.float32), np.float32([np.inf, 2]).reshape(1, 1, 2, 1, 1)
        for y, failed in ((2, False), (np.nan, False), (np.inf, True)):
            result = jaxval.compare(
                "conv3d", x * np.float32(y), x, w, padding=((0, 0), (0, 0), (1, 0))
            )
            self.assertEqual(result.failed, failed)

    @parameterized.parameters(([1.5, 4, 0], 0.5), ([8, 24], 8), ([1, 2**-30], 2**-30))
    def test_common_quantum(self, sizes, expected):
        self.assertEqual(common_quantum(np.float64(sizes)), expected)


class RoundingTest(parameterized.TestCase):
    @parameterized.parameters(np.float16, np.float32)
    @np.errstate(all="ignore")
    def test_the_grid_rounds_as_numpy_does(self, dtype):
        rng, info = np.random.default_rng(2), np.finfo(dtype)
        exponents = rng.uniform(info.minexp - info.nmant - 3, info.maxexp + 1, 20000)
        x = np.exp2(exponents) * rng.choice([-1, 1], 20000)
        for nearest in (nearest_below, nearest_above):
            np.testing.assert_array_equal(nearest(x, grid_of(np.dtype(dtype))), x.astype(dtype))

    def test_a_half_result_is_rounded_once_and_a_tie_goes_either_way(self):
        def statuses(x):
            inputs = dot(np.float16([x]), np.ones((len(x), 1), np.float16))
            outputs = (np.full((1,) * 5, y, np.float16) for y in (2048, 2050))
            return [jaxval.compare("conv3d", y, *inputs).status for y in outputs]

        self.assertEqual(statuses([2048, 1]), ["pass", "pass"])
        self.assertEqual(statuses([2048, 1, 0.25]), ["fail", "pass"])

    @parameterized.parameters("exp", "log", "rsqrt", "sin")
    def test_elementary_budget(self, op):
        x = np.random.default_rng(3).uniform(2, 3, 1000).astype(np.float32)
        nearest = getattr(reference, op)(x).astype(np.float32)
        for off, status in ((3, "pass"), (-3, "pass"), (6, "fail"), (-6, "fail")):
            self.assertEqual(jaxval.compare(op, steps_away(nearest, off), x).status, status)

    @parameterized.parameters(("neg", 0.0, 0.0), ("abs", -0.0, -0.0), ("round", -0.3, 0.0))
    def test_the_sign_of_zero_counts(self, op, x, wrong):
        self.assertEqual(jaxval.compare(op, np.float32([wrong]), np.float32([x])).status, "fail")

    @parameterized.parameters(np.float32, BFLOAT16)
    def test_flushing_is_accepted_and_reported_unless_forbidden(self, dtype):
        x, y = np.array([1e-39, 1], dtype), np.array([0, 1], dtype)
        accepted = jaxval.compare("abs", y, x)
        self.assertEqual(accepted.status, "pass")
        self.assertIn("flushed", accepted.message)
        refused = jaxval.compare("abs", y, x, subnormals="keep")
        self.assertEqual(refused.status, "fail")
        self.assertIn("subnormals='any'", refused.cause)

    def test_float16_subnormals_must_be_kept(self):
        result = jaxval.compare("abs", np.float16([0, 0, 1]), np.float16([1e-6, -3e-5, 1]))
        self.assertEqual(
            (result.status, result.cause), ("fail", "float16 subnormals are flushed to zero")
        )

    @parameterized.parameters(list(DEFAULT_PARAMETERS))
    @np.errstate(all="ignore")
    def test_every_activation_refuses_a_small_error(self, name):
        inputs = dot(np.linspace(-4, 4, 50, dtype=np.float32)[:, None], np.float32([[0.9]]))
        exact = reference.conv3d(*inputs, activation=name)
        for factor, status in ((1, "pass"), (1 + 1e-5, "fail")):
            y = (exact * factor).astype(np.float32)
            self.assertEqual(jaxval.compare("conv3d", y, *inputs, activation=name).status, status)


class RequantizationTest(parameterized.TestCase):
    def test_both_double_roundings_of_a_sum_may_go_one_way(self):
        x = QArray(np.int8([0, 5, -70, 90]), QuantInfo(1.0))
        y, out = QArray(np.int8([1, 0, 0, 0]), QuantInfo(0.23945895)), QuantInfo(0.47892326)
        codes = reference.add(x, y, out_qinfo=out, arithmetic="litert")
        self.assertEqual(codes.values[0], 1)  # of 0.499994
        self.assertEqual(jaxval.compare("add", codes, x, y, out_qinfo=out).status, "pass")

    def results(self, requantize):
        """The verdicts on `requantize(sums, multiplier)`, for multipliers on both sides of 1."""
        rng = np.random.default_rng(4)
        for multiplier in np.exp2(rng.uniform(-9, 3, 60)).astype(np.float32):
            x = QArray(rng.integers(-128, 128, (1, 1, 1, 64, 1), np.int8), QuantInfo(multiplier))
            w = QArray(np.int8([1, 2, 5, 77]).reshape(1, 1, 1, 1, 4), QuantInfo(1.0))
            sums = x.values.astype(np.int64) * w.values.reshape(4)
            codes = np.clip(requantize(sums, multiplier), -128, 127).astype(np.int8)
            yield jaxval.compare("conv3d", codes, x, w, out_qinfo=QuantInfo(1.0))

    @staticmethod
    def gemmlowp(sums, multiplier):
        fraction, exponent = np.frexp(np.float64(multiplier))
        high = ((sums << max(exponent, 0)) * int(fraction * 2**31) + 2**30) >> 31
        right = max(-exponent, 0)
        return np.sign(high) * ((np.abs(high) + (1 << right >> 1)) >> right)

    def test_every_scheme_that_rounds_to_nearest_passes(self):
        for scheme in (
            lambda sums, m: np.rint(sums.astype(np.float32) * m),
            lambda sums, m: np.floor(sums * np.float64(m) + 0.5),
            lambda sums, m: np.rint(sums.astype(np.float32) / (np.float32(1) / m)),
            self.gemmlowp,
        ):
            self.assertEmpty([result for result in self.results(scheme) if result.failed])

    def test_truncation_fails_and_is_named(self):
        results = list(self.results(lambda sums, m: np.floor(sums * np.float64(m))))
        self.assertEqual({result.status for result in results}, {"fail"})
        telling = [result for result in results if result.mismatch.wrong >= 16]
        self.assertEqual({result.cause.partition(":")[0] for result in telling}, {"truncation"})

    def test_nan_may_be_any_code_but_infinity_saturates(self):
        x = QArray(np.uint8([0, 10, 200]), QuantInfo(0.5, 10))
        right = reference.log(x).values
        self.assertEqual(jaxval.compare("log", np.uint8([77, *right[1:]]), x).status, "pass")
        self.assertEqual(jaxval.compare("log", np.uint8([0, 10, right[2]]), x).status, "fail")


if __name__ == "__main__":
    absltest.main()
