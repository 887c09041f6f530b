"""`check` and `compare` on a user's kernel: what it is handed, and what it is told."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import QArray, QuantInfo, reference
from jaxval.targets.libraries import library_used_by
from jaxval.verdict.location import describe_location
from tests.support import needs_torch


def mean(x, *, axes):
    return x.astype(np.float64).mean(axes).astype(x.dtype)


def conv(x, w, bias=None):
    return reference.conv3d(x, w, bias).astype(x.dtype)


def pool(x, **attrs):
    return reference.pool2d(x, **attrs).astype(x.dtype)


def keep_bits(x, bits):
    """Truncates the mantissas of float32 values."""
    cut = (x.view(np.uint32) >> 24 - bits << 24 - bits).view(np.float32)
    return np.where(np.isnan(x), x, cut)


def causes(report):
    return {group.leader.cause for group in report.groups} - {""}


class InterfaceTest(parameterized.TestCase):
    def test_only_named_attributes_vary(self):
        report = jaxval.check("reduce_mean", mean, dtypes=["float16"])
        self.assertTrue(report.ok)
        self.assertEqual(
            {name for r in report.results for name, _ in r.case.program.attrs}, {"axes"}
        )

    def test_a_pin_holds_whether_or_not_it_is_named(self):
        seen = set()

        def kernel(x, *, axes):
            seen.add(axes)
            return x.astype(np.float64).mean(axes, keepdims=True).astype(x.dtype)

        jaxval.check(
            "reduce_mean", kernel, dtypes="float16", axes=[1, 2], keepdims=True
        ).assert_ok()
        self.assertEqual(seen, {(1, 2)})

    @parameterized.named_parameters(
        ("none", lambda x, w: conv(x, w), {2}),
        ("required", lambda x, w, b: conv(x, w, b + 0), {3}),
        ("by_keyword", lambda x, w, *, bias=None: conv(x, w, bias), {2, 3}),
    )
    def test_the_bias_follows_the_signature(self, kernel, counts):
        report = jaxval.check("conv3d", kernel, dtypes="float16", suite="acl")
        self.assertTrue(report.ok)
        self.assertEqual({len(result.case.program.shapes) for result in report.results}, counts)

    @parameterized.named_parameters(
        ("numpy", mean, "numpy"),
        ("ufunc", np.exp, "numpy"),
        ("through_a_partial", functools.partial(mean, axes=(0,)), "numpy"),
        ("jax_with_numpy_constants", lambda x: jnp.exp(x.astype(np.float32)), "jax"),
        ("jitted", jax.jit(lambda x: np.float32(2) * x), "jax"),
        ("no_library", lambda x: -x, "jax"),
        ("our_own_op", lambda x: jaxval.ops.exp(x.astype(np.float32)), "jax"),
    )
    def test_the_library_is_read_from_the_code(self, kernel, library):
        self.assertEqual(library_used_by(kernel), library)

    @needs_torch
    @parameterized.parameters("float32", "bfloat16", "int32")
    def test_a_torch_builtin(self, dtype):
        import torch

        report = jaxval.check("abs", torch.abs, dtypes=[getattr(torch, dtype)])
        self.assertEqual((report.ok, report.header["arrays"]), (True, "torch"))

    def test_a_float_kernel_is_unsupported_on_codes_unless_they_were_asked_for(self):
        def kernel(x):
            return np.negative(x)

        self.assertTrue(jaxval.check("neg", kernel).ok)
        self.assertFalse(jaxval.check("neg", kernel, dtypes=["int32", "qasymm8"]).ok)

    def test_results_follow_from_the_seed(self):
        def digests(seed):
            return [
                r.digest for r in jaxval.check("sin", np.sin, dtypes="float32", seed=seed).results
            ]

        self.assertEqual(digests(1), digests(1))
        self.assertNotEqual(digests(1), digests(2))


class ContractTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("shape", lambda x: np.negative(x)[None], "wrong shape"),
        ("dtype", lambda x: np.negative(x).astype(np.int64), "wrong dtype"),
        ("list", lambda x: np.negative(x).tolist(), "wrong type"),
        ("nothing", lambda x: None, "wrong type"),
        ("mutation", lambda x: np.negative(x, out=x), "changed its input"),
    )
    def test_a_broken_contract_fails_with_its_reason(self, kernel, reason):
        report = jaxval.check("neg", kernel, dtypes="int32", arrays="numpy")
        self.assertEqual({(r.status, r.reason) for r in report.failures}, {("fail", reason)})

    def test_a_donated_input_counts_as_changed(self):
        report = jaxval.check("neg", jax.jit(jnp.negative, donate_argnums=0), dtypes="int32")
        self.assertEqual({result.reason for result in report.failures}, {"changed its input"})

    def test_codes_under_another_qinfo_fail(self):
        x = QArray(np.uint8([1, 200]), QuantInfo(0.5, 100))
        y = QArray(reference.neg(x).values, QuantInfo(0.5, 99))
        self.assertEqual(jaxval.compare("neg", y, x).reason, "wrong qinfo")

    def test_an_exception_is_an_error_with_its_traceback_and_the_run_goes_on(self):
        def fragile(x):
            if x.ndim == 2:
                raise IndexError("no matrices")
            return np.negative(x)

        report = jaxval.check("neg", fragile, dtypes="int32")
        self.assertEqual({result.status for result in report.results}, {"pass", "error"})
        self.assertRegex(report.failures[0].message, r"(?s)in fragile.*IndexError: no matrices")

    def test_a_run_with_nothing_supported_is_not_ok(self):
        def kernel(x):
            raise NotImplementedError

        report = jaxval.check("neg", kernel, dtypes="int32")
        self.assertEqual((report.ok, report.failures), (False, []))
        with self.assertRaisesRegex(AssertionError, "nothing passed"):
            report.assert_ok()

    def test_passing_on_special_inputs_alone_is_not_ok(self):
        def kernel(x):
            if np.isfinite(x).all():
                raise NotImplementedError
            return np.negative(x)

        report = jaxval.check("neg", kernel, dtypes="float32")
        self.assertIn("pass", {result.status for result in report.results})
        self.assertFalse(report.ok)

    def test_cases_that_test_nothing_are_inconclusive(self):
        small = np.float32([0.1, -0.2])
        self.assertEqual(
            jaxval.compare("round", np.round(small) + 0 * small, small).status, "inconclusive"
        )
        x, out = QArray(np.uint8([200, 250]), QuantInfo(1.0)), QuantInfo(0.01)
        result = jaxval.compare("abs", np.uint8([255, 255]), x, out_qinfo=out)
        self.assertEqual(
            (result.status, result.detail), ("inconclusive", "every output is saturated")
        )


class DiagnosisTest(parameterized.TestCase):
    @parameterized.parameters(("tf32", 11), ("bfloat16", 8))
    def test_narrow_operands_are_named_and_can_be_declared(self, name, bits):
        def kernel(x, w):
            return conv(keep_bits(x, bits), keep_bits(w, bits))

        (cause,) = causes(jaxval.check("conv3d", kernel, dtypes="float32"))
        self.assertIn(f"operands='{name}'", cause)
        jaxval.check("conv3d", kernel, dtypes="float32", operands=name).assert_ok()

    def test_an_fft_is_named_and_can_be_declared(self):
        def kernel(x, w):
            sizes, axes = x.shape[1:4], (1, 2, 3)
            images = np.fft.fftn(x, sizes, axes)
            filters = np.fft.fftn(w, sizes, (0, 1, 2)).conj()
            y = np.fft.ifftn(np.einsum("ndhwi,dhwio->ndhwo", images, filters), sizes, axes).real
            return y[:, *(slice(size - taps + 1) for size, taps in zip(sizes, w.shape))]

        self.assertIn(
            "algorithm='fft'", str(causes(jaxval.check("conv3d", kernel, dtypes="float32")))
        )
        jaxval.check("conv3d", kernel, dtypes="float32", algorithm="fft").assert_ok()
        doubled = jaxval.check(
            "conv3d", lambda x, w: 2 * conv(x, w), dtypes="float32", algorithm="fft"
        )
        self.assertFalse(doubled.ok)

    def test_winograd_can_be_declared(self):
        inputs = np.float32([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
        filters = np.float32([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
        outputs = np.float32([[1, 1, 1, 0], [0, 1, -1, -1]])
        rng = np.random.default_rng(0)
        x = rng.standard_normal((50, 4), np.float32)
        x[:, 1:] *= np.float32([1e4, 1, 1])
        w = np.float32([0.7, 0, 0.3])
        y = ((x @ inputs.T) * (filters @ w)) @ outputs.T
        arguments = [a.reshape(-1, 1, 1, a.shape[-1], 1) for a in (y, x)] + [
            w.reshape(1, 1, 3, 1, 1)
        ]
        self.assertEqual(jaxval.compare("conv3d", *arguments).status, "fail")
        self.assertEqual(jaxval.compare("conv3d", *arguments, algorithm="winograd").status, "pass")

    def test_a_half_accumulator_is_named(self):
        def kernel(x, *, axes):
            total = np.add.accumulate(x, axes[0]).take(-1, axes[0])
            return (total.astype(np.float32) / x.shape[axes[0]]).astype(x.dtype)

        report = jaxval.check("reduce_mean", kernel, dtypes="bfloat16", axes=[0])
        self.assertIn("half accumulator", report.groups[0].leader.cause)

    @parameterized.parameters((0, 1.0003), (0, 1.002), (1, 1))
    def test_a_slightly_wrong_formula_is_no_half_accumulator(self, is_outside, gain):
        def kernel(x, *, epsilon):
            h = x.astype(np.float64)
            square = (h * h).mean(-1, keepdims=True)
            root = np.sqrt(square) + epsilon if is_outside else np.sqrt(square + epsilon)
            return (gain * h / root).astype(x.dtype)

        report = jaxval.check("rms_norm", kernel, dtypes="bfloat16")
        self.assertEqual((report.ok, causes(report)), (False, set()))

    def test_a_truncating_cast_is_named(self):
        def kernel(x):
            return keep_bits(np.sin(x.astype(np.float32)), 8).astype(ml_dtypes.bfloat16)

        self.assertIn(
            "truncation", jaxval.check("sin", kernel, dtypes="bfloat16").groups[0].leader.cause
        )

    def test_counted_padding_is_named_and_grouped(self):
        def kernel(x, *, window, padding):
            return pool(x, kind="avg", window=window, padding=padding, exclude_padding=False)

        report = jaxval.check("pool2d", kernel, dtypes="float32", kind="avg")
        self.assertEqual(report.groups[0].leader.cause, "padding is counted in the divisor")
        self.assertGreater(report.groups[0].count, 0.9 * len(report.failures))

    @parameterized.parameters("float32", "float16", "bfloat16")
    def test_no_cause_is_offered_for_a_dropped_term(self, dtype):
        def kernel(x, *, axes):
            if x.shape[axes[0]] > 100:
                x = x.copy()
                np.moveaxis(x, axes[0], 0)[-1] = 0
            return mean(x, axes=axes)

        report = jaxval.check("reduce_mean", kernel, dtypes=dtype)
        self.assertEqual((report.ok, causes(report)), (False, set()))

    @parameterized.parameters("float16", "bfloat16")
    def test_no_cause_is_offered_for_a_zeroed_channel(self, dtype):
        def kernel(x):
            y = np.sin(x.astype(np.float32)).astype(x.dtype)
            y[..., -1] = 0
            return y

        self.assertEqual(causes(jaxval.check("sin", kernel, dtypes=dtype)), set())

    def test_a_failure_tells_the_count_the_worst_element_and_the_place(self):
        x = np.full((2, 4, 4, 9), 2, np.float32)
        y = x.copy()
        y[..., 8] = 1
        y[1, 2, 3, 8] = -5
        message = jaxval.compare("pool2d", y, x, kind="avg", window=(1, 1)).message
        self.assertIn("32 of 288 elements are wrong, all in the last channel", message)
        self.assertRegex(message, r"index \[1, 2, 3, 8\]: got -5, expected 2, bound \d.*e-06")

    @parameterized.parameters(
        (np.s_[1], "all in batch 1"),
        (np.s_[..., 5:], "all in the last 3 channels"),
        (np.s_[:, [0, -1]], "all on the border, 1 deep"),
        (np.s_[::2, ::4, ::4, ::7], "scattered"),
    )
    def test_where_errors_lie(self, index, words):
        wrong = np.zeros((3, 9, 9, 8), bool)
        wrong[index] = True
        self.assertEqual(describe_location(wrong, "NHWC"), words)

    def test_shrinking_finds_the_smallest_failing_size(self):
        def kernel(x):
            y = np.negative(x)
            y[..., 128:] = 0
            return y

        report = jaxval.check("neg", kernel, dtypes="int32")
        saved = report.shrunk(report.groups[0].leader)
        self.assertEqual((saved.call.elements, saved.result.mismatch.wrong), (129, 1))


class BadInputTest(parameterized.TestCase):
    @parameterized.parameters(
        ("pool2", {}, "unknown operator 'pool2'. Did you mean 'pool2d'"),
        ("exp", {"dtypes": ["flaot32"]}, "Did you mean 'float32'"),
        ("exp", {"dtypes": ["int32"]}, "unknown exp dtype 'int32'"),
        ("exp", {"dtypes": []}, "dtypes is empty"),
        ("exp", {"suite": "ful"}, "Did you mean 'full'"),
        ("exp", {"seed": 0.5}, "seed must be an integer"),
        ("exp", {"operands": "TF32"}, "Did you mean 'tf32'"),
        ("exp", {"kernel": "no_such_module:f"}, "cannot import no_such_module"),
        ("exp", {"kernel": 3}, "kernel must be callable"),
        ("exp", {"arithmetic": "acl", "dtypes": "float32"}, "are for quantized dtypes"),
        ("pool2d", {"knid": "avg"}, "Did you mean 'kind'"),
        (
            "pool2d",
            {"window": (2, 2), "dilation": (1, 1), "padding": ((2, 2), (0, 0))},
            "less than the window",
        ),
        ("pool2d", {"kernel": lambda x, *, window: x}, "does not take kind"),
        ("reduce_mean", {"kernel": lambda x, *, axis: x}, "Did you mean 'axes'"),
        ("conv3d", {"kernel": lambda x: x}, "takes 1 arrays"),
    )
    def test_refused_before_anything_runs(self, op, options, message):
        with (
            mock.patch("jaxval.runner.session.Session.results", side_effect=AssertionError),
            self.assertRaisesRegex(jaxval.UsageError, message),
        ):
            jaxval.check(op, **options)

    @parameterized.parameters(0, -1.0, np.nan, np.inf, 1e-60, "a")
    def test_bad_scale(self, scale):
        with self.assertRaisesRegex(jaxval.UsageError, "scale must be"):
            QuantInfo(scale, 0)

    def test_a_case_too_large_for_the_memory_is_refused_with_its_estimate(self):
        with self.assertRaisesRegex(jaxval.UsageError, r"needs about [\d,.]+ GiB"):
            jaxval.check("pool2d", dtypes="float32", window=(10**6, 10**6))


if __name__ == "__main__":
    absltest.main()
