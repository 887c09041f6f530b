import importlib.util
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from typer.testing import CliRunner

import jaxval
from jaxval import QArray, QuantInfo, ops, reference
from jaxval.cli.app import app
from jaxval.sweeps import passes
from jaxval.sweeps.domain import Domain

STRIDE = 255
"""Near the largest that is screened, which makes a sweep 17 million inputs."""
HAS_TORCH = importlib.util.find_spec("torch") is not None


def tried_near(value, stride=STRIDE):
    """An input that a strided sweep tries, in the midst of its block."""
    number = int(np.float32(value).view(np.uint32)) // stride
    return np.uint32((number // 64 * 64 + 29) * stride).view(np.float32)


def wrong_once(function, at, value):
    bits = np.float32(at).view(np.uint32)
    return jax.jit(lambda x: jnp.where(x.view(np.uint32) == bits, np.float32(value), function(x)))


def stepped(value, steps):
    return (np.float32(value).view(np.int32) + np.int32(steps)).view(np.float32)


def edge_of_bound(op, x):
    """The last float32 above the exact result that the catalogue accepts."""
    y = np.float32(getattr(reference, op)(np.array([x]))[0])
    while not jaxval.compare(op, np.array([stepped(y, 1)]), np.array([x])).failed:
        y = stepped(y, 1)
    return y


class ScreenedTest(parameterized.TestCase):
    def assert_wrong_only_at(self, result, x):
        self.assertEqual((result.status, result.wrong, result.exit_status), ("fail", 1, 1))
        self.assertEqual(result.failures[0].bits, f"0x{x.view(np.uint32):08x}")
        self.assertEqual(result.tried, Domain("float32", result.stride).size)

    def test_one_step_past_the_bound_fails_and_the_last_step_inside_passes(self):
        inside, outside = tried_near(0.7), tried_near(-3.3)
        kernel = wrong_once(ops.exp, inside, edge_of_bound("exp", inside))
        kernel = wrong_once(kernel, outside, stepped(edge_of_bound("exp", outside), 1))
        result = jaxval.sweep("exp", kernel, dtype="float32", stride=STRIDE)
        self.assert_wrong_only_at(result, outside)
        self.assertLess(result.tally.judged, result.tried / 8)

    @parameterized.parameters(
        # A sign of zero, half a ULP below a power of two, a subnormal for zero, a NaN for a number.
        ("round", {-0.3: 0.0, 4.2: stepped(4.0, -1), 0.01: 1e-45, 1e20: np.nan}),
        # The largest float for an overflow, a number for a NaN.
        ("expm1", {200.0: np.finfo(np.float32).max, np.nan: 0.0}),
    )
    def test_each_lone_wrong_input_is_found(self, op, faults):
        kernel = getattr(ops, op)
        for near, value in faults.items():
            kernel = wrong_once(kernel, tried_near(near), value)
        result = jaxval.sweep(op, kernel, dtype="float32", stride=STRIDE)
        wanted = [f"0x{tried_near(near).view(np.uint32):08x}" for near in faults]
        self.assertCountEqual([point.bits for point in result.failures], wanted)

    def test_the_screen_changes_no_figure(self):
        screened, plain = (
            jaxval.sweep("log", dtype="float32", stride=STRIDE, screen=on) for on in (True, False)
        )
        self.assertTrue(screened.ok, screened)
        self.assertEqual(screened.worst, plain.worst)
        for figure in ("tried", "nearest", "flushed", "wrong"):
            self.assertEqual(getattr(screened.tally, figure), getattr(plain.tally, figure), figure)

    def test_a_screen_that_shares_the_kernels_fault_is_overruled(self):
        def faulty(x):
            return jnp.where((x > 2) & (x < 2.5), x, -x)

        with mock.patch.object(passes, "float64_function", return_value=faulty):
            result = jaxval.sweep("neg", faulty, dtype="float32", stride=STRIDE)
        self.assertEqual(result.status, "fail")

    def test_widespread_failure_is_counted_in_part(self):
        result = jaxval.sweep("abs", lambda x: x, dtype="int32", arrays="numpy", stride=STRIDE)
        self.assertIn("FAILED: at least", str(result))
        self.assertBetween(result.wrong, 1000, result.tried // 2)

    @absltest.skipUnless(HAS_TORCH, "needs PyTorch")
    def test_torch(self):
        import torch

        x = tried_near(-7.0)
        result = jaxval.sweep(
            "neg", lambda t: torch.where(t == float(x), t, -t), dtype="float32", stride=STRIDE
        )
        self.assert_wrong_only_at(result, x)

    def test_every_float32_on_a_gpu(self):
        if jax.default_backend() != "gpu":
            self.skipTest("needs a GPU")
        x = tried_near(0.7, 1)
        kernel = wrong_once(ops.exp, x, stepped(edge_of_bound("exp", x), 1))
        self.assert_wrong_only_at(jaxval.sweep("exp", kernel, dtype="float32"), x)
        for op in ("log", "sin", "round"):
            jaxval.sweep(op, dtype="float32").assert_ok()


class SmallDomainTest(parameterized.TestCase):
    @parameterized.parameters("float16", "bfloat16")
    def test_every_half_is_tried(self, dtype):
        seen = set()

        def kernel(x):
            seen.update(x.view(np.uint16).tolist())
            return np.sin(x.astype(np.float64)).astype(x.dtype)

        result = jaxval.sweep("sin", kernel, dtype=dtype)
        result.assert_ok()
        self.assertEqual((len(seen), result.tried), (65536, 65536))
        self.assertBetween(result.worst.error, 0.49, 0.51)

    def test_flushing_is_reported_or_refused(self):
        def kernel(x):
            return np.where(np.abs(x) < 2.0**-126, 0 * -x, -x).astype(x.dtype)

        result = jaxval.sweep("neg", kernel, dtype="bfloat16")
        self.assertEqual(
            (result.status, result.tally.flushed, result.worst.error), ("pass", 254, 0)
        )
        self.assertEqual(
            jaxval.sweep("neg", kernel, dtype="bfloat16", subnormals="keep").wrong, 254
        )

    def test_one_wrong_code_is_found(self):
        def kernel(x, *, out_qinfo):
            right = reference.exp(x, out_qinfo=out_qinfo).values
            return QArray(np.where(x.values == -77, right ^ 4, right), out_qinfo)

        jaxval.sweep("exp", dtype="qasymm8").assert_ok()
        result = jaxval.sweep("exp", kernel, dtype="qasymm8_signed", qinfo=QuantInfo(0.02, 3))
        self.assertEqual((result.tried, [p.input for p in result.failures]), (256, [-77]))

    def test_special_values_are_tried_whatever_the_stride(self):
        result = jaxval.sweep(
            "abs", lambda x: np.where(x < 0, -x, x), dtype="float32", stride=99991
        )
        self.assertEqual([point.bits for point in result.failures], ["0x80000000"])

    def test_attributes_are_pinned(self):
        def kernel(x):
            return np.maximum(x, x.dtype.type(0))

        self.assertTrue(jaxval.sweep("activation", kernel, dtype="float16", activation="relu"))
        self.assertFalse(jaxval.sweep("activation", kernel, dtype="float16", activation="relu6"))

    @parameterized.parameters(
        (lambda x: 1 / 0, "error", 1, "ZeroDivisionError"),
        (lambda x: x[1:], "fail", 1, "wrong shape"),
        (
            mock.Mock(spec=lambda x: x, side_effect=NotImplementedError("no")),
            "unsupported",
            2,
            "no",
        ),
    )
    def test_a_kernel_that_gives_no_output(self, kernel, status, exit_status, words):
        result = jaxval.sweep("neg", lambda x: kernel(x), dtype="float16", arrays="numpy")
        self.assertEqual((result.status, result.exit_status), (status, exit_status))
        self.assertIn(words, str(result))

    @parameterized.parameters(
        ("add", {}, "not an elementwise"),
        ("cumsum", {"axis": 0}, "not an elementwise"),
        ("reduce_mean", {"axes": (0,)}, "not an elementwise"),
        ("exp", {"stride": 0}, "stride"),
        ("exp", {"qinfo": QuantInfo(1.0)}, "qinfo is for quantized"),
    )
    def test_refusals(self, op, options, words):
        with self.assertRaisesRegex(jaxval.UsageError, words):
            jaxval.sweep(op, dtype="float32", **options)

    def test_command(self):
        path = Path(self.enter_context(tempfile.TemporaryDirectory()), "swept_kernel.py")
        path.write_text("import numpy as np\ndef exp(x): return np.minimum(np.exp(x), 999)\n")
        words = ["sweep", "exp", "--dtype", "float16"]
        right = CliRunner().invoke(app, words)
        wrong = CliRunner().invoke(app, [*words, "--kernel", f"{path}:exp"])
        self.assertEqual((right.exit_code, wrong.exit_code), (0, 1))
        self.assertRegex(right.output, r"worst error +0.5 ULP at")
        self.assertRegex(wrong.output, r"\| .*X")
        self.assertLessEqual(max(map(len, wrong.output.splitlines()[1:])), 80)


if __name__ == "__main__":
    absltest.main()
