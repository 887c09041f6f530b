"""The `litert` and `onnxruntime` arithmetics, and the naming of those that a kernel matches."""

import functools

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from benchmarks import runtimes as benchmark
from jaxval import QArray, QuantInfo, ops, quant, reference
from jaxval.catalog.arithmetics import RUNTIME_ARITHMETICS
from jaxval.core.errors import UsageError
from jaxval.report.report import Report
from jaxval.targets.runtimes import load_runtime
from tests import support


def codes(values, scale=1.0, zero_point=0, shape=None):
    array = np.int8(values)
    return QArray(array.reshape(shape or array.shape), QuantInfo(scale, zero_point))


def row(values, **qinfo):
    return codes(values, shape=(1, 1, -1, 1), **qinfo)


PAIRS = {"kind": "avg", "window": (1, 2), "stride": (1, 2)}
# Each is worked out from the formulas in docs/runtimes.md, with the codes under both arithmetics.
WORKED = {
    "conv2d_rounds_twice": (
        "conv2d",
        (row([1, -1, 2, -2, 6]), row([1])),
        {"out_qinfo": QuantInfo(4.0)},
        ([1, 0, 1, -1, 2], [0, 0, 0, 0, 2]),
    ),
    "layer_rounds_once": (
        "fully_connected",
        (codes([[1], [2], [-2]]), codes([[1]])),
        {"out_qinfo": QuantInfo(4.0)},
        ([0, 1, -1], [0, 0, 0]),
    ),
    "layer_keeps_the_error_of_its_float64_multiplier": (
        "fully_connected",
        (codes([[49], [-49]]), codes([[1]])),
        {"out_qinfo": QuantInfo(98.0)},
        ([0, 0], [0, 0]),
    ),
    "pool_ties_ignore_the_zero_point": (
        "pool2d",
        (row([0, 1, -1, 0, 1, 2], zero_point=5),),
        PAIRS,
        ([1, -1, 2], [0, 0, 2]),
    ),
    "pool_over_the_image_adds_the_zero_point_last": (
        "pool2d",
        (row([0, 1], zero_point=5),),
        PAIRS,
        ([1], [1]),
    ),
    "mean_of_a_third": ("reduce_mean", (codes([1, 1, 0, 0, 0, 0]),), {"axes": (0,)}, ([1], [0])),
    "add": (
        "add",
        (codes([1, -1, 3]), codes([0, 0, 0])),
        {"out_qinfo": QuantInfo(2.0, 1)},
        ([2, 0, 3], [2, 0, 2]),
    ),
    "mul": (
        "mul",
        (codes([1, -1, 3]), codes([1, 1, 1])),
        {"out_qinfo": QuantInfo(2.0, 1)},
        ([2, 1, 3], [2, 0, 2]),
    ),
}


class CodesTest(parameterized.TestCase):
    @parameterized.named_parameters((name, *case) for name, case in WORKED.items())
    def test_worked_examples(self, op, inputs, attrs, expected):
        for arithmetic, wanted in zip(RUNTIME_ARITHMETICS, expected):
            runtime = [load_runtime(arithmetic)] if benchmark.uses_runtime(arithmetic) else []
            for side in (ops, reference, *runtime):
                output = getattr(side, op)(*inputs, **attrs, arithmetic=arithmetic)
                self.assertEqual(np.ravel(output.values).tolist(), wanted, (arithmetic, side))

    @parameterized.product(name=list(benchmark.LAYERS), arithmetic=RUNTIME_ARITHMETICS)
    def test_ops_reference_and_runtime_agree(self, name, arithmetic):
        counts = benchmark.count(name, arithmetic, 200_000, benchmark.uses_runtime(arithmetic))
        self.assertEqual((counts["ops"], counts["reference"]), (0, 0))
        if (arithmetic, name) != ("litert", "fully_connected"):
            self.assertGreater(counts["nearest"], 0, "the inputs tell no two schemes apart")

    @parameterized.product(name=("conv2d", "add"), arithmetic=RUNTIME_ARITHMETICS)
    def test_constant_scales_are_not_folded_into_other_codes(self, name, arithmetic):
        call = benchmark.draw(benchmark.LAYERS[name][0], arithmetic, np.int8, turn=1)
        qinfos = [getattr(x, "qinfo", None) for x in call.inputs]

        def layer(*arrays):
            inputs = (QArray(x, qinfo) if qinfo else x for x, qinfo in zip(arrays, qinfos))
            return getattr(ops, name)(*inputs, **call.attrs).values

        actual = jax.jit(layer)(*(getattr(x, "values", x) for x in call.inputs))
        expected = getattr(reference, name)(*call.inputs, **call.attrs)
        np.testing.assert_array_equal(actual, expected.values)

    @parameterized.parameters(
        ("relu", [3, 3, 3, 12, 73]),
        ("relu6", [3, 3, 3, 12, 63]),
        ("lu_bounded_relu", [-7, -6, 3, 12, 13]),
    )
    def test_litert_clamps_to_the_activation(self, activation, expected):
        inputs = row([-70, -9, 0, 9, 70], scale=0.1), row([1])
        attrs = {"activation": activation, "out_qinfo": QuantInfo(0.1, 3), "arithmetic": "litert"}
        for side in (ops, reference):
            self.assertEqual(np.ravel(side.conv2d(*inputs, **attrs).values).tolist(), expected)

    def test_requantize(self):
        def requantized(accumulator, multiplier, arithmetic):
            return quant.requantize(
                np.int32(accumulator), multiplier, 10, arithmetic=arithmetic
            ).tolist()

        self.assertEqual(requantized([1, -2, 2, 6], 0.25, "litert"), [11, 9, 11, 12])
        self.assertEqual(requantized([1, -2, 2, 6], 0.25, "onnxruntime"), [10, 10, 10, 12])
        # In float32 this multiplier is 1/2, and the other rounds up to the next power of two.
        self.assertEqual(requantized([1], 0.5 + 2**-28, "litert"), [11])
        self.assertEqual(requantized([-1], 0.5 + 2**-28, "litert"), [9])
        self.assertEqual(requantized([-1], 0.5 + 2**-28, "acl-2023"), [10])
        self.assertEqual(requantized([100], 1 - 2**-40, "litert"), [110])

    @parameterized.parameters(
        ("exp", 1, {"arithmetic": "litert"}, "unknown arithmetic"),
        ("sub", 2, {"arithmetic": "onnxruntime"}, "unknown arithmetic"),
        ("add", 2, {"arithmetic": "acl"}, "unknown arithmetic"),
        ("conv2d", 2, {"arithmetic": "litert", "activation": "gelu"}, "no fused activation"),
        ("conv2d", 2, {"arithmetic": "onnxruntime", "activation": "relu"}, "no fused activation"),
        ("pool2d", 1, PAIRS | {"arithmetic": "onnxruntime", "kind": "l2"}, "l2"),
        ("pool2d", 1, PAIRS | {"arithmetic": "litert", "dilation": (2, 1)}, "dilation"),
        ("pool2d", 1, PAIRS | {"arithmetic": "litert", "out_qinfo": QuantInfo(2.0)}, "out_qinfo"),
    )
    def test_what_a_runtime_lacks_is_refused(self, op, count, attrs, message):
        inputs = (row([1, 2]), row([1]))[:count]
        for side in (ops, reference):
            with self.assertRaisesRegex(UsageError, message):
                getattr(side, op)(*inputs, **attrs)


def mul_as(arithmetic, x, y, *, out_qinfo):
    return reference.mul(x, y, out_qinfo=out_qinfo, arithmetic=arithmetic)


class MatchingTest(support.TestCase):
    def checked(self, kernel, op="mul", **options):
        return jaxval.check(op, kernel, dtypes="qasymm8", arrays="numpy", **options)

    @parameterized.parameters(*RUNTIME_ARITHMETICS)
    def test_a_report_names_the_arithmetic(self, arithmetic):
        report = self.checked(functools.partial(mul_as, arithmetic))
        self.assertEqual(report.arithmetics, (arithmetic,))
        self.assertIn(f"mul (qasymm8) matches arithmetic {arithmetic} exactly", str(report))

    def test_one_case_refutes_an_arithmetic_in_any_order_and_after_saving(self):
        def kernel(x, y, *, out_qinfo):
            return mul_as(
                "onnxruntime" if x.values.size > 4000 else "litert", x, y, out_qinfo=out_qinfo
            )

        report, folder = self.checked(kernel), self.folder() / "run"
        report.save(folder)
        backward = Report(report.header, report.results[::-1], lambda failure: None)
        self.assertTrue(any("litert" in result.arithmetics for result in report.results))
        for each in (report, backward, Report.load(folder)):
            self.assertTrue(each.ok)
            self.assertEmpty(each.arithmetics)
            self.assertIn("matches no named arithmetic", str(each))

    def test_an_arithmetic_that_defines_only_some_cases_is_told_apart(self):
        def kernel(x, w, bias=None, *, activation, out_qinfo):
            attrs = {"activation": activation, "out_qinfo": out_qinfo}
            try:
                return reference.fully_connected(x, w, bias, arithmetic="onnxruntime", **attrs)
            except jaxval.UsageError:
                return reference.fully_connected(x, w, bias, **attrs)

        report = self.checked(kernel, "fully_connected")
        self.assertEmpty(report.arithmetics)
        self.assertRegex(str(report), r"onnxruntime exactly in the \d+ of \d+ cases")

    def test_compare_names_those_of_its_one_output(self):
        op, inputs, attrs, (twice, even) = WORKED["conv2d_rounds_twice"]
        for output, names in ((twice, ("acl-2023", "litert")), (even, ("onnxruntime",))):
            result = jaxval.compare(op, row(output).values, *inputs, **attrs)
            self.assertEqual(result.arithmetics, names)
            self.assertIn(f"matches arithmetic {', '.join(names)} exactly", str(result))


if __name__ == "__main__":
    absltest.main()
