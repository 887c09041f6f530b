"""`arithmetic="single-rounding"` against TOSA's reference model. It takes another recording too."""

import sys

import numpy as np
from absl.testing import absltest, parameterized
from numpy.testing import assert_array_equal

import jaxval
from jaxval import QArray, QuantInfo, ops, quant, reference
from tests import support

RECORDING = support.ROOT / "tests" / "data" / "tosa" / "recording.npz"
NAME = "single-rounding"


def recorded(op, bits):
    with np.load(RECORDING) as arrays:
        prefix = f"{op}.{bits}."
        return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def call_of(op, case):
    x, w = (QArray(case[n], QuantInfo(case[f"{n}_scale"], case[f"{n}_zero"])) for n in "xw")
    attrs = {"out_qinfo": QuantInfo(case["out_scale"], case["out_zero"])}
    if op == "conv2d":
        attrs["padding"] = (1, 1), (1, 1)
    if op == "fully_connected":
        w = QArray(w.values[0, 0].T, w.qinfo)
    return (x, w, *([case["bias"]] if "bias" in case else [])), attrs


class TosaTest(parameterized.TestCase):
    @parameterized.parameters(8, 16)
    def test_requantize(self, bits):
        case = recorded("requantize", bits)
        arguments = case["x"], case["multiplier"], case["out_zero"], case["y"].dtype
        assert_array_equal(quant.requantize(*arguments, arithmetic=NAME), case["y"])
        self.assertTrue((quant.requantize(*arguments, arithmetic="litert") != case["y"]).any())

    @parameterized.product(op=["conv2d", "fully_connected", "add", "mul"], bits=[8, 16])
    def test_operator(self, op, bits):
        case = recorded(op, bits)
        inputs, attrs = call_of(op, case)
        for side in (ops, reference):
            assert_array_equal(
                getattr(side, op)(*inputs, **attrs, arithmetic=NAME).values, case["y"]
            )
        result = jaxval.compare(op, case["y"], *inputs, **attrs)
        self.assertEqual(result.status, "pass")
        self.assertIn(NAME, result.arithmetics)
        # A 48-bit sum is rounded once in either build.
        self.assertEqual("litert" in result.arithmetics, (op, bits) == ("conv2d", 16))


class EdgesTest(absltest.TestCase):
    def test_ties_go_up_and_any_multiplier_will_do(self):
        x = QArray(np.int8([[1], [-1], [2], [-2], [-6], [0]]), QuantInfo(1.0))
        w = QArray(np.int8([[1]]), QuantInfo(1.0))
        for scale, wanted in (
            (4.0, [0, 0, 1, 0, -1, 0]),
            (2.0**60, [0] * 6),
            (2.0**-60, [127, -128, 127, -128, -128, 0]),
        ):
            for side in (ops, reference):
                y = side.fully_connected(x, w, out_qinfo=QuantInfo(scale), arithmetic=NAME)
                self.assertEqual(np.ravel(y.values).tolist(), wanted)

    def test_it_fuses_only_clamps(self):
        x = QArray(np.int8([[-3]]), QuantInfo(1.0))
        y = reference.fully_connected(x, x, activation="relu6", arithmetic=NAME)
        self.assertEqual(y.values.item(), 6)
        with self.assertRaisesRegex(jaxval.UsageError, "no fused activation 'tanh'"):
            reference.fully_connected(x, x, activation="tanh", arithmetic=NAME)


if __name__ == "__main__":
    if sys.argv[-1].endswith(".npz"):
        RECORDING = sys.argv.pop()
    absltest.main()
