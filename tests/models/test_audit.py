"""`jaxval audit MODEL`, from the file to the report."""

import json
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval.runner import model_process
from jaxval.targets.sessions import USUAL
from tests import support
from tests.models import building
from tests.models.building import LiteRtModel, codes, normal
from tests.models.test_onnx_layers import GROUP, group_constants

FLOATS = """(float[batch,3,8,8] x) => (float[] y) {
    [first] a = Conv(x, w)  [relu] b = Relu(a)  [second] c = Conv(b, v)
    [flat] d = Flatten(c)  [last] y = Softmax(d)
}"""
WEIGHTS = {"w": normal(16, 3, 3, 3), "v": normal(4, 16, 1, 1) / 9}
# With this bias, the sum of the second channel leaves int32 on any CPU.
WRAPPING = """(uint8[1,4,6,6] x) => (uint8[] y) {
    ["/pool"] p = MaxPool <kernel_shape=[2,2]> (x)
    ["/block/<conv>"] c = QLinearConv(p, s, z, w, sw, zw, t, u, b)
    ["/flat"] y = Flatten(c)
}"""
WRAPPING_CONSTANTS = {
    "s": 0.03,
    "z": np.uint8(0),
    "t": 0.05,
    "u": np.uint8(128),
    "zw": np.int8([0, 0]),
    "w": -codes(2, 4, 3, 3, low=1, high=60),
    "sw": np.float32([5e-4, 2e-8]),
    "b": np.int32([0, 9 - 2**31]),
}
LEGITIMATE = {
    "hand_on_float16_in_float32": (
        "(float16[4,16] x) => (float16[] y) { a = Mul(x, c)  b = Add(a, c)  y = Mul(b, a) }",
        {"c": normal(16).astype(np.float16)},
    ),
    "round_the_input_of_quantized_weights": (
        "(float[4,64] x) => (float[] y) { d = DequantizeLinear(w, s)  y = MatMul(x, d) }",
        {"w": codes(64, 16), "s": np.abs(normal(16)) / 100},
    ),
    "take_the_mean_of_centered_values": (
        "(float[9,64] x) => (float[] y) {"
        " m = ReduceMean(x, a)  c = Sub(x, m)  y = ReduceMean(c, a) }",
        {"a": np.int64([1])},
    ),
    "round_a_float_bias": (
        GROUP.replace("DequantizeLinear <axis=0> (b, sb)", "Identity(b)"),
        group_constants() | {"b": normal(6), "t": 0.01},
    ),
}


def spoiling(key_ends, only_rewritten=False):
    """The runtime is 1% off in the tensors whose keys end so."""
    begun = model_process.ModelProcess.begun

    def spoiled(process, model, values, level=USUAL, rewrites=False):
        ran = begun(process, model, values, level, rewrites)()
        if level != USUAL or rewrites or not only_rewritten:
            ran.values.update({k: y * 1.01 for k, y in ran.values.items() if k.endswith(key_ends)})
        return lambda: ran

    return mock.patch.object(model_process.ModelProcess, "begun", spoiled)


def rewriting_to(mistaken):
    """The runtime makes another model of the untouched one."""
    begun = model_process.ModelProcess.begun

    def with_mistake(process, model, values, level=USUAL, rewrites=False):
        model = model._replace(data=mistaken.SerializeToString()) if rewrites else model
        return begun(process, model, values, level, rewrites)

    return mock.patch.object(model_process.ModelProcess, "begun", with_mistake)


@building.needs_onnx
class OnnxAuditTest(support.TestCase):
    def test_a_right_model_is_ok_and_each_node_has_a_result(self):
        x = normal(2, 3, 8, 8).astype(np.float64)
        report = jaxval.audit(building.onnx_file(self.folder(), FLOATS, **WEIGHTS), x)
        report.assert_ok()
        names = [result.source.split()[0] for result in report.results]
        self.assertEqual(names, ["first", "relu", "second", "flat", "last"])
        self.assertEqual(report.output["y"].shape, (2, 144))
        self.assertIn("The untouched model", str(report))

    def test_the_first_wrong_node_is_named_with_a_cause_and_a_reproducer(self):
        folder = self.folder()
        path, out = building.onnx_file(folder, WRAPPING, **WRAPPING_CONSTANTS), folder / "out"
        np.save(folder / "x.npy", codes(1, 4, 6, 6, low=0, high=255, dtype=np.uint8))
        done = support.cli("audit", path, "--input", f"x={folder / 'x.npy'}", "--out", out)
        self.assertEqual(done.returncode, 1, done.stdout + done.stderr)
        self.assertIn("The first is at /block/<conv> (QLinearConv, node 1)", done.stdout)
        (failure,) = jaxval.Report.load(out).failures
        self.assertEqual(failure.cause, "the int32 sum wraps around")
        page = (out / "report.html").read_text()
        self.assertEqual(page.count("<rect"), 3)
        self.assertNotIn("<conv>", page)
        (script,), (case,) = (out / "reproducers").iterdir(), (out / "failures").iterdir()
        self.assertNotIn("jaxval", script.read_text())
        again = support.python(script, folder / "node.onnx")
        self.assertEqual(again.returncode, 1, again.stderr)
        self.assertIn(f"{failure.mismatch.wrong} of {failure.mismatch.size} ", again.stdout)
        self.assertIn(b"QLinearConv", (folder / "node.onnx").read_bytes())
        self.assertIn("wraps around", support.cli("replay", case).stdout)

    def test_a_fault_that_only_the_untouched_model_has_is_found(self):
        path = building.onnx_file(self.folder(), FLOATS, **WEIGHTS)
        with spoiling("y", only_rewritten=True):
            report = jaxval.audit(path)
        (failure,) = report.failures
        self.assertStartsWith(failure.source, "last")
        self.assertIn("in the untouched model", failure.message)
        self.assertIn("output from last departs in 144 of 144", report.header["departure"])

    def test_a_mistake_in_a_fusion_is_found_although_every_kernel_is_right(self):
        graph = "(float[4,16] x) => (float[] y) { [mul] a = MatMul(x, w)  [add] y = Add(a, b) }"
        path = building.onnx_file(self.folder(), graph, w=normal(16, 8), b=normal(8))
        mistaken = building.onnx_model(graph, w=normal(16, 8), b=normal(8) * np.float32(1.001))
        with rewriting_to(mistaken):
            (failure,) = jaxval.audit(path).failures
        self.assertIn("where mul and add are merged", failure.message)

    def test_a_gross_departure_that_cannot_be_judged_is_not_ok(self):
        path = building.onnx_file(self.folder(), GROUP, **(constants := group_constants()))
        with rewriting_to(building.onnx_model(GROUP, **constants | {"w": -constants["w"]})):
            report = jaxval.audit(path)
        self.assertFalse(report.ok)
        self.assertIn("departs", str(report))

    @parameterized.parameters(*LEGITIMATE)
    def test_what_a_runtime_may_do_to_a_model_is_no_fault(self, name):
        graph, constants = LEGITIMATE[name]
        jaxval.audit(building.onnx_file(self.folder(), graph, 21, **constants)).assert_ok()

    def test_a_wrong_node_that_is_no_operator_of_the_catalogue_is_saved_with_its_bound(self):
        graph, folder = "(float[2,9] x) => (float[] y) { y = Softsign(x) }", self.folder()
        with spoiling("y"):
            jaxval.audit(building.onnx_file(folder, graph)).save(folder / "out")
        (case,) = (folder / "out" / "failures").iterdir()
        self.assertIn("18 of 18 elements are wrong", support.cli("replay", case).stdout)

    def test_groups_count_the_nodes_that_they_hold(self):
        report = jaxval.audit(building.onnx_file(self.folder(), GROUP, **group_constants()))
        report.assert_ok()
        self.assertEqual(report.judged.total(), 11)

    def test_a_node_that_cannot_be_judged_is_listed(self):
        graph = "(float[3,3] x) => (float[] y) { a = Exp(x)  [odd] y = Det(a) }"
        report = jaxval.audit(building.onnx_file(self.folder(), graph))
        self.assertEqual((report.verdict, report.skipped), ("unjudged", ["Det, at odd"]))

    def test_a_node_that_gives_only_nan_is_not_judged(self):
        graph = "(float[3,9] x) => (float[] y) { a = Sqrt(x)  [sum] y = ReduceSum(a) }"
        self.assertRegex(
            jaxval.audit(building.onnx_file(self.folder(), graph)).skipped[0], "NaN.*sum"
        )

    def test_a_model_that_the_runtime_refuses_is_an_error_in_its_words(self):
        graph = "(float[3] x) => (float[] y) { y = com.microsoft.Unheard(x) }"
        with self.assertRaisesRegex(jaxval.UsageError, "cannot run the model.*Unheard"):
            jaxval.audit(building.onnx_file(self.folder(), graph))


@building.needs_litert
class LiteRtAuditTest(support.TestCase):
    def test_the_nodes_around_a_custom_operator_are_judged(self):
        model = LiteRtModel()
        x = model.node("RELU", [model.input((2, 8))], model.tensor((2, 8)))
        x = model.node("Mine", [x], model.tensor((3, 8), name="mine"))
        model.node("ABS", [x], model.tensor((3, 8)))
        report = jaxval.audit(model.saved(self.folder()))
        self.assertEqual([result.status for result in report.results], ["pass", "pass"])
        self.assertEqual(report.skipped, ["the custom operator Mine, at mine"])
        self.assertFalse(report.ok)

    def test_a_real_deviation_gets_a_reproducer_of_one_node(self):
        folder, model, quantized = self.folder(), LiteRtModel(), (np.int8, (1.0, 0))
        x = model.node("RELU", [model.input((1, 6), *quantized)], model.tensor((1, 6), *quantized))
        model.node("MEAN", [x, [1]], model.tensor((1,), *quantized, name="mean"), "Reducer")
        x = np.int8([[1, 1, 0, 0, 0, 0]])
        jaxval.audit(model.saved(folder), x, target="litert").save(folder / "out")
        lines = (folder / "out" / "results.jsonl").read_text().splitlines()
        self.assertEqual([json.loads(line)["status"] for line in lines], ["pass", "fail"])
        (script,) = (folder / "out" / "reproducers").iterdir()
        self.assertIn("1 of 1 elements are wrong", support.python(script).stdout)


if __name__ == "__main__":
    absltest.main()
