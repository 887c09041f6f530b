"""Right kernels for the block formats pass and faulty ones fail, wherever a case may travel."""

import dataclasses
import functools

import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import BlockInfo, QArray, catalog, reference
from jaxval.bounds.model import Model
from jaxval.cases.saved import SavedCase
from jaxval.core.call import Call
from jaxval.outside.manifest import Manifest, checksum
from jaxval.reproducer.script import recorded_script
from jaxval.verdict.judge import judge_alone
from tests import reproducers, runs, support
from tests.blocks import kernels

# Ragged, and with more than one block along each axis that has any.
SHAPES = {
    "quantize_blocks": lambda **attrs: ((9, 300),),
    "scaled_matmul": lambda format, **attrs: (
        *((5, 300), (130, 300)),
        *(
            (rows, -(-300 // kernels.FORMATS[format][1]))
            for rows in (5, 2 if format == "fp8_128x128" else 130)
        ),
    ),
    "weight_only_matmul": lambda bits, **attrs: ((5, 300), (9, 300 * bits // 8), (9, 3), (9, 3)),
}


def check(op, dtypes, pins, **options):
    kernel = functools.partial(getattr(kernels, op), **options)
    given = {"arrays": "numpy", "assume": "contiguous", "shapes": [SHAPES[op](**pins)]}
    return jaxval.check(op, kernel, dtypes=dtypes, **given, **pins)


class KernelTest(parameterized.TestCase):
    def assert_only_faults_fail(self, op, dtypes, pins, faults, **options):
        check(op, dtypes, pins, **options).assert_ok()
        for fault in faults:
            report = check(op, dtypes, pins, fault=fault, **options)
            self.assertEqual(report.verdict, "wrong", fault)
            self.assertEqual({r.reason for r in report.failures}, {"wrong values"}, fault)

    @parameterized.parameters(
        ("mxfp8_e4m3", "floor", "bfloat16", ["wrong rule", "no saturation", "ties toward zero"]),
        ("mxfp8_e5m2", "rceil", "float16", ["wrong rule", "signed maximum"]),
        ("mxfp4", "floor", "float32", ["ties toward zero", "last partial block dropped"]),
        ("nvfp4", "floor", "bfloat16", ["unrounded scale", "ties toward zero"]),
        ("fp8_1x128", "floor", "float32", ["no floor", "neighbouring scale"]),
    )
    def test_quantizers(self, format, rule, dtype, faults):
        pins = {"format": format, "rule": rule}
        self.assert_only_faults_fail("quantize_blocks", dtype, pins, faults)

    @parameterized.parameters(
        ("mxfp8_e5m2", "float32", ["subnormal codes flushed", "float16 scales"]),
        ("nvfp4", "bfloat16", ["neighbouring scale", "last partial block dropped"]),
        ("fp8_128x128", "float32", ["first rows' scale"]),
    )
    def test_scaled_products(self, format, to, faults):
        self.assert_only_faults_fail("scaled_matmul", None, {"format": format, "to": to}, faults)

    @parameterized.parameters(
        (4, "bfloat16", "fused multiply-add", ["nibble order", "zero point off by one"]),
        (8, "float32", "zero points last", ["last partial group"]),
        (2, "float16", "", ["zero point ignored"]),
    )
    def test_grouped_weights(self, bits, dtype, way, faults):
        pins = {"bits": bits, "group_size": 128}
        self.assert_only_faults_fail("weight_only_matmul", dtype, pins, faults, way=way)

    def test_a_quantizer_may_return_a_qarray_or_bit_patterns(self):
        x = np.linspace(-3, 9, 80, dtype=np.float32)
        right, other = (reference.quantize_blocks(y, format="mxfp4") for y in (x, x * 1.1))
        for codes, status in (right, "pass"), (other, "fail"):
            for output in codes, (codes.values.view("u1"), codes.qinfo.scale.view("u1")):
                self.assertEqual(
                    jaxval.compare("quantize_blocks", output, x, format="mxfp4").status, status
                )

    @parameterized.parameters({"tensor_scale": None}, {"zero_point": 1}, {"block": 17})
    def test_all_of_a_returned_quantization_counts(self, **change):
        x, attrs = np.linspace(-3, 9, 80, dtype="f4"), {"format": "nvfp4", "tensor_scale": 0.3}
        right = reference.quantize_blocks(x, **attrs)
        self.assertTrue(jaxval.compare("quantize_blocks", right, x, **attrs).ok)
        wrong = QArray(right.values, dataclasses.replace(right.qinfo, **change))
        self.assertEqual(jaxval.compare("quantize_blocks", wrong, x, **attrs).reason, "wrong qinfo")

    @parameterized.parameters("int4", "float8_e5m2", "float4_e2m1fn")
    def test_conversions_under_given_scales(self, to):
        x, qinfo = np.arange(-20, 20, dtype=np.float32) / 4, BlockInfo([0.5, 0.25, 2], block=16)
        right, off = (reference.quantize(y, out_qinfo=qinfo, to=to) for y in (x, x * 0.999))
        for codes, status in (right, "pass"), (off, "fail"):
            real = np.float32(reference.dequantize(codes))
            quantized = jaxval.compare("quantize", codes, x, out_qinfo=qinfo, to=to)
            self.assertEqual(quantized.status, status)
            self.assertEqual(jaxval.compare("dequantize", real, right).status, status)

    @support.needs_torch
    def test_pytorch_gets_a_byte_for_each_float4(self):
        import torch

        table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

        def real(codes, scale):
            values = table[(codes & 7).long()] * (1 - (codes >> 3).float() * 2)
            return values * scale.float().repeat_interleave(32, 1)[:, : codes.shape[1]]

        def kernel(a, b, a_scale, b_scale):
            return real(a, a_scale) @ real(b, b_scale).T

        shapes = [((3, 40), (5, 40), (3, 2), (5, 2))]
        jaxval.check(
            "scaled_matmul", kernel, arrays="torch", format="mxfp4", shapes=shapes
        ).assert_ok()


class FilesTest(reproducers.TestCase):
    def test_a_failure_is_shrunk_saved_and_reproduced(self):
        kernel = functools.partial(kernels.quantize_blocks, fault="ties toward zero")
        pins, shapes = {"format": "mxfp4", "rule": "floor"}, (((9, 300),),)
        _, saved = reproducers.first_failure(
            ops=("quantize_blocks",), kernel=kernel, arrays="numpy", pins=pins, shapes=shapes
        )
        self.assertLessEqual(saved.call.elements, 64)
        self.assert_shows_wrong_values(saved.reproducer, reproducers.IMPORTED, folder=support.ROOT)
        saved.save(path := self.folder() / "case.npz")
        replay = ["replay", path, "--kernel", "tests.blocks.kernels:quantize_blocks"]
        self.assertEqual(runs.in_process(*replay)[0], 0)

    def test_a_product_of_qarrays_is_saved_and_reproduced(self):
        x, operator = np.linspace(-3, 9, 80, dtype=np.float32), catalog.lookup("matmul")
        codes = reference.quantize_blocks(x, format="nvfp4", tensor_scale=0.3)
        call, output = operator.bind((codes, codes), {}), np.array(x @ x)
        result = judge_alone(operator, call, output, Model())
        SavedCase(result, call, (output,), Model(), None, "numpy").save(path := self.folder() / "a")
        saved = SavedCase.load(path)
        self.assertIsInstance(saved.call.lead, QArray)
        self.assertEqual(judge_alone(operator, saved.call, output, Model()), result)
        self.assert_shows_wrong_values(recorded_script(operator, saved), reproducers.RECORDED)

    def test_an_export_is_judged(self):
        folder = self.folder() / "cases"
        pins = ["--pin", "format=nvfp4", "--pin", "to=float32", "--shape", "3x20,5x20,3x2,5x2"]
        self.assertEqual(
            runs.in_process("export", "--op", "scaled_matmul", *pins, "--out", folder)[0], 0
        )
        words = (folder / "cases.txt").read_text().split()
        self.assertContainsSubset(["format=1", "block_format=nvfp4"], words)
        self.assertNotIn("format=nvfp4", words)
        manifest = Manifest.load(folder)
        for fault, status in ("", 0), ("neighbouring scale", 1):
            for entry in manifest.entries.values():
                y = kernels.scaled_matmul(*manifest.call(entry).inputs, format="nvfp4", fault=fault)
                np.save(folder / entry.outputs[0], y)
            found, text = runs.in_process("judge", folder, "--out", self.folder() / "run")
            self.assertEqual(found, status, text)

    def test_a_cast_that_was_exported_before_saturate_keeps_its_checksum(self):
        x = np.ones(3, np.float32)
        call = catalog.lookup("cast").bind((x,), {"to": "float16"})
        self.assertEqual(checksum(call), checksum(Call((x,), {"to": "float16"})))
        self.assertNotEqual(checksum(call), checksum(call.with_attrs(saturate=False)))


if __name__ == "__main__":
    absltest.main()
