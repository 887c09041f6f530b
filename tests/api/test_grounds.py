"""No way into jaxval says ok when too little was judged, and none refuses a check that suffices."""

import functools
import io
import json
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxval
from jaxval import Input, QArray, reference, testing
from jaxval.cases.registry import meaning
from jaxval.runner.plan import make_plan
from jaxval.runner.session import kernel_interfaces
from jaxval.runner.settings import Settings
from tests import runs, support

WEIGHTS = np.random.default_rng(0).standard_normal((8, 128, 128)) / 11
ROWS = Input((4, 128), jnp.bfloat16)
dot = functools.partial(jnp.dot, precision="highest")


def net(x, layers=6):
    for w in WEIGHTS[:layers]:
        x = jnp.tanh(dot(x, w.astype(x.dtype)))
    return x


def chaos(x):
    """Rounding moves its last steps so far that the second judge has nothing to say either."""
    return jnp.sin(2.0**24 * net(x))


def wide(x):
    return x.astype(jnp.float32)


def float32_only(x):
    if x.dtype != np.float32:
        raise NotImplementedError("float32 only")
    return np.abs(x)


def expects_to_fail_on_nan(x):
    return pytest.xfail("NaN") if np.isnan(x).any() else np.abs(x)


def one_shape_only(x):
    if x.ndim != 1 or x.size > 8:
        raise NotImplementedError
    return np.abs(x)


def declines_all(x):
    np.abs(x)
    raise NotImplementedError


def quantized_abs(x, *, out_qinfo):
    return reference.abs(x, out_qinfo=out_qinfo)


NONSENSE = {
    "constant": (lambda x: jnp.full(x.shape, 1 / 128), lambda x, y: jax.nn.softmax(wide(y))),
    "offset": (lambda x: jnp.full(x.shape, 0.5), lambda x, y: jax.nn.sigmoid(wide(y) / 50)),
    "branch": (lambda x: x, lambda x, y: x + y),
    "small_branch": (wide, lambda x, y: wide(x) + wide(y) / 50),
    "gate": (wide, lambda x, y: wide(x) * (1 + wide(y) / 50)),
    "loss": (lambda x: jnp.float32(100), lambda x, y: 100 + wide(y).mean()),
    "scattered": (wide, lambda x, y: wide(x).at[jnp.arange(4)].add(wide(y) / 5000)),
    "one_row": (
        lambda x: jnp.tile(x, (20, 1)).at[0].set(0),
        lambda x, y: jnp.tile(x, (20, 1)).at[0].set(y[0]),
    ),
    "one_of_two": (lambda x: (x * 0, x.max()), lambda x, y: (y, x.max())),
}
"""A kernel that ignores a deep part, and a spec given that part's result."""


class WideBoundTest(parameterized.TestCase):
    @parameterized.named_parameters((name, *pair) for name, pair in NONSENSE.items())
    def test_nonsense_that_neither_judge_sees_is_not_ok(self, kernel, spec):
        report = jaxval.check_function(jax.jit(kernel), lambda x: spec(x, chaos(x)), ROWS)
        self.assertEqual((report.verdict, report.failures), ("unjudged", []))
        self.assertIn("the bound is too wide to judge", repr(report))

    @parameterized.named_parameters((name, *pair) for name, pair in NONSENSE.items())
    def test_nonsense_that_lies_within_the_bound_is_wrong(self, kernel, spec):
        report = jaxval.check_function(jax.jit(kernel), lambda x: spec(x, net(x)), ROWS)
        self.assertEqual(report.verdict, "wrong")
        self.assertTrue(all(failure.is_statistical for failure in report.failures))

    def test_a_huge_output_excuses_no_other(self):
        def spec(x, other=chaos):
            return jnp.where(jnp.arange(4) < 2, x[:, 0], -1e30), other(x)

        report = jaxval.check_function(lambda x: spec(x, jnp.zeros_like), spec, ROWS)
        self.assertIn("NOT OK: the bound is too wide to judge output 1", repr(report))

    def test_the_kernel_has_no_say(self):
        right, zero = (jaxval.check_function(k, chaos, ROWS) for k in (chaos, jnp.zeros_like))
        self.assertEqual(*([(r.status, r.grades) for r in each.results] for each in (right, zero)))

    def test_each_gradient_must_be_judged(self):
        @jax.custom_jvp
        def spec(x):
            return 2 * x

        spec.defjvp(
            lambda primals, tangents: (2 * primals[0], jax.jvp(chaos, primals, tangents)[1])
        )
        kernel = jax.jit(lambda x: jax.lax.stop_gradient(2 * x))
        jaxval.check_function(kernel, spec, ROWS).assert_ok()
        report = jaxval.check_function(kernel, spec, ROWS, gradients=True)
        self.assertEqual(report.failures, [])
        self.assertIn("NOT OK: the bound is too wide to judge the gradient of x", repr(report))

    @parameterized.named_parameters(
        ("two_layers", lambda x: x + net(x, 2), [ROWS], False),
        ("long_linear", lambda x, w: dot(x, w) + 1, [Input((4, 16384)), Input((16384, 4))], False),
        ("long_mean", lambda x: x.mean(0), [Input((65536, 3))], False),
        ("long_sum", lambda x: x.sum(), [Input((100_000,), jnp.bfloat16)], False),
        ("constant_gradient", lambda x: x.mean(), [Input((9, 9))], True),
        ("sparse_gradient", lambda x: x.max(-1), [Input((4, 2000))], True),
        ("unused_input", lambda x, y: 2 * x, [Input((9,)), Input((9,))], True),
        ("cancelled", lambda x, b: jax.nn.softmax(x + b), [Input((4, 50)), Input((4, 1))], True),
        ("given_scalar", lambda x: x.sum(), [WEIGHTS[0, :4].astype(np.float32)], False),
    )
    def test_a_bound_that_suffices_is_ok(self, spec, inputs, gradients):
        jaxval.check_function(jax.jit(spec), spec, *inputs, gradients=gradients).assert_ok()

    def test_compare(self):
        x = np.random.default_rng(0).standard_normal((5, 10**5)).astype(jnp.bfloat16)
        total = x.astype(np.float32).sum(1).astype(x.dtype)
        loose = jaxval.compare("reduce_sum", total, x, axes=[1], mixed_precision=False)
        sharp = jaxval.compare("reduce_sum", x[:, 0], x[:, :1], axes=[1])
        self.assertEqual((loose.status, loose.ok, bool(loose)), ("inconclusive", False, False))
        self.assertTrue(sharp)
        sharp.assert_ok()
        wrong = jaxval.compare("reduce_sum", np.float32([99]), np.float32([[1, 2]]), axes=[1])
        self.assertFalse(wrong)
        with self.assertRaisesRegex(AssertionError, "got 99, expected 3"):
            wrong.assert_ok()

    def test_a_sweep(self):
        def lossy(x):
            return jnp.tanh((jnp.tanh(x) + 1e9) * 1.1 - 1.1e9)

        result = jaxval.sweep(
            jaxval.define(lossy, ("n",)), lambda x: np.tanh(x) * 0, dtype="float16", stride=7
        )
        self.assertEqual((result.ok, result.wrong, result.exit_status), (False, 0, 2))
        self.assertIn("NOT OK: the bound is too wide", str(result))


class DecliningTest(support.TestCase):
    def test_a_named_dtype_must_be_judged(self):
        report = jaxval.check("abs", float32_only, dtypes=["float32", "bfloat16"])
        self.assertEqual((report.ok, report.failures), (False, []))
        self.assertIn("bfloat16 was asked for", repr(report))
        report = jaxval.check("abs", np.abs, dtypes=["float32", "bfloat16"], suite="acl")
        self.assertIn("NOT OK: bfloat16 was asked for, but the suite has no case", repr(report))

    def test_an_ok_report_says_what_it_left_out(self):
        def mean(x, *, axes, keep_dims=False):
            if x.dtype != np.float32:
                raise NotImplementedError("float32 only")
            return x.astype(np.float64).mean(axes).astype(x.dtype)

        report = jaxval.check("reduce_mean", mean)
        self.assertTrue(report.ok)
        report.save(out := self.folder())
        for shown in (str(report), str(jaxval.Report.load(out)), (out / "report.html").read_text()):
            self.assertIn("held at the default: keepdims=False", shown)
            self.assertIn("keep_dims is never set. Did you mean keepdims?", shown)
            self.assertIn("all of float16, bfloat16, qasymm8 and qasymm8_signed", shown)
            self.assertIn("float32 only", shown)

    def test_sizes_at_which_the_output_is_constant_are_no_grounds(self):
        def ones(x):
            if x.shape[1] > 1:
                raise NotImplementedError
            return np.ones_like(x)

        report = jaxval.check_function(ones, jax.nn.softmax, Input((4, "n")))
        self.assertIn("NOT OK: a constant would pass for the output", repr(report))

    def test_a_kernel_cannot_skip_its_test(self):
        def kernel(x):
            return np.abs(x) * 2 if np.isfinite(x).all() else pytest.skip("special values")

        report = jaxval.check("abs", kernel, dtypes="float32")
        self.assertEqual({f.reason for f in report.failures}, {"wrong values", "RuntimeError"})

    def test_nor_can_the_copy_in_its_reproducer(self):
        outcome = outcome_of("abs", expects_to_fail_on_nan, dtypes="float32")
        self.assertIn("a kernel cannot skip its test", outcome.failures[0][1])

    def test_a_tenth_must_be_judged(self):
        report = jaxval.check("abs", one_shape_only, dtypes="float32")
        self.assertEqual((report.ok, report.failures), (False, []))
        self.assertRegex(str(report), r"(?s)under a tenth.*Narrow the check")

    @parameterized.named_parameters(
        ("large", lambda x: np.abs(x).max() > 20),
        ("nan", lambda x: np.isnan(x).any()),
        ("negative", lambda x: (x < 0).any()),
        ("many_values", lambda x: np.unique(x).size > 2000),
    )
    def test_a_kernel_may_not_decline_by_value(self, declines):
        def kernel(x):
            if declines(x):
                raise NotImplementedError
            return np.abs(x)

        report = jaxval.check("abs", kernel, dtypes="float32")
        self.assertEqual({result.reason for result in report.failures}, {"NotImplementedError"})
        self.assertNotIn("unsupported", {result.status for result in report.results})
        self.assertIn("not the values in a tensor", str(report))

    def test_nor_by_an_index(self):
        def take(table, indices):
            if indices.max() > 255:
                raise NotImplementedError
            return np.take(table, indices)

        inputs = Input((999,)), Input((50,), "int32", below=999)
        report = jaxval.check_function(take, lambda table, indices: table[indices], *inputs)
        self.assertEqual({result.status for result in report.results}, {"error"})

    def test_a_quantization_may_be_declined_but_not_codes(self):
        def declining(condition):
            def kernel(x, *, out_qinfo):
                if condition(x):
                    raise NotImplementedError
                return quantized_abs(x, out_qinfo=out_qinfo)

            return jaxval.check("abs", kernel, dtypes="qasymm8")

        report = declining(lambda x: not 100 < x.qinfo.zero_point < 200)
        self.assertTrue(report.ok)
        self.assertIn("unsupported", {result.status for result in report.results})
        self.assertFalse(declining(lambda x: x.values.max() == 255).ok)

    @parameterized.named_parameters(
        ("typo", lambda x: np.abs(x.valeus) if isinstance(x, QArray) else np.abs(x)),
        ("typo_in_else", lambda x: np.abs(x) if isinstance(x, np.ndarray) else x.valeus),
        ("dtype", lambda x: x.values.astype(x.dtype) if hasattr(x, "qinfo") else np.abs(x)),
        ("words", lambda x: np.abs(x) if hasattr(x, "dtype") else int("a QArray")),
    )
    def test_a_fault_on_codes_is_an_error(self, kernel):
        report = jaxval.check("abs", kernel, suite="acl")
        self.assertEqual({f.dtype for f in report.failures}, {"qasymm8", "qasymm8_signed"})

    @parameterized.named_parameters(
        ("numpy", lambda x: np.abs(x)),
        ("method", lambda x: np.abs(x.reshape(-1)).reshape(x.shape)),
        ("operator", lambda x: np.maximum(x * 1, -x)),
        ("jitted", jax.jit(lambda x: jnp.abs(x.astype(x.dtype)))),
        ("eager", jnp.abs),
    )
    def test_a_kernel_for_plain_arrays_is_unsupported_on_codes(self, kernel):
        report = jaxval.check("abs", kernel, suite="acl")
        self.assertEqual({r.status for r in report.results if "qas" in r.dtype}, {"unsupported"})

    def test_a_program_outside_python_is_held_to_the_same(self):
        folder = self.folder() / "cases"
        runs.in_process("export", folder, "--op", "abs", "--dtype", "float32,float16")
        cases = json.loads((folder / "manifest.json").read_text())["cases"]

        def judged(declines):
            outputs = self.folder()
            for case in cases:
                path = outputs / case["outputs"][0]["file"].partition("/")[2]
                if declines(case):
                    path.with_suffix(".unsupported").touch()
                else:
                    np.save(path, np.abs(np.load(folder / case["inputs"][0]["file"])))
            return runs.in_process("judge", folder, "--outputs", outputs)[0]

        self.assertEqual(judged(lambda case: len(case["inputs"][0]["shape"]) > 3), 0)
        self.assertEqual(judged(lambda case: case["dtype"] == "float16"), 2)
        self.assertEqual(judged(lambda case: case["id"].endswith("/special")), 1)

    @parameterized.parameters(
        ("declines_all", "1/1", 2), ("declines_all", "2/3", 2), ("float32_only", "2/3", 0)
    )
    def test_a_shard(self, kernel, shard, status):
        words = ("run", "--op", "abs", "--dtype", "float32", "--workers", 1, "--shard", shard)
        kernels = self.module(
            "mine.py",
            """
            import numpy as np
            def float32_only(x): return np.abs(x)
            def declines_all(x): raise NotImplementedError(np)
            """,
        )
        self.assertEqual(runs.in_process(*words, "--kernel", f"{kernels}:{kernel}")[0], status)


class KnownFailuresTest(support.TestCase):
    def check(self, line):
        path = self.folder() / "known.txt"
        path.write_text(line)
        return jaxval.check("abs", np.abs, dtypes="float32", known=path, shapes=[(4099,), (3, 5)])

    @parameterized.parameters(
        "abs/float32 /*/special  keeps -0",
        "abs/float32/ */special  keeps -0",
        "abs/float32/* /special  keeps -0",
        "abs/ float32/4099  long vectors",
        "abs / float32  why",
        "abs/float32/* special  keeps -0",
        "abs float32\twhy",
        "abs/float32/ 4099  long vectors",
    )
    def test_a_stray_space_is_refused(self, line):
        with self.assertRaisesRegex(jaxval.UsageError, "more of the pattern"):
            self.check(line)

    @parameterized.parameters(
        "abs/float32/* special values", "abs/float32 NaN/inf lost", "abs/ see b/123", "abs * slow"
    )
    def test_a_reason_is_free_text(self, line):
        self.assertTrue(self.check(line).ok)


class AuditTest(absltest.TestCase):
    def test_a_step_that_computes_must_be_judged(self):
        audit = jaxval.audit(lambda x: jax.lax.lgamma(x * x + 1).reshape(-1), wide(WEIGHTS[0]))
        self.assertEqual((audit.ok, audit.failures), (False, []))
        self.assertIn("a step that computes was not judged", str(audit))

    def test_something_must_be_conclusive(self):
        def model(x):
            return jnp.tanh(dot(x.T, x)) * jnp.ones(8)

        for value in (np.nan, 0):
            with self.subTest(value):
                self.assertFalse(jaxval.audit(model, np.full((8, 8), value, np.float32)).ok)
        jaxval.audit(model, wide(WEIGHTS[0, :8, :8])).assert_ok()

    def test_long_sums_and_masks_are_judged(self):
        def model(x):
            scores = jnp.where(jnp.tri(*x.shape, dtype=bool), x, -jnp.inf)
            norms = [jnp.sum(y * y) for y in (x[:8], x[:1])]
            return jax.nn.softmax(scores), x.sum(), x.reshape(-1).cumsum(), norms

        jaxval.audit(model, wide(WEIGHTS.reshape(256, -1))).assert_ok()


def outcome_of(*arguments, names=None, **options):
    class Mine(unittest.TestCase):
        test = testing.for_absl(*arguments, **options)

    loader = unittest.TestLoader()
    loader.testNamePatterns = names
    return unittest.TextTestRunner(io.StringIO()).run(loader.loadTestsFromTestCase(Mine))


class TestsTest(support.TestCase):
    @parameterized.parameters(
        (declines_all, ["float32"], "nothing passed"),
        (one_shape_only, ["float32"], "under a tenth"),
        (float32_only, ["float32", "bfloat16"], "bfloat16 was asked for"),
    )
    def test_what_check_calls_not_ok_fails_one_test(self, kernel, dtypes, words):
        ((_, message),) = outcome_of("abs", kernel, dtypes=dtypes).failures
        self.assertIn(words, message)

    def test_a_selection_is_held_to_the_whole(self):
        shapes = [(7,), (3, 5)]
        outcome = outcome_of("abs", declines_all, shapes=shapes, names=["*_7"])
        self.assertFalse(outcome.wasSuccessful())
        outcome = outcome_of("abs", float32_only, shapes=shapes, names=["*_float16_7"])
        self.assertEqual((outcome.wasSuccessful(), len(outcome.skipped)), (True, 1))

    def test_a_wide_bound_fails_a_test(self):
        operator = jaxval.define(chaos, (4, 128), name="deep", dtypes="bfloat16")
        ((_, message),) = outcome_of(operator, jnp.zeros_like).failures
        self.assertIn("the bound is too wide", message)

    def test_under_xdist(self):
        test_file = self.module(
            "test_mine.py",
            """
            import numpy as np
            from jaxval import testing
            def todo(x): raise NotImplementedError(np)
            def tail(x): return np.abs(x) + np.float32(x.size > 1)
            test_todo = testing.for_pytest("abs", todo, dtypes="float32")
            test_tail = testing.for_pytest("abs", tail, dtypes="float32")
            """,
        )
        plugins = ("-p", "jaxval.pytest_plugin", "-p", "xdist.plugin", "-n", 2, "-rN", "--tb=short")
        done = support.python(
            "-m", "pytest", *plugins, cwd=test_file.parent, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
        )
        self.assertEqual(done.returncode, 1)
        self.assertEqual(done.stdout.count("not ok: nothing passed"), 1, done.stdout)
        self.assertRegex(
            done.stdout, r"test_mine:todo left out: \d+ cases that the kernel declined"
        )
        self.assertEqual(done.stdout.count("replay: "), 1, done.stdout)
        self.assertGreater(done.stdout.count("see the test of abs/float32/"), 20)


class FillsTest(absltest.TestCase):
    def test_every_fill_of_the_chains_has_a_meaning(self):
        settings = Settings(suite="fusion")
        groups = make_plan(settings, kernel_interfaces(settings)).groups
        used = {(f.name, s.program.dtype) for each in groups for s in each for f in s.fills}
        self.assertEmpty({pair for pair in used if not meaning(*pair)})


if __name__ == "__main__":
    absltest.main()
