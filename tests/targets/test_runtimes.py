"""LiteRT and ONNX Runtime as targets."""

import shlex
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from benchmarks.runtimes import uses_runtime
from jaxval import QArray, QuantInfo
from jaxval.api.checking import run_to_report
from jaxval.cases.generate import make_call
from jaxval.core.errors import UsageError
from jaxval.runner.settings import Settings
from jaxval.targets import runtimes
from tests import support

LAYERS = ("conv2d", "fully_connected", "pool2d", "reduce_mean", "add", "mul")
# What the runtimes get wrong in these operators: docs/deviations.md has the particulars.
NOT_FINITE = (
    *("infinite", "nan", "skipped_nan", "special", "special_weights"),
    *("limits", "pairs", "binades"),
)


def is_deviation(target, result):
    attrs = dict(result.case.program.attrs)
    if result.dtype == "float32":
        return result.case.fill.name in NOT_FINITE
    if target == "onnxruntime":
        return attrs.get("ceil_mode") and attrs.get("exclude_padding") is False
    return result.op == "reduce_mean"


class TargetTest(support.TestCase):
    def runtime(self, target):
        if not uses_runtime(target):
            self.skipTest(f"{target} is not installed, or this is a run for the GPU")
        return runtimes.load_runtime(target)

    @parameterized.parameters(*runtimes.TARGETS)
    def test_a_sample_of_the_suite_shows_only_the_known_deviations(self, target):
        self.runtime(target)
        samples = (Settings(target=target, ops=(op,), shard=(1, 3)) for op in LAYERS)
        # Without VNNI, ONNX Runtime's products of signed weights saturate at 16 bits.
        results = [
            result
            for settings in samples
            for result in run_to_report(settings).results
            if target != "onnxruntime" or result.op not in LAYERS[:2] or result.dtype == "float32"
        ]
        self.assertEmpty([r.id for r in results if r.failed and not is_deviation(target, r)])
        self.assertCountEqual({r.op for r in results if r.status == "pass"}, LAYERS)
        if target in ("litert", "onnxruntime"):
            self.assertEmpty([r.id for r in results if target in r.refuted])
            self.assertGreater(sum(target in r.arithmetics for r in results), 100)

    @parameterized.parameters("litert", "onnxruntime")
    def test_every_other_operator_has_a_working_model(self, target):
        ops = tuple(op for op in self.runtime(target).builders if op not in LAYERS)
        for op in ops:
            dtypes = self.runtime(target).dtypes(op)[:1]
            settings = Settings(target=target, ops=(op,), dtypes=dtypes, shard=(1, 6))
            statuses = {result.status for result in run_to_report(settings).results}
            self.assertIn("pass", statuses, op)
            self.assertNotIn("error", statuses, op)

    def test_check_takes_a_target(self):
        self.runtime("onnxruntime")
        report = jaxval.check("mul", target="onnxruntime", dtypes="qasymm8", workers=1)
        report.assert_ok()
        self.assertEqual(report.arithmetics, ("onnxruntime",))
        self.assertRegex(str(report), r"^onnxruntime on .*\n.*onnxruntime \d")

    def test_a_pinned_arithmetic_selects_the_operators_that_have_it(self):
        self.runtime("litert")
        settings = Settings(target="litert", pins={"arithmetic": "litert"})
        chosen = [name for name, op in settings.operators().items() if settings.scopes(op)]
        self.assertCountEqual(chosen, LAYERS)

    def test_a_failure_replays_with_the_command_that_is_printed(self):
        self.runtime("litert")
        options = shlex.split("--target litert --op add --dtype float32 --shard 1/4 --workers 1")
        ran = support.cli("run", *options, "--out", self.folder() / "run")
        self.assertEqual(ran.returncode, 1, ran.stderr)
        self.assertIn("infinities are clamped", ran.stdout)
        command = ran.stdout.split("replay: jaxval ")[1].splitlines()[0]
        replayed = support.cli(*shlex.split(command))
        self.assertEqual(replayed.returncode, 1, replayed.stderr)
        self.assertIn("3.40282347e+38", replayed.stdout)

    def test_an_abort_costs_one_case(self):
        self.runtime("litert")
        out = QuantInfo(1.2e-7)
        settings = Settings(
            target="litert",
            ops=("add",),
            dtypes=("qasymm8",),
            pins={"out_qinfo": out},
            shard=(1, 30),
            workers=1,
        )
        results = run_to_report(settings, isolate=True).results
        calls = {r.id: make_call(settings.operators()["add"], r.case) for r in results}
        too_fine = [
            r.id
            for r in results
            if max(x.qinfo.scale for x in calls[r.id].inputs) >= 2**19 * out.scale
            and r.status != "unsupported"
        ]
        self.assertBetween(len(too_fine), 1, len(results) - 1)
        self.assertEqual([r.id for r in results if r.reason == "crash"], too_fine)

    @parameterized.parameters(
        ("litert", "softmax", np.float32, {}, "no softmax"),
        ("litert", "exp", np.float16, {}, "float16"),
        ("litert", "pool2d", np.float32, {"dilation": (2, 2)}, "dilation"),
        ("litert", "pool2d", np.float32, {"padding": ((1, 0), (0, 0))}, "SAME"),
        ("litert", "pool2d", np.int8, {"out_qinfo": QuantInfo(2.0)}, "out_qinfo"),
        ("litert", "pool2d", np.int8, {"kind": "l2"}, "refuses"),
        ("litert-xnnpack", "pool2d", np.int8, {}, "XNNPACK"),
        (
            "onnxruntime",
            "reduce_mean",
            np.int8,
            {"axes": (1,), "out_qinfo": QuantInfo(1e-9)},
            "range",
        ),
        ("onnxruntime", "add", np.int8, {"out_qinfo": QuantInfo(1.0, 200)}, "zero point"),
    )
    def test_what_a_runtime_lacks_is_unsupported(self, target, op, storage, attrs, message):
        x = np.ones((1, 4, 4, 1), storage)
        x = QArray(x, QuantInfo(1.0)) if storage == np.int8 else x
        attrs = ({"kind": "avg", "window": (2, 2)} if op == "pool2d" else {}) | attrs
        with self.assertRaisesRegex(NotImplementedError, message):
            getattr(self.runtime(target), op)(*[x] * (1 + (op == "add")), **attrs)

    @parameterized.parameters(
        ({"target": "litert", "kernel": np.add}, "own kernels"),
        ({"target": "litert", "device": "gpu"}, "cpu only"),
        ({"target": "litert", "arrays": "torch"}, "numpy arrays only"),
        ({"target": "LiteRT"}, "Did you mean 'litert'"),
    )
    def test_bad_usage(self, keywords, message):
        self.runtime("litert")
        with self.assertRaisesRegex(UsageError, message):
            jaxval.check("add", **keywords)

    @parameterized.parameters(("litert-xnnpack", "litert"), ("onnxruntime", "onnxruntime"))
    def test_a_missing_runtime_names_its_extra(self, target, extra):
        with (
            mock.patch.object(runtimes, "find_spec", return_value=None),
            self.assertRaisesRegex(UsageError, rf"pip install 'jaxval\[{extra}\]'"),
        ):
            jaxval.check("add", target=target)


if __name__ == "__main__":
    absltest.main()
