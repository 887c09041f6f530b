"""Each probe must tell a program with a trait from one without it."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from typer.testing import CliRunner

import jaxval
from jaxval import probes
from jaxval.cli.app import app


def narrowed_matmul(bits):
    return lambda a, b: jnp.matmul(lax.reduce_precision(a, 8, bits - 1), b, precision="highest")


def on_host(function):
    """Runs NumPy where a probe would run the device, for traits that this device lacks."""
    with mock.patch.object(probes, "_run", lambda f, *inputs: np.asarray(f(*inputs))):
        return function()


def flushing_multiply(a, b):
    return np.where(np.abs(a * b) < np.finfo(a.dtype).tiny, 0, a * b)


def truncating_matmul(a, b):
    return (a.astype(np.float64) @ b.astype(np.float64) * (1 - 2.0**-20)).astype(np.float32)


class ProbeTest(parameterized.TestCase):
    @parameterized.parameters((24, "float32"), (11, "TF32"), (8, "bfloat16"))
    def test_operand_bits(self, bits, name):
        answer = probes.operand_bits(narrowed_matmul(bits), 8)
        self.assertEqual(answer, f"operands keep {bits} bits ({name})")

    @parameterized.parameters(
        (probes.subnormals, (np.multiply, "float32"), "kept"),
        (probes.subnormals, (flushing_multiply, "float32"), "^results are flushed"),
        (probes.fusion, (lambda a, b, c: a * b + c,), "two roundings"),
        (probes.fusion, (lambda a, b, c: a.astype(float) * b + c,), "fused"),
        (probes.rounding, (np.divide, np.divide, (99,), ()), "correctly rounded"),
        (probes.rounding, (lambda x, y: x * (1 / y), np.divide, (99,), (99,)), "up to 1 ULP"),
        (probes.round_trip, (lambda x, dtype: x, "float16"), "dropped"),
        (probes.round_trip, (probes._cast_and_back, "bfloat16"), "rounds to nearest"),
        (probes.accumulator, (lambda x: x.cumsum(1)[:, -1], "float16"), "rounded below"),
        (probes.accumulator, (lambda x: x.sum(1, np.float32), "bfloat16"), "in float32"),
        (probes.drift, (truncating_matmul,), "are truncated"),
        (probes.drift, (lambda a, b: np.float32(a.astype(float) @ b.astype(float)),), "not biased"),
        (probes.integer_products, (lambda a, b: np.int32(np.float32(a) @ np.float32(b)),), "wrong"),
        (probes.integer_products, (lambda a, b: np.int32(a) @ np.int32(b),), "exact"),
    )
    def test_traits(self, measure, arguments, answer):
        self.assertRegex(on_host(functools.partial(measure, *arguments)), answer)

    def test_a_missing_feature_gets_a_line(self):
        refusal = RuntimeError("UNIMPLEMENTED: no convolutions\nand more")
        with mock.patch.object(lax, "conv_general_dilated", side_effect=refusal):
            printed = CliRunner().invoke(app, ["probe", "--device", "cpu"])
        self.assertEqual(printed.exit_code, 0)
        self.assertRegex(
            printed.output, "int8 conv +not available: UNIMPLEMENTED: no convolutions\n"
        )
        self.assertRegex(printed.output, r"float32 matmul +operands keep 24 bits")
        self.assertEqual(printed.output.count("not available"), 3)

    def test_an_unknown_device_is_refused(self):
        with self.assertRaisesRegex(jaxval.UsageError, "unknown device"):
            jaxval.probe("tpu9")

    def test_gpu(self):
        if jax.default_backend() != "gpu":
            self.skipTest("needs a GPU")
        answers = jaxval.probe("gpu")
        self.assertStartsWith(answers["float32 matmul, highest"], "operands keep 24 bits")
        missing = {topic for topic, text in answers.items() if text.startswith("not available")}
        self.assertContainsSubset(missing, {"int8 conv"})


if __name__ == "__main__":
    absltest.main()
