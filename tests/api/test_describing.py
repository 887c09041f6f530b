"""What users can say of a kernel: its shapes, what it assumes, and how its inputs are made."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import Input, UsageError, catalog, reference
from jaxval.cli import options
from jaxval.runner.replay import replay_case


def shapes_of(report):
    return {result.case.program.shapes for result in report.results}


def matmul(a, b):
    return np.float32(np.float64(a) @ b)


class ShapesTest(parameterized.TestCase):
    def test_they_replace_the_suites_and_get_every_fill(self):
        report = jaxval.check("matmul", matmul, dtypes="float32", shapes=[((5, 77), (77, 3))])
        self.assertTrue(report.ok)
        self.assertEqual(shapes_of(report), {((5, 77), (77, 3))})
        fills = catalog.lookup("matmul").fills("float32", {})
        self.assertEqual(tuple(r.case.fill.name for r in report.results), fills)

    def test_attributes_still_vary_as_far_as_they_suit(self):
        def pool(x, *, kind, window, stride):
            return np.float32(reference.pool2d(x, kind=kind, window=window, stride=stride))

        report = jaxval.check("pool2d", pool, dtypes="float32", shapes=[(1, 6, 6, 2)])
        self.assertTrue(report.ok)
        windows = {dict(r.case.program.attrs)["window"] for r in report.results}
        self.assertContainsSubset({(3, 3), (5, 5), None}, windows)
        self.assertNotIn((7, 7), windows)

    def test_a_failure_is_shrunk(self):
        def kernel(a, b):
            return matmul(a[:, :64], b[:64])

        report = jaxval.check("matmul", kernel, dtypes="float32", shapes=[((5, 77), (77, 3))])
        self.assertEqual(report.shrunk(report.groups[0].leader).call.shapes, ((1, 65), (65, 1)))

    def test_they_set_the_named_dimensions_of_a_spec(self):
        a, b, shapes = Input(("m", "k")), Input(("k", 3)), [((5, 77), (77, 3)), ((1, 2), (2, 3))]
        report = jaxval.check_function(jnp.matmul, jnp.matmul, a, b, shapes=shapes, gradients=True)
        self.assertEqual({each[:2] for each in shapes_of(report)}, set(shapes))
        with self.assertRaisesRegex(UsageError, r"\(7, 3\) does not fit"):
            jaxval.check_function(matmul, jnp.matmul, a, b, shapes=[((5, 77), (7, 3))])

    @parameterized.parameters(
        ([((5, 7), (8, 3))], "do not suit matmul: the summed axes"),
        ([((5, 7),)], "a, b need one each"),
        ([((5, 7), (7, 3), (3,))], "no more than 2"),
        ([((5, -7), (7, 3))], "at least 0"),
        ([((5, 7), 3)], "must be a list such as"),
        ([], "must be a list such as"),
        ("5x7", "must be a list such as"),
    )
    def test_bad_ones_are_refused(self, shapes, words):
        with self.assertRaisesRegex(UsageError, words):
            jaxval.check("matmul", matmul, shapes=shapes)

    @parameterized.parameters("5x77,77x3", "5x77_77x3", " 5 X 77, 77x3 ")
    def test_as_typed_on_the_command_line(self, text):
        settings = options.settings({"op": ["matmul"], "shape": [text]})
        self.assertEqual(settings.shapes, (((5, 77), (77, 3)),))


class AssumeTest(parameterized.TestCase):
    def test_finite(self):
        def kernel(x, y):
            return np.fmax(x, y)

        self.assertFalse(jaxval.check("maximum", kernel, dtypes="float16").ok)
        seen = set()

        def spy(x, y):
            seen.add(bool(np.isfinite(x).all() and np.isfinite(y).all()))
            return np.maximum(x, y)

        report = jaxval.check("maximum", spy, dtypes="float16", assume=["finite", "contiguous"])
        self.assertEqual((report.ok, seen), (True, {True}))
        self.assertIn("left out: inputs with NaN", str(report))

    def test_an_unknown_one_is_refused(self):
        with self.assertRaisesRegex(UsageError, "Did you mean 'contiguous'"):
            jaxval.check("neg", np.negative, assume="contigous")


def sgd(p, g):
    return jnp.abs(g).max(), p - g / 4


def steps_and_returns_the_norm(p, g):
    p -= g / 4
    return np.abs(g).max()


def steps_a_copy(p, g):
    return np.abs(g).max(), p - g / 4


class MutableTest(parameterized.TestCase):
    INPUTS = Input((3, 5), mutable=True), Input((3, 5))

    def check(self, kernel, spec=sgd, **options):
        return jaxval.check_function(kernel, spec, *self.INPUTS, **options)

    def test_it_is_read_after_the_call_whether_or_not_it_is_returned(self):
        self.check(steps_and_returns_the_norm).assert_ok()
        self.check(lambda p, g: (steps_and_returns_the_norm(p, g), p)).assert_ok()
        self.check(lambda p, g: (steps_and_returns_the_norm(p, g), p.copy())).assert_ok()

    def test_a_kernel_may_return_nothing(self):
        def kernel(p, g):
            np.negative(g, out=p)

        self.check(kernel, lambda p, g: -g).assert_ok()

    def test_an_update_that_is_only_returned_is_wrong(self):
        report = self.check(steps_a_copy)
        self.assertIn("is not what it left in that input", str(report))
        saved = report.shrunk(report.groups[0].leader)
        self.assertTrue(replay_case(saved, steps_and_returns_the_norm, "numpy").ok)

    def test_an_update_that_goes_to_a_contiguous_copy_is_wrong(self):
        report = self.check(lambda p, g: steps_and_returns_the_norm(np.ascontiguousarray(p), g))
        self.assertIn("ignores strides", str(report))

    def test_no_other_input_may_change(self):
        def kernel(p, g):
            norm = steps_and_returns_the_norm(p, g)
            g[...] = 0
            return norm

        self.assertIn("changed its input g", str(self.check(kernel)))

    def test_a_jax_kernel_returns_it_and_may_donate_it(self):
        self.check(jax.jit(sgd, donate_argnums=0)).assert_ok()

    def test_a_spec_that_does_not_return_it_last_is_refused(self):
        with self.assertRaisesRegex(UsageError, r"expected float32\[3, 5\], got float32\[\]"):
            self.check(steps_a_copy, lambda p, g: sgd(p, g)[::-1])


def offsets(rng, shape):
    return np.sort(rng.integers(0, 10, shape))


def segment_ends(x, ends):
    return jnp.cumsum(x)[ends]


class DrawTest(parameterized.TestCase):
    def check(self, kernel, draw, dtype="int32", **limits):
        drawn = Input(("n",), dtype, draw=draw, **limits)
        return jaxval.check_function(kernel, segment_ends, Input((10,)), drawn, arrays="numpy")

    def test_its_rule_holds_in_every_call_even_while_shrinking(self):
        seen = set()

        def kernel(x, ends):
            seen.add((bool(np.all(np.diff(ends) >= 0)), ends.dtype.name))
            return -np.cumsum(x)[ends]

        report = self.check(kernel, offsets)
        saved = report.shrunk(report.groups[0].leader)
        self.assertEqual(seen, {(True, "int32")})
        self.assertEqual(saved.call.shapes, saved.result.case.program.shapes)
        self.check(lambda x, ends: np.cumsum(x)[ends], offsets).assert_ok()

    @parameterized.parameters(
        (lambda rng, shape: np.zeros((2, 1), int), r"the draw of ends gave shape \(2, 1\)"),
        (lambda rng, shape: rng.random(shape), "gave float64, not int32"),
        (lambda rng, shape: np.full(shape, 2**40), "values that int32 cannot hold"),
        (lambda rng, shape: np.full(shape, 10), "outside its limits, 0 to 9"),
        (lambda rng: 0, "the draw of ends raised on shape"),
        (3, "draw must be a function"),
    )
    def test_one_that_does_not_fit_is_refused(self, draw, words):
        with self.assertRaisesRegex(UsageError, words):
            self.check(lambda x, ends: np.cumsum(x)[ends], draw, below=10)


class IntegerTest(parameterized.TestCase):
    def largest(self, spec, *others):
        seen = [0]

        def kernel(i, *rest):
            seen.append(np.abs(np.int64(i)).max())
            return np.asarray(spec(i, *rest))

        jaxval.check_function(kernel, spec, Input((64,), "int32"), *others, arrays="numpy")
        return max(seen)

    def test_packed_words_have_all_their_bits(self):
        self.assertGreater(self.largest(lambda w: (w >> 20) & 15), 2**30)
        self.assertGreater(self.largest(lambda w, table: table[w & 15], Input((16,))), 2**30)

    def test_sums_and_products_do_not_overflow(self):
        self.assertBetween(self.largest(lambda i: i + 1), 2**24, 2**30)
        self.assertBetween(self.largest(lambda i: (i * i).sum()), 2**8, 2**12)

    def test_indices_and_lengths_stay_small(self):
        self.assertEqual(self.largest(lambda i, x: x[i], Input((20,))), 9)
        self.assertEqual(self.largest(lambda i: np.arange(64) < i), 9)
        self.assertEqual(self.largest(lambda i: 1 << i), 9)


class ScoresTest(parameterized.TestCase):
    @parameterized.parameters((-5e4, False), (-1e9, True))
    def test_a_finite_stand_in_for_minus_infinity_is_wrong(self, low, is_added):
        def attend(np, low, q, k, v):
            k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
            scores = q @ k.swapaxes(2, 3) * q.shape[3] ** -0.5
            seen, low = np.tri(*scores.shape[2:], dtype=bool), np.float32(low)
            scores = (
                scores + np.where(seen, np.float32(0), low)
                if is_added
                else np.where(seen, scores, low)
            )
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            return weights / weights.sum(-1, keepdims=True) @ v

        def spec(q, k, v):
            scores = q @ k.swapaxes(2, 3) / 8
            return jax.nn.softmax(jnp.where(np.tri(33, dtype=bool), scores, -np.inf)) @ v

        x = Input((1, 2, 33, 64))
        for value, verdict in ((low, "wrong"), (-np.inf, "right")):

            def kernel(q, k, v, value=value):
                return attend(np, value, q, k, v)

            reports = (
                jaxval.check("attention", kernel, dtypes="float32", arrays="numpy", causal=True),
                jaxval.check_function(kernel, spec, x, x, x, arrays="numpy"),
            )
            self.assertEqual([report.verdict for report in reports], [verdict] * 2)


if __name__ == "__main__":
    absltest.main()
