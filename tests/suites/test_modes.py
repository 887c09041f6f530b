"""Each way to run a program really takes effect."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import QArray, QuantInfo, ops, reference


def in_mode(report, mode):
    results = [result for result in report.results if result.case.program.mode == mode]
    assert results, f"no case ran in mode {mode}"
    return results


class ModesTest(parameterized.TestCase):
    @parameterized.parameters("neg", "pool2d", "conv3d", "space_to_batch")
    def test_our_operators_run_in_every_mode(self, op):
        modes = {result.case.program.mode for result in jaxval.check(op, dtypes="float32").results}
        self.assertContainsSubset({"jit", "in_place", "dynamic"}, modes)
        self.assertEqual("runtime" in modes, op == "space_to_batch")

    def test_a_users_kernel_is_simply_called(self):
        seen = []

        def kernel(x):
            seen.append(
                isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.size > 0
            )
            return -x

        jaxval.check("neg", kernel, dtypes="int32").assert_ok()
        self.assertEqual(set(seen), {True})

    def test_in_place_fails_when_the_buffer_cannot_be_reused(self):
        report = jaxval.check(
            "abs", lambda x: jnp.zeros(x.shape, x.dtype), dtypes="int32", opt_in="in_place"
        )
        self.assertEqual(
            {result.reason for result in in_mode(report, "in_place")}, {"not in place"}
        )

    def test_a_numpy_kernel_is_in_place_only_if_it_returns_its_input(self):
        def check(kernel):
            return jaxval.check("neg", kernel, dtypes="int32", opt_in="in_place")

        check(lambda x: np.negative(x, out=x)).assert_ok()
        self.assertEqual(
            {r.reason for r in check(lambda x: np.negative(x)).results}, {"not in place"}
        )

    def test_dynamic_is_traced_once_and_run_at_several_shapes(self):
        symbolic = []

        def kernel(x):
            if not all(isinstance(size, int) for size in x.shape):
                symbolic.append(x.shape)
            return jnp.negative(x)

        results = in_mode(jaxval.check("neg", kernel, dtypes="int32", opt_in="dynamic"), "dynamic")
        self.assertLen(symbolic, 1)
        self.assertLen({result.case.program.shapes for result in results}, 3)
        self.assertEqual({result.status for result in results}, {"pass"})

    def test_dynamic_catches_a_kernel_that_needs_its_size(self):
        def kernel(x):
            return jnp.negative(x).reshape(int(x.size)).reshape(x.shape)

        report = jaxval.check("neg", kernel, dtypes="int32", opt_in="dynamic")
        self.assertCountEqual(report.failures, in_mode(report, "dynamic"))

    def test_one_runtime_program_serves_several_blocks_and_paddings(self):
        x = QArray(np.arange(36, dtype=np.uint8).reshape(1, 6, 6, 1), QuantInfo(1.0, 200))
        traces = []

        @jax.jit
        def program(x, block, padding):
            traces.append(block)
            return ops.space_to_batch_runtime(
                x, block=block, padding=padding, output_shape=(6, 3, 3, 1)
            )

        for block, padding in (((2, 3), ((0, 0), (1, 2))), ((3, 2), ((3, 0), (0, 0)))):
            expected = reference.space_to_batch(x, block=block, padding=padding)
            actual = program(x, np.int32(block), np.int32(padding))
            np.testing.assert_array_equal(actual.values, expected.values)
        self.assertLen(traces, 1)

    def test_runtime_attributes_reach_the_kernel_as_tensors(self):
        def kernel(x, *, block, padding):
            if not isinstance(block, tuple):
                raise NotImplementedError(
                    f"{block.dtype}{block.shape} {padding.dtype}{padding.shape}"
                )
            return ops.space_to_batch(x, block=block, padding=padding)

        report = jaxval.check("space_to_batch", kernel, dtypes="int32", opt_in="runtime")
        self.assertEqual({r.detail for r in in_mode(report, "runtime")}, {"int32(2,) int32(2, 2)"})

    def test_runtime_tensors_are_checked_against_the_output_shape(self):
        tensors = {"block": np.int32([2, 2]), "padding": np.zeros((2, 2), np.int32)}
        with self.assertRaisesRegex(jaxval.UsageError, "output_shape"):
            ops.space_to_batch_runtime(
                np.ones((1, 4, 4, 1), np.float32), output_shape=(2, 2, 4, 1), **tensors
            )


class PackingTest(parameterized.TestCase):
    def check(self, kernel, **options):
        shapes = [(2, 3), (4099,), (5, 1, 7)]
        return jaxval.check("neg", kernel, dtypes="int32", opt_in="jit", shapes=shapes, **options)

    def test_packed_and_lone_results_agree(self):
        self.assertEqual(
            self.check(jnp.negative).results, self.check(jnp.negative, pack=False).results
        )

    def test_a_program_that_cannot_compile_costs_only_its_own_cases(self):
        def kernel(x):
            return jnp.negative(x) if x.size != 4099 else jnp.dot(x, x[1:])

        report = self.check(kernel)
        self.assertEqual({r.case.program.shapes for r in report.failures}, {((4099,),)})
        self.assertEqual({result.status for result in report.results}, {"pass", "error"})

    def test_a_failure_in_a_pack_is_rerun_alone_and_both_are_told(self):
        traced = []

        def wrong_in_the_pack(x):
            traced.append(x.shape)
            return jnp.negative(x) + (x.shape == (4099,) and traced.count(x.shape) == 1)

        report = self.check(wrong_in_the_pack)
        self.assertTrue(report.ok)
        self.assertRegex(str(report), r"in a pack: fail \(4099 of 4099 .*alone: pass")


if __name__ == "__main__":
    absltest.main()
