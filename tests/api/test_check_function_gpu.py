"""Kernels that only a GPU has. None may raise a false alarm, or be called wrong for rounding."""

import importlib.util
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from tests.function_corpus.attention import CAUSAL

EXAMPLE = Path(__file__).parents[2] / "examples" / "flash_attention.py"
SHAPE = (2, 256, 64)


def check(kernel, dtype, **options):
    x = jax.ShapeDtypeStruct(SHAPE, jnp.dtype(dtype))
    return jaxval.check_function(kernel, CAUSAL["cast"], x, x, x, device="gpu", **options)


def by_jax(implementation):
    @jax.jit
    def kernel(*inputs):
        heads_last = (x.swapaxes(0, 1)[None] for x in inputs)
        y = jax.nn.dot_product_attention(*heads_last, is_causal=True, implementation=implementation)
        return y[0].swapaxes(0, 1)

    return kernel


class GpuTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        if jax.default_backend() != "gpu":
            self.skipTest("needs a GPU")

    def torch_with_cuda(self):
        if not importlib.util.find_spec("torch"):
            self.skipTest("needs PyTorch")
        import torch

        if not torch.cuda.is_available():
            self.skipTest("needs PyTorch with CUDA")
        return torch

    @parameterized.parameters(
        "torch.matmul bfloat16",
        "F.linear bfloat16, split K",
        "torch.cumsum bfloat16",
        "scaled_dot_product_attention bfloat16, causal",
    )
    def test_a_production_kernel_is_ok_under_its_needs_and_its_faults_are_not(self, name):
        self.torch_with_cuda()
        from benchmarks.production import KERNELS

        entry = next(entry for entry in KERNELS if entry.name == name)
        needs = entry.check(entry.kernel).needs
        entry.check(entry.kernel, **needs).assert_ok()
        for faulty in entry.faults.values():
            self.assertEqual(entry.check(faulty, **needs).verdict, "wrong")

    @parameterized.parameters(("xla", "bfloat16"), ("cudnn", "bfloat16"), ("cudnn", "float16"))
    def test_jax_attention(self, implementation, dtype):
        check(by_jax(implementation), dtype).assert_ok()

    def test_jax_attention_in_float32(self):
        check(by_jax("xla"), "float32", operands="tf32").assert_ok()
        with jax.default_matmul_precision("highest"):
            check(by_jax("xla"), "float32").assert_ok()

    @parameterized.parameters("float32", "bfloat16")
    def test_torch_attention(self, dtype):
        torch = self.torch_with_cuda()

        def kernel(q, k, v):
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(q[None], k[None], v[None], is_causal=True)[0]

        check(kernel, dtype, arrays="torch").assert_ok()

    @parameterized.parameters("bfloat16", "float16")
    def test_pallas_example(self, dtype):
        if jax.devices()[0].compute_capability != "9.0" or jax.__version_info__ < (0, 11, 2):
            self.skipTest("needs a Hopper GPU and JAX 0.11.2")
        check(runpy.run_path(str(EXAMPLE))["flash_attention"], dtype, arrays="jax").assert_ok()

    def test_tf32_must_be_declared(self):
        if float(jax.devices()[0].compute_capability) < 8:
            self.skipTest("this GPU has no TF32")
        kernel = by_jax("xla")
        check(kernel, "float32", arrays="jax", operands="tf32").assert_ok()
        self.assertEqual(check(kernel, "float32").needs, {"operands": "tf32"})

    def test_audit_is_clean_at_the_highest_precision(self):
        x = np.random.default_rng(0).standard_normal((256, 256), np.float32)
        with jax.default_matmul_precision("highest"):
            jaxval.audit(lambda x: jax.nn.softmax(jax.nn.gelu(x @ x)), x).assert_ok()


class InterpretedTest(absltest.TestCase):
    @absltest.skipIf(jax.__version_info__ < (0, 12), "needs JAX 0.12 to interpret Mosaic GPU")
    def test_the_example_passes_on_any_device(self):
        example, x = runpy.run_path(str(EXAMPLE)), jax.ShapeDtypeStruct((1, 70, 16), jnp.bfloat16)
        jaxval.check_function(example["flash_attention"], example["spec"], x, x, x).assert_ok()


if __name__ == "__main__":
    absltest.main()
