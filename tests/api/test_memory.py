"""Faults that depend on where the inputs lie, on what lies around them, or on earlier calls."""

import functools
import itertools
import json
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from numpy.lib.stride_tricks import as_strided

import jaxval
from jaxval import Input
from jaxval.core import handovers
from jaxval.core.result import Result
from jaxval.runner.memory import BITS_VARY, RAISES_ON_VIEWS
from jaxval.runner.replay import replay_case
from tests import reproducers
from tests.support import needs_torch

try:
    import torch
except ImportError:
    torch = None

MATRIX = Input((6, 10))


def negated(x):
    return -x


def check(kernel, *inputs, spec=negated, arrays="numpy", **options):
    return jaxval.check_function(kernel, spec, *inputs or [MATRIX], arrays=arrays, **options)


def ignores_strides(x):
    return -np.lib.stride_tricks.as_strided(x, x.shape, np.empty(x.shape, x.dtype).strides)


def reads_past_the_end(x):
    flat = np.lib.stride_tricks.as_strided(np.ascontiguousarray(x), [x.size + 1], [x.itemsize])
    return -x + (0 * flat[-1] if x.flags.c_contiguous else 0)


def writes_past_the_end(x):
    if x.flags.c_contiguous:
        np.lib.stride_tricks.as_strided(x, [x.size + 1], [x.itemsize])[-1] = 0
    return -x


def accumulates_into_empty(x):
    y = np.empty(2**23, x.dtype)[: x.size].reshape(x.shape)  # so large that its pages are fresh
    y -= x
    return y


OUTPUTS = {}


def shares_its_output(x):
    return np.negative(x, out=OUTPUTS.setdefault(x.shape, np.zeros(x.shape, x.dtype)))


LAST = [None, None]


def caches_by_address(x):
    if LAST[0] is None or LAST[0].ctypes.data != x.ctypes.data:
        LAST[:] = x, -x
    return LAST[1].copy()


def overflows_its_offsets(x):
    steps = np.int32(np.arange(len(x)) * (x.strides[0] // x.itemsize))
    at = [
        np.lib.stride_tricks.as_strided(x, (2, x.shape[1]), (int(s) * 4, x.strides[1]))
        for s in steps
    ]
    return -np.stack([each[1] for each in at])


def torch_ignores_strides(x):
    return -x.as_strided(x.shape, (x.shape[1], 1))


def torch_accumulates_into_empty(x):
    y = x.new_empty(2**23)[: x.numel()].view(x.shape)
    return y.sub_(x)


FAULTS = {
    "strides": (ignores_strides, "ignores strides"),
    "stray_read": (reads_past_the_end, "reads outside its inputs"),
    "stray_write": (writes_past_the_end, "wrote outside its input x"),
    "unset": (accumulates_into_empty, "allocated and never set"),
    "shared": (shares_its_output, "a later call changed the output"),
    "cached": (caches_by_address, "by the address of an input"),
    "far": (overflows_its_offsets, "may overflow 32 bits"),
}


class FaultTest(reproducers.TestCase):
    @parameterized.named_parameters((name, *row) for name, row in FAULTS.items())
    def test_it_is_named_saved_and_reproduced(self, kernel, words):
        report = check(kernel)
        self.assertEqual(report.verdict, "wrong")
        leader = report.groups[0].leader
        self.assertIn(words, leader.message)
        stored = Result.from_json(json.loads(json.dumps(leader.to_json())))
        self.assertEqual((stored.handover, stored.message), (leader.handover, leader.message))
        saved = report.shrunk(leader)
        self.assertIn("source is copied", saved.reproducer)
        self.assertEqual(self.run_script(saved.reproducer).returncode, 1)

    def test_a_replay_hands_over_the_same_view(self):
        report = check(ignores_strides)
        saved = report.shrunk(report.groups[0].leader)
        self.assertTrue(replay_case(saved, ignores_strides, "numpy").failed)
        self.assertTrue(replay_case(saved, negated, "numpy").ok)

    @needs_torch
    @parameterized.parameters(
        (torch_ignores_strides, "ignores strides"),
        (torch_accumulates_into_empty, "allocated and never set"),
    )
    def test_so_in_pytorch(self, kernel, words):
        report = check(kernel, arrays="torch")
        self.assertIn(words, report.groups[0].leader.message)
        script = report.shrunk(report.groups[0].leader).reproducer
        self.assertIn("source is copied", script)
        self.assertEqual(self.run_script(script).returncode, 1)

    @needs_torch
    def test_a_write_past_an_allocated_tensor(self):
        def kernel(x):
            y = torch.empty_like(x)
            if y.untyped_storage().nbytes() > y.nbytes and y.is_contiguous():
                y.as_strided([y.numel() + 1], [1]).zero_()
            return torch.neg(x, out=y)

        self.assertIn("an array that it allocated", str(check(kernel, arrays="torch")))

    @needs_torch
    def test_a_backward_pass_allocates_poison_too(self):
        class Negation(torch.autograd.Function):
            forward = staticmethod(lambda context, x: -x)
            backward = staticmethod(lambda context, dy: torch_accumulates_into_empty(dy))

        report = check(Negation.apply, arrays="torch", gradients=True)
        self.assertIn("allocated and never set", str(report))

    def test_a_maximum_that_skips_nan_meets_a_huge_poison(self):
        def kernel(x):
            return np.fmax.reduce(as_strided(x, [x.size + 1], [x.itemsize]))

        report = check(kernel, Input((9,)), spec=jnp.max, assume="contiguous")
        self.assertIn("reads outside its inputs", str(report))

    def test_a_race(self):
        calls = itertools.count()
        report = check(lambda x: -x + np.float32(next(calls) == 2), np.ones((3, 3), np.float32))
        self.assertIn("changes from call to call", str(report))

    def test_one_input_that_is_misread_is_found_though_another_is_refused(self):
        def kernel(x, y):
            assert x.flags.c_contiguous
            return x + ignores_strides(y)

        report = check(kernel, MATRIX, MATRIX, spec=lambda x, y: x - y)
        self.assertIn("y came as a transposed view", str(report))

    def test_a_fault_in_memory_outweighs_imprecision(self):
        def kernel(x):
            return (ignores_strides(x) * np.float16(0.1)) * np.float16(7.3)

        def spec(x):
            return (x.astype(np.float32) * np.float16(0.1) * -np.float16(7.3)).astype(x.dtype)

        x = Input((40, 50), "float16")
        self.assertEqual(check(kernel, x, spec=spec, assume="contiguous").verdict, "imprecise")
        self.assertEqual(check(kernel, x, spec=spec).verdict, "wrong")

    def test_an_operator_is_judged_so_too(self):
        options = {"dtypes": "int32", "arrays": "numpy"}
        self.assertIn("ignores strides", str(jaxval.check("neg", ignores_strides, **options)))
        jaxval.check("neg", ignores_strides, assume="contiguous", **options).assert_ok()


class CauseTest(parameterized.TestCase):
    def test_a_fault_on_equal_rows_is_not_put_down_to_strides(self):
        report = check(lambda x: -x + np.float32(x.any() and (x == x[0]).all() and np.ptp(x) > 0))
        self.assertIn("where rows are equal", report.groups[0].leader.cause)
        self.assertNotIn("assume=", str(report))

    def test_a_fault_that_shows_once_is_not_put_down_to_strides(self):
        views = itertools.count()
        report = check(lambda x: -x + np.float32(not x.flags.c_contiguous and next(views) == 0))
        self.assertIn("changes from call to call", report.groups[0].leader.cause)

    def test_reused_buffers_keep_to_the_limits_and_a_scalar_may_be_returned(self):
        def kernel(x):
            assert 1 <= x.min() <= x.max() <= 2
            return np.max(x)

        report = check(kernel, Input((6, 10), within=(1, 2)), spec=jnp.max)
        report.assert_ok()
        self.assertNotIn("raises", str(report))

    def test_drawn_rows_are_not_repeated(self):
        def kernel(x):
            return -x + np.float32(np.any(np.diff(x) < 0))

        ordered = Input(("n",), draw=lambda rng, shape: np.sort(rng.normal(size=shape)))
        check(kernel, ordered).assert_ok()

    @needs_torch
    def test_a_resized_tensor_is_no_stray_write(self):
        check(lambda x: torch.empty(1).resize_(x.shape).copy_(-x), arrays="torch").assert_ok()

    @parameterized.parameters(3, 128, 256)
    def test_sizes_keep_to_the_blocks_of_a_spec(self, block):
        sizes = set()

        def spec(x):
            return -x.reshape(-1, block)

        def kernel(x):
            sizes.add(x.size)
            return spec(x)

        report = check(kernel, Input(("n",)), spec=spec)
        report.assert_ok()
        self.assertIn(block, sizes)
        self.assertEqual({result.status for result in report.results}, {"pass"})


class FineTest(parameterized.TestCase):
    def test_a_kernel_may_raise_on_views(self):
        def kernel(x):
            assert x.flags.c_contiguous
            return -x

        for x in (MATRIX, np.float32(np.arange(12).reshape(3, 4)).T):
            report = check(kernel, x)
            self.assertTrue(report.ok)
            self.assertIn(RAISES_ON_VIEWS, str(report))

    def test_bits_may_vary_within_the_bound(self):
        calls = itertools.count()

        def kernel(x):
            return np.ascontiguousarray(x[:, :: (-1) ** next(calls)]).sum(-1)

        report = check(kernel, spec=lambda x: x.sum(-1))
        self.assertTrue(report.ok)
        self.assertIn(BITS_VARY, str(report))

    def test_an_output_may_be_a_view_of_an_input(self):
        check(np.transpose, spec=jnp.transpose).assert_ok()

    @needs_torch
    def test_a_cache_may_go_by_the_version_of_a_tensor(self):
        last = {}

        def kernel(x):
            if last.get("x") is not x or last["version"] != x._version:
                last.update(x=x, version=x._version, y=-x)
            return last["y"].clone()

        check(kernel, arrays="torch").assert_ok()

    @needs_torch
    def test_torch_compile_stays_compiled(self):
        ran = []

        def backend(graph, examples):
            return lambda *arrays: (ran.append(1), graph(*arrays))[1]

        compiled, calls = torch.compile(negated, backend=backend), []
        check(lambda x: (calls.append(1), compiled(x))[1], arrays="torch").assert_ok()
        self.assertBetween(len(calls) - len(ran), 0, len(handovers.POISONS))

    def test_numpy_has_its_own_empty_again(self):
        before = np.empty, np.empty_like
        check(lambda x: np.negative(x, out=np.empty_like(x))).assert_ok()
        self.assertEqual((np.empty, np.empty_like), before)


class ViewsTest(parameterized.TestCase):
    def test_every_view_arrives(self):
        strides, misaligned = set(), set()

        def kernel(x):
            strides.add(tuple(step // x.itemsize for step in x.strides))
            misaligned.add(x.ctypes.data % 16)
            return -x

        check(kernel, Input((4, 3, 5, 7))).assert_ok()
        far = max(strides)
        expected = [(105, 35, 7, 1), (105, 35, 1, 5), (105, 1, 21, 3), (105, 7, 21, 1)]
        expected += [(210, 70, 14, 1), (210, 35, 7, 1), (210, 70, 14, 2), (0, 35, 7, 1)]
        self.assertCountEqual(strides, [*expected, (105, 35, 7, -1), far])
        self.assertBetween(far[0], 2**32 / 3, 2**31)
        self.assertIn(4, misaligned)

    @absltest.skipUnless(sys.platform == "linux", "only Linux enforces the limit")
    def test_a_far_view_cannot_take_all_memory(self):
        def kernel(x):
            np.empty(max(x.strides) * len(x), np.uint8)  # as a copy of its whole storage does
            return -x

        report = check(kernel)
        report.assert_ok()
        self.assertIn("offsets past 2^31 were not judged", str(report))

    def test_a_given_view_keeps_its_strides_unless_all_are_assumed_contiguous(self):
        x, seen = np.float32(np.arange(12).reshape(3, 4)).T, set()
        check(lambda x: (seen.add(x.strides), -x)[1], x).assert_ok()
        self.assertEqual(seen, {x.strides})
        self.assertIn("strides of a given array", str(check(ignores_strides, x)))
        check(ignores_strides, x, assume="contiguous").assert_ok()

    def test_a_jitted_kernel_gets_other_layouts_and_donated_inputs(self):
        class Spy:
            lower = trace = None

            def __call__(self, x):
                is_traced = isinstance(x, jax.core.Tracer)
                seen.add("traced" if is_traced else x.format.layout.major_to_minor)
                return jnp.negative(x)

        seen = set()
        report = check(Spy(), arrays="jax")
        self.assertEqual(seen, {(0, 1), (1, 0), "traced"})
        self.assertEqual((report.ok, report.results[0].notes), (True, ()))

    def test_a_jax_kernel_that_is_wrong_in_another_layout(self):
        def kernel(x):
            return -x if x.format.layout.major_to_minor == (0, 1) else -x.T.reshape(x.shape)

        self.assertIn("x came as a transposed view", str(check(kernel, arrays="jax")))


class LargeTensorTest(parameterized.TestCase):
    ROWS = Input(("rows", 40), "int8")

    def capped(self, most, x):
        y = -x
        y[most // x.shape[1] :] = 0
        return y

    def test_quick_passes_a_million_elements_and_full_more(self):
        with mock.patch.dict(handovers.REPEATS, {handovers.GIANT: (2**22, 2**24)}):
            kernel = functools.partial(self.capped, 2**24)
            self.assertTrue(check(kernel, self.ROWS).ok)
            self.assertIn("wrong on a large tensor", str(check(kernel, self.ROWS, suite="full")))
        report = jaxval.check(
            "neg",
            lambda x: self.capped(2**20, x.reshape(-1, 1)).reshape(x.shape),
            dtypes="int32",
            arrays="numpy",
        )
        self.assertIn("wrong on a large tensor", str(report))

    @parameterized.named_parameters(
        ("position", lambda np, x: np.where(np.arange(len(x))[:, None] < 3000, x, -x)),
        ("slice", lambda np, x: x[-3000:]),
        ("branch", lambda np, x: x if len(x) < 3000 else -x),
        ("running", lambda np, x: np.cumsum(x, 0, "int8")),
    )
    def test_rows_that_depend_on_their_place_are_not_repeated(self, function):
        kernel, spec = functools.partial(function, np), functools.partial(function, jnp)
        check(kernel, self.ROWS, spec=spec).assert_ok()


if __name__ == "__main__":
    absltest.main()
