"""A right kernel is handed what it expects, and its way of answering is understood."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import Input, catalog, reference
from jaxval.targets.interface import inspect_kernel
from tests.support import needs_torch


def norm(x, scale=None):
    return reference.rms_norm(x, scale).astype(x.dtype)


def cross_entropy(x, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(x), labels[:, None], 1).mean()


def softmax(x):
    return jax.nn.softmax(x)


class SignatureTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("number", lambda x, eps=1e-5: norm(x) + 0 * float(eps), {1}),
        ("none", lambda x, eps=None: norm(x) if eps is None else None, {1}),
        ("tuple", lambda x, tile=(8, 8): norm(x) + 0 * len(tile), {1}),
        ("array_after_it", lambda x, eps=1e-5, weight=None: norm(x, weight), {1, 2}),
        ("array_after_an_attribute", lambda x, axis=-1, scale=None: norm(x, scale), {1, 2}),
        ("variadic", lambda x, eps=1e-5, *rest: norm(x) + 0 * float(eps), {1}),
    )
    def test_a_setting_gets_no_array(self, kernel, counts):
        report = jaxval.check("rms_norm", kernel, dtypes="float16", arrays="numpy", axis=-1)
        self.assertEqual([f.reason for f in report.failures if f.reason != "wrong values"], [])
        self.assertEqual({len(result.case.program.shapes) for result in report.results}, counts)

    @parameterized.parameters(
        ("rms_norm", lambda x, eps=1e-5: x, "epsilon"),
        ("reduce_mean", lambda x, *, axes, keep_dims=False: x, "keepdims"),
        ("softmax", lambda x, dim=-1: x, "axis"),
        ("conv2d", lambda x, w, strides=1: x, "stride"),
        ("attention", lambda q, k, v, is_causal=False: q, "causal"),
        ("softmax", lambda x, block_size=128, interpret=False: x, None),
    )
    def test_near_misses(self, op, kernel, meant):
        interface = inspect_kernel(kernel, catalog.lookup(op), "numpy")
        self.assertEqual([name for _, name in interface.near_misses], [meant] * bool(meant))

    @parameterized.parameters(
        ("rms_norm", lambda x, eps: x, "Did you mean 'epsilon'"),
        ("add", lambda x, y=0: x, "y gets none, as its default is 0"),
    )
    def test_refusals(self, op, kernel, words):
        with self.assertRaisesRegex(jaxval.UsageError, words):
            jaxval.check(op, kernel)


class Int64Test(parameterized.TestCase):
    def test_indices_may_be_int64(self):
        jaxval.check(
            "argmax", lambda x, *, axis: np.asarray(np.argmax(x, axis)), dtypes="int32"
        ).assert_ok()
        x, indices = np.float32([1, 2, 3]), np.int64([2, 0])
        jaxval.compare("gather", x[indices], x, indices).assert_ok()

    def test_a_large_index_does_not_wrap_to_the_right_one(self):
        self.assertFalse(
            jaxval.compare("argmax", np.int64([2**32 + 1]), np.float32([[1, 2]]), axis=1)
        )

    def test_values_past_int32_are_refused(self):
        with self.assertRaisesRegex(jaxval.UsageError, "past int32"):
            jaxval.check_function(np.negative, jnp.negative, np.int64([2**40]))


@needs_torch
class TorchTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        import torch

        self.torch = torch

    def test_labels_stay_int64(self):
        kernel = self.torch.nn.functional.cross_entropy
        for labels in (self.torch.arange(8), Input((8,), self.torch.int64, below=50)):
            jaxval.check_function(kernel, cross_entropy, Input((8, 50)), labels).assert_ok()

    def test_gather_gets_int64(self):
        def kernel(x, indices):
            assert indices.dtype == self.torch.int64
            return x[indices]

        jaxval.check("gather", kernel, dtypes="float32", arrays="torch").assert_ok()

    def test_return_types(self):
        torch = self.torch
        for kernel, spec in (
            (lambda x: torch.max(x, -1), lambda x: (x.max(-1), x.argmax(-1))),
            (lambda x: torch.aminmax(x, dim=-1), lambda x: {"max": x.max(-1), "min": x.min(-1)}),
        ):
            jaxval.check_function(kernel, spec, torch.randn(4, 9)).assert_ok()

    def test_inference_mode(self):
        with self.torch.inference_mode():
            report = jaxval.check_function(self.torch.tanh, jnp.tanh, Input((9,)), gradients=True)
        report.assert_ok()

    def test_torch_tensors_in_are_torch_tensors_out(self):
        x = self.torch.randn(8, 50)
        for kernel, library in (
            (lambda x: x.float().softmax(-1), "torch"),
            (lambda x: (x * np.sqrt(1.0)).softmax(-1), "torch"),
            (jax.nn.softmax, "jax"),
        ):
            report = jaxval.check_function(kernel, softmax, x)
            self.assertEqual((report.ok, report.header["arrays"]), (True, library))

    def test_a_global_named_as_a_torch_function_is_no_sign_of_jax(self):
        torch = self.torch
        jaxval.check_function(lambda x: torch.softmax(x, -1), softmax, Input((4, 9))).assert_ok()


if __name__ == "__main__":
    absltest.main()
