"""Suites that are made of a model's layers."""

import json
import platform

import numpy as np
from absl.testing import absltest

import jaxval
from jaxval import reference
from jaxval.cases.generate import make_call
from jaxval.runner.model_layers import layers_in
from jaxval.runner.settings import settings_from_arguments
from tests import support
from tests.models import building
from tests.models.building import codes
from tests.models.test_onnx_layers import GROUP, group_constants

# The second and the third are the same layer.
MODEL = """(uint8[1,4,5,5] x) => (float[] y) {
    a = QLinearConv <pads=[1,1,1,1]> (x, s, z, w, sw, zw, t, u, b)
    c = QLinearConv <pads=[1,1,1,1]> (a, t, u, w, sw, zw, t, u, b)
    d = QLinearConv <pads=[1,1,1,1]> (c, t, u, w, sw, zw, t, u, b)
    e = DequantizeLinear(d, t, u)  y = Softsign(e)
}"""
CONSTANTS = {
    "s": 0.03,
    "z": np.uint8(3),
    "t": 0.05,
    "u": np.uint8(117),
    "zw": np.zeros(4, np.int8),
    "w": codes(4, 4, 3, 3, low=-60, high=60),
    "sw": np.float32([0.002, 0.003, 0.001, 0.004]),
    "b": codes(4, dtype=np.int32),
}


def right(x, w, bias=None, *, padding, out_qinfo):
    return reference.conv2d(x, w, bias, padding=padding, out_qinfo=out_qinfo)


def wrong_for_one_zero_point(x, w, bias=None, *, padding, out_qinfo):
    x = jaxval.QArray(x.values, jaxval.QuantInfo(x.qinfo.scale, x.qinfo.zero_point % 117))
    return right(x, w, bias, padding=padding, out_qinfo=out_qinfo)


@building.needs_onnx
class SuiteTest(support.TestCase):
    def setUp(self):
        self.path = building.onnx_file(self.folder(), MODEL, **CONSTANTS)

    def test_each_distinct_layer_gets_every_fill_under_its_own_quantization(self):
        report = jaxval.check("conv2d", right, model=self.path, arrays="numpy")
        report.assert_ok()
        operator, cases = jaxval.catalog.lookup("conv2d"), [each.case for each in report.results]
        fills = operator.fills_of("qasymm8", cases[0].program.shapes, operator.defaults)
        self.assertCountEqual([case.fill.name for case in cases], 2 * list(fills))
        for case in cases:
            x, w, _ = make_call(operator, case).inputs
            self.assertEqual(x.shape, (1, 5, 5, 4))  # the kernel names no layout
            self.assertIn(x.qinfo.zero_point, (3, 117))
            self.assertEqual(w.qinfo, jaxval.QuantInfo(CONSTANTS["sw"]))
            self.assertLessEqual(np.abs(w.values).max(), 60)
        self.assertIn("Softsign", str(report))

    def test_a_kernel_that_fails_only_under_the_models_quantization_is_found(self):
        report = jaxval.check("conv2d", wrong_for_one_zero_point, model=self.path, arrays="numpy")
        self.assertLen({failure.case.program for failure in report.failures}, 1)

    def test_a_target_also_gets_the_layers_that_it_makes_of_the_model(self):
        path = building.onnx_file(self.folder(), GROUP, **group_constants(zero_point=np.int8(-8)))
        plain, rewritten = (layers_in(path, {}, each).layers for each in (None, "onnxruntime"))
        self.assertEqual({each.dtype for each in plain if each.op == "conv2d"}, {"qasymm8_signed"})
        if platform.machine() == "x86_64":
            self.assertIn("qasymm8", [each.dtype for each in rewritten if each.op == "conv2d"])

    def test_a_kernel_needs_an_operator_unless_it_has_the_name_of_one(self):
        with self.assertRaisesRegex(jaxval.UsageError, "with --op: conv2d, dequantize"):
            settings_from_arguments(None, right, {"model": self.path})

    def test_an_export_is_judged_without_the_model(self):
        folder = self.path.parent / "cases"
        done = support.cli("export", folder, "--model", self.path, "--op", "dequantize")
        self.assertEqual(done.returncode, 0, done.stderr)
        self.path.unlink()
        for case in json.loads((folder / "manifest.json").read_text())["cases"]:
            steps = np.load(folder / case["inputs"][0]["file"]).astype(np.float32) - 117
            np.save(folder / case["outputs"][0]["file"], steps * np.float32(0.05))
        done = support.cli("judge", folder)
        self.assertEqual(done.returncode, 0, done.stdout)


if __name__ == "__main__":
    absltest.main()
