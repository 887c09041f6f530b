"""quantize and dequantize with a scale and a zero point for each index of an axis."""

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import QArray, QuantInfo, ops, quant, reference
from jaxval.cases.saved import SavedCase
from tests import support

QINFO = QuantInfo([0.5, 2.0], [10, 250])


def parts(qinfo, ndim, axis):
    shape = np.where(np.arange(ndim) == axis % ndim, -1, 1)
    return (np.float32(x).reshape(shape) for x in (qinfo.scale, qinfo.zero_point))


def quantizer(axis_of=lambda axis: axis, zero_of=lambda zero: zero):
    def kernel(x, *, out_qinfo, axis):
        scale, zero = parts(out_qinfo, x.ndim, axis_of(axis))
        steps = np.nan_to_num(np.rint(np.float32(x) / scale))
        return np.asarray(np.clip(steps + zero_of(zero), 0, 255)).astype(np.uint8)

    return kernel


def dequantizer(axis_of=lambda axis: axis, zero_of=lambda zero: zero):
    def kernel(x, *, axis):
        scale, zero = parts(x.qinfo, x.ndim, axis_of(axis))
        return (np.float32(x.values) - zero_of(zero)) * scale

    return kernel


class PerAxisTest(support.TestCase):
    @parameterized.parameters((ops,), (reference,))
    def test_values(self, module):
        codes = module.quantize(np.float32([[1, -2], [4, 100]]), out_qinfo=QINFO, axis=0)
        self.assertEqual(codes.values.tolist(), [[12, 6], [252, 255]])
        self.assertEqual(module.dequantize(codes, axis=0).tolist(), [[1, -2], [4, 10]])

    def test_fake_quant_saturates_each_channel_on_its_own(self):
        x = np.float32([[1, -6], [4, 100]])
        self.assertEqual(quant.fake_quant(x, QINFO, axis=0).tolist(), [[1, -5], [4, 10]])
        gradient = jax.grad(lambda x: quant.fake_quant(x, QINFO, axis=0).sum())(x)
        self.assertEqual(gradient.tolist(), [[1, 0], [1, 0]])

    @parameterized.parameters(("quantize", quantizer), ("dequantize", dequantizer))
    @np.errstate(all="ignore")
    def test_right_kernels_pass_and_faulty_ones_fail(self, op, make):
        jaxval.check(op, make(), opt_in="per_channel").assert_ok()
        for fault in ({"axis_of": lambda axis: -1}, {"zero_of": lambda zero: zero.flat[0]}):
            self.assertTrue(jaxval.check(op, make(**fault)).ok)
            report = jaxval.check(op, make(**fault), opt_in="per_channel", shapes=[(5, 5)])
            first = next(result for result in report.failures if result.status == "fail")
            path = self.folder() / "case.npz"
            report.shrunk(first).save(path)
            call = SavedCase.load(path).call
            self.assertTrue(
                call.attrs.get("out_qinfo", getattr(call.lead, "qinfo", None)).per_channel
            )
            self.assertIn("wrong", str(report))

    def test_other_operators_refuse(self):
        x, w = (QArray(np.ones((2, 2), np.uint8), q) for q in (QuantInfo(1.0), QINFO))
        with self.assertRaisesRegex(jaxval.UsageError, "x must have a single scale"):
            reference.fully_connected(w, x)
        with self.assertRaisesRegex(jaxval.UsageError, "single scale"):
            reference.exp(x, out_qinfo=QINFO)

    @parameterized.parameters(
        (1.0, [1, 2]), ([1, 2], [1, 2, 3]), ([1, 2], [1, 1, 1]), (1.0, [3, 3])
    )
    def test_zero_points_go_with_scales(self, scale, zero_point):
        with self.assertRaisesRegex(jaxval.UsageError, "one for each scale"):
            QuantInfo(scale, zero_point)


if __name__ == "__main__":
    absltest.main()
