import collections
import contextlib
import functools
import importlib.util
import io
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import Input
from jaxval.cases.saved import SavedCase
from jaxval.runner.replay import replay_case
from tests.function_corpus import ENTRIES, attention, norms, softmax
from tests.function_corpus.entry import tf32

HAS_TORCH = bool(importlib.util.find_spec("torch"))
QUICK = (
    *("softmax/online/bfloat16/plain", "softmax/exp2/float32/upcast"),
    *("softmax/no_max/bfloat16/plain", "softmax/unmasked_tail/float32/upcast"),
    *("softmax/dropped_inner/float32/upcast", "softmax/truncating/bfloat16/upcast"),
    *("matmul/split_k/bfloat16/plain", "matmul/bias_first/float32/bias"),
    *("matmul/scaled_first/float32/scaled", "matmul/declared_tf32/float32/plain"),
    *("matmul/half_partials/bfloat16/plain", "matmul/dropped_inner/float32/plain"),
    *("norm/welford/float32/upcast", "norm/folded/float32/upcast", "norm/torch/bfloat16/plain"),
    *("norm/mean_of_squares/bfloat16/upcast", "norm/mean_of_squares_short/bfloat16/upcast"),
    *("norm/epsilon_outside/bfloat16/plain", "norm/rms_dropped/float32/upcast"),
    *("attention/flash/float32/upcast", "attention/flash_half_weights/bfloat16/cast"),
    *("attention/jax/bfloat16/cast", "attention/torch/bfloat16/plain"),
    *("attention/window_one_wider/bfloat16/plain", "attention/unmasked_tail/bfloat16/plain"),
    *("activation/gelu_by_erf/float32/upcast", "activation/torch_softplus/float32/upcast"),
    *("activation/quick_gelu/bfloat16/plain", "activation/overflowing_sigmoid/float32/upcast"),
)


def floats(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def received(*inputs, spec=lambda *args: jax.tree.leaves(args)[0] * 1, **options):
    """The arguments of each call of the kernel."""
    calls = []

    def kernel(*args):
        calls.append(args)
        return spec(*args)

    jaxval.check_function(kernel, spec, *inputs, arrays="numpy", **options).assert_ok()
    return calls


def affine(layer, x):
    return {"y": x @ layer["w"] + layer["b"][0], "top": x.argmax(-1).astype(np.int32)}


def affine_without_bias(layer, x):
    return affine({"w": layer["w"], "b": [np.float32(0)]}, x)


def whole_tiles_only(x):
    return x[:, : x.shape[1] // 64 * 64 or None].sum(-1)


class CorpusTest(parameterized.TestCase):
    @parameterized.parameters(*QUICK)
    def test_verdict(self, name):
        (entry,) = (entry for entry in ENTRIES if entry.name == name)
        if not entry.is_available:
            self.skipTest("needs PyTorch")
        report = entry.check()
        if entry.is_right:
            report.assert_ok()
        else:
            self.assertEqual({failure.reason for failure in report.failures}, {"wrong values"})

    def test_causes_are_named(self):
        product = jaxval.check_function(
            lambda a, b: tf32(a) @ tf32(b), jnp.dot, floats(8, 64), floats(64, 8)
        )
        self.assertIn("TF32", product.groups[0].leader.cause)
        (entry,) = (e for e in ENTRIES if e.name == "activation/truncating/bfloat16/upcast")
        self.assertIn("truncation", entry.check().groups[0].leader.cause)

    def test_a_useless_bound_on_one_output_is_not_ok(self):
        def spec(x):
            return x * 2, (x + 1e6) * 1.1 - 1.1e6 - x * 1.1 + 1e-3

        report = jaxval.check_function(jax.jit(spec), spec, np.float32([1, 2]))
        self.assertIn("NOT OK: the bound is too wide to judge output 1 ", repr(report))

    @parameterized.parameters("winograd", "fft")
    def test_a_declared_transform(self, algorithm):
        def spec(x, w):
            return jax.lax.conv_general_dilated(x, w, (1,), "VALID")

        def by_fft(x, w):
            spectra = np.fft.rfft(x)[:, None] * np.fft.rfft(w, 32).conj()
            return np.fft.irfft(spectra.sum(2))[..., :30].astype(np.float32)

        check = functools.partial(
            jaxval.check_function, by_fft, spec, floats(1, 2, 32), floats(3, 2, 3)
        )
        self.assertFalse(check().ok)
        check(algorithm=algorithm).assert_ok()


class InputsTest(parameterized.TestCase):
    def test_arrays_are_used_as_given(self):
        x = np.float32([1, -2, 3e38])
        calls = received(x, 0.5, spec=lambda x, factor: x * factor)
        self.assertEqual({(seen.tobytes(), factor) for seen, factor in calls}, {(x.tobytes(), 0.5)})

    def test_given_and_generated_inputs_mix(self):
        calls = received(floats(4, 3), np.arange(3.0), spec=lambda x, w: x * w)
        self.assertLen({w.tobytes() for _, w in calls}, 1)
        self.assertGreater(len({x.tobytes() for x, _ in calls}), 10)

    @parameterized.parameters(jnp.float32, jnp.bfloat16)
    def test_default_fills_leave_headroom(self, dtype):
        values = np.array([x for (x,) in received(floats(4, 40, dtype=dtype))], np.float64)
        self.assertLess(np.abs(values).max() ** 4, float(jnp.finfo(dtype).max) / 2**20)

    def test_extremes_are_opt_in(self):
        def mean(a, b):
            return (a + b) / 2

        check = functools.partial(
            jaxval.check_function, mean, lambda a, b: a / 2 + b / 2, floats(64), floats(64)
        )
        check(arrays="numpy", opt_in="nonfinite").assert_ok()
        self.assertFalse(check(arrays="numpy", opt_in="overflow").ok)
        relu = functools.partial(jaxval.check_function, lambda x: np.fmax(x, 0), jax.nn.relu)
        relu(floats(64)).assert_ok()
        self.assertFalse(relu(floats(64), opt_in=["nonfinite"]).ok)

    def test_flushing_is_refused_on_request(self):
        def flushing(x):
            return np.where(np.abs(x) < 2.0**-126, np.float32(0), x) * 2

        check = functools.partial(jaxval.check_function, flushing, lambda x: 2 * x, floats(64))
        check().assert_ok()
        self.assertFalse(check(subnormals="keep").ok)

    def test_confined_inputs(self):
        calls = received(
            Input(("n", 3), jnp.bfloat16, positive=True),
            Input((5,), within=(0.1, 0.3)),
            Input((5,), within=(None, -2)),
            Input((40,), jnp.int32, below="n"),
            Input((6, 4), bool),
        )
        for positive, ranged, capped, indices, mask in calls:
            self.assertGreater(positive.min(), 0)
            self.assertTrue(0.1 <= float(ranged.min()) <= float(ranged.max()) <= 0.3)
            self.assertLessEqual(capped.max(), -2)
            self.assertTrue(0 <= indices.min() <= indices.max() < len(positive))
            self.assertTrue(mask.any(-1).all())
        self.assertIn(False, [mask.all() for *_, mask in calls])

    def test_float64(self):
        def squares(x, dtype=np.float64):
            return (x * x).astype(dtype).sum(-1).astype(np.float64)

        with jax.enable_x64():
            for dtype in (np.float64, np.float32):
                kernel = functools.partial(squares, dtype=dtype)
                report = jaxval.check_function(kernel, squares, Input((4, 50), "float64"))
                self.assertEqual(report.ok, dtype == np.float64)

    def test_seeds(self):
        first, again, other = (received(floats(9), seed=seed)[0][0] for seed in (1, 1, 2))
        np.testing.assert_array_equal(first, again)
        self.assertFalse(np.array_equal(first, other))

    def test_sizes_that_the_spec_refuses_are_left_out(self):
        calls = received(floats("n"), spec=lambda x: x.reshape(-1, 4) * 2)
        self.assertEqual({len(x) % 4 for (x,) in calls}, {0})

    @parameterized.named_parameters(
        ("shape", lambda x: x[0], "wrong shape"),
        ("dtype", lambda x: x.astype(np.float64), "wrong dtype"),
        ("count", lambda x: (x, x), "wrong type"),
        ("raises", lambda x: x.missing, "AttributeError"),
    )
    def test_broken_contracts(self, kernel, reason):
        report = jaxval.check_function(kernel, jnp.negative, np.ones((2, 2)), arrays="numpy")
        self.assertEqual([failure.reason for failure in report.failures], [reason])

    @parameterized.named_parameters(
        ("no_input", lambda: (), {}, "at least one input"),
        ("complex", lambda: [floats(2, dtype=jnp.complex64)], {}, "complex64"),
        ("float64", lambda: [floats(2, dtype=np.float64)], {}, "jax_enable_x64"),
        ("dimension", lambda: [Input((-1,))], {}, "a size or a name"),
        ("empty_range", lambda: [Input((2,), within=(1, 0))], {}, "no float32 value fits"),
        ("below_float", lambda: [Input((2,), below=3)], {}, "integer inputs"),
        ("below_nothing", lambda: [Input((2,), "int32", below="n")], {}, "no input's shape"),
        ("arguments", lambda: [floats(2), floats(2)], {}, "cannot trace the spec"),
        ("opt_in", lambda: [floats(2)], {"opt_in": "nonfinte"}, "Did you mean 'nonfinite'"),
        ("suite", lambda: [floats(2)], {"suite": "acl"}, "unknown suite"),
        ("numpy", lambda: [floats(2)], {"gradients": True, "arrays": "numpy"}, "JAX or a PyTorch"),
        ("integers", lambda: [Input((2,), "int32")], {"gradients": True}, "a float input"),
        ("memory", lambda: [floats(2**20, 2**20)], {}, "GiB"),
    )
    def test_bad_usage(self, inputs, options, message):
        with self.assertRaisesRegex(jaxval.UsageError, message):
            jaxval.check_function(jnp.abs, lambda x: abs(x), *inputs(), **options)

    def test_flax_layers(self):
        try:
            from flax import linen
        except ImportError:
            self.skipTest("needs Flax")
        pool = functools.partial(linen.avg_pool, window_shape=(2,))
        attend = linen.MultiHeadDotProductAttention(2, precision="highest")
        convolve = linen.Conv(4, (3,), precision="highest")
        x = np.random.default_rng(0).standard_normal((1, 5, 4), np.float32)
        for layers in ([convolve, linen.GroupNorm(2), pool], [linen.LayerNorm(), attend]):
            model = linen.Sequential(layers)
            params = jax.jit(model.init)(jax.random.key(0), x)
            jaxval.check_function(jax.jit(model.apply), model.apply, params, x).assert_ok()


class GradientsTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("softmax", jax.nn.softmax, softmax.naive, [(4, 50)]),
        ("relu", jax.nn.relu, lambda x: jnp.maximum(x, 0), [(4, 50)]),
        ("norm", norms.layer_norm_by_var, norms.layer_norm, [(4, 50), (50,), (50,)]),
        ("attention", attention.scaled_first, attention.FULL["plain"], [(1, 9, 8)] * 3),
    )
    def test_right_gradients_pass(self, kernel, spec, shapes):
        inputs = [floats(*shape) for shape in shapes]
        with jax.default_matmul_precision("highest"):
            jaxval.check_function(kernel, spec, *inputs, gradients=True, opt_in="jit").assert_ok()

    def test_a_wrong_vjp_fails_only_with_gradients(self):
        @jax.custom_vjp
        def kernel(x):
            return jax.nn.softmax(x)

        kernel.defvjp(lambda x: (kernel(x),) * 2, lambda y, g: (g * y * (1 - y),))
        check = functools.partial(
            jaxval.check_function, jax.jit(kernel), softmax.naive, floats(4, 9)
        )
        check().assert_ok()
        self.assertIn("in the gradient of x", check(gradients=True).failures[0].mismatch.where)

    @absltest.skipUnless(HAS_TORCH, "needs PyTorch")
    def test_torch_autograd(self):
        inputs = floats(4, 50), floats(50), floats(50)
        check = functools.partial(jaxval.check_function, gradients=True, arrays="torch")
        check(norms.torch_layer, norms.layer_norm, *inputs).assert_ok()
        detached = check(lambda x: x * x.sigmoid().detach(), jax.nn.silu, inputs[0])
        self.assertIn("in the gradient of x", detached.failures[0].mismatch.where)


class FailuresTest(absltest.TestCase):
    def test_named_dimensions_cross_tiles_and_shrink(self):
        report = jaxval.check_function(
            whole_tiles_only, lambda x: x.sum(-1), Input(("rows", "n")), arrays="numpy"
        )
        self.assertEqual({f.case.program.shapes[0][1] > 64 for f in report.failures}, {True})
        self.assertEqual(report.shrunk(report.groups[0].leader).call.shapes, ((1, 65),))
        # The suite may hold the least case itself, and then there is nothing to shrink.
        report = jaxval.check_function(
            whole_tiles_only,
            lambda x: x.sum(-1),
            Input(("rows", "n")),
            shapes=[(5, 100)],
            arrays="numpy",
        )
        self.assertRegex(str(report), r"(?s)sizes: rows=\d+, n=\d+\n.*shrunk to rows=1, n=65")

    def test_a_failure_names_its_gradient_and_dimension_and_shows_a_tiny_case(self):
        def kernel(x, gain):
            return x * jnp.concatenate([gain[:-1], jax.lax.stop_gradient(gain[-1:])])

        inputs = Input(("rows", "width")), Input(("width",))
        shown = str(
            jaxval.check_function(kernel, lambda x, g: x * g, *inputs, gradients=True, opt_in="jit")
        )
        self.assertIn("in the gradient of g", shown)
        self.assertIn("fill normal: for x, g and the cotangent of the output, standard", shown)
        self.assertRegex(shown, r"\n +g = \[-?\d")
        tail = jaxval.check_function(
            lambda x: np.where(np.arange(x.shape[1]) < 256, x, 0), lambda x: x, inputs[0]
        )
        self.assertRegex(str(tail), r"all in the last \d* ?ind\w+ of width")

    def test_replay_needs_no_spec(self):
        inputs = {"w": floats("k", 3), "b": [floats(3)]}, floats(2, "k")
        report = jaxval.check_function(affine_without_bias, affine, *inputs, arrays="numpy")
        with tempfile.TemporaryDirectory() as folder:
            report.save(folder)
            saved = SavedCase.load(next(Path(folder, "failures").iterdir()))
        self.assertEqual(replay_case(saved, None).status, "fail")
        self.assertEqual(replay_case(saved, f"{__file__}:affine_without_bias").status, "fail")
        self.assertFalse(replay_case(saved, f"{__file__}:affine").failed)

    def test_the_message_tells_the_failure(self):
        Pair = collections.namedtuple("Pair", "a b")
        report = jaxval.check_function(lambda p: p.a - p.b, sum, Pair(floats(3), floats(3)))
        with contextlib.redirect_stdout(io.StringIO()), self.assertRaises(AssertionError) as caught:
            report.assert_ok()
        self.assertIn("elements are wrong", str(caught.exception))
        with self.assertRaisesRegex(jaxval.UsageError, "cannot hold"):
            replay_case(report.shrunk(report.failures[0]), "numpy:add")

    def test_isolated(self):
        report = jaxval.check_function(
            lambda x: np.abs(x), lambda x: x, floats(4), isolate=True, workers=1
        )
        self.assertEqual({failure.reason for failure in report.failures}, {"wrong values"})


if __name__ == "__main__":
    absltest.main()
