"""Where the bound is too wide, the second judge fails faulty kernels and passes right ones."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from benchmarks import deep
from jaxval import Input
from jaxval.bounds.noise import Noise
from jaxval.bounds.rotation import chance_of, unexplained
from tests import runs, support

WEIGHTS = np.random.default_rng(0).standard_normal((6, 64, 64)) / 8
ROWS = Input((8, 64), jnp.bfloat16)
dot = partial(jnp.dot, precision="highest")


def net(x, activation=jnp.tanh):
    for w in WEIGHTS:
        x = x + activation(dot(x, w.astype(x.dtype)))
    return x


def swapped(x):
    return net(x, jax.nn.soft_sign)


class RotationTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("scalar", [1]),
        ("few", [1, 1, 1]),
        ("one_strong_mode", [30] + [1] * 40),
        ("falling", 0.7 ** np.arange(20)),
    )
    def test_a_chance_is_no_smaller_than_its_frequency(self, spreads):
        rng = np.random.default_rng(0)
        mixing = np.linalg.qr(rng.standard_normal((len(spreads),) * 2))[0] * np.c_[spreads]
        chances = np.array(
            [chance_of(rng.standard_normal((17, len(spreads))) @ mixing) for _ in range(4000)]
        )
        for level in (0.1, 0.01, 0.002):
            self.assertLessEqual(np.mean(chances < level), level)
        self.assertLess(chances.min(), 0.1)

    @parameterized.parameters(
        (np.s_[:], 2.5), (np.s_[7], 20), (np.s_[:, 9], 20), (np.s_[7, 9], 500)
    )
    def test_it_finds_the_part_that_is_off(self, part, size):
        error, *draws = np.random.default_rng(0).standard_normal((17, 40, 50))
        self.assertFalse(unexplained(error, np.array(draws), 1e-9).any())
        is_off = np.zeros(error.shape, bool)
        is_off[part] = True
        found = unexplained(np.where(is_off, size, error), np.array(draws), 1e-9)
        self.assertGreater(found[is_off].mean(), 1 / 2)
        self.assertLess(found[~is_off].sum(), error.size / 10)

    def test_roundings_that_are_all_at_their_worst_pass(self):
        draws = np.random.default_rng(0).standard_normal((16, 100_000)) / np.sqrt(3)
        self.assertFalse(unexplained(np.ones(100_000), draws, 1e-9).any())

    def test_nan_fails_unless_a_draw_has_it_too(self):
        draws = np.random.default_rng(0).standard_normal((16, 3))
        draws[5, 0] = np.nan
        found = unexplained(np.array([np.nan, np.nan, 0]), draws, 1e-9)
        self.assertEqual(found.tolist(), [False, True, False])


class DeepTest(support.TestCase):
    @parameterized.parameters(
        ("gpt2", "bfloat16", False, "reordered", "mask shows the next token"),
        ("bert", "float32", False, "jitted", "mask shows one padded key"),
        ("resnet", "bfloat16", True, "jitted", "backward: filter not flipped"),
        ("wavenet_no_norm", "bfloat16", False, "wider inside", "2% of the channels dropped"),
        ("mobilenet_loss", "float32", False, "eager", "2% of the channels dropped"),
    )
    def test_four_blocks(self, model, dtype, gradients, right, fault):
        task = partial(deep.Task, "tests.deep_corpus", model, dtype, gradients, 4, seed=0)
        deep.check(task(right, None)).assert_ok()
        self.assertEqual(deep.check(task(fault, 2)).verdict, "wrong")

    @parameterized.product(
        dtype=["float32", "bfloat16"],
        activation=[
            partial(jnp.maximum, 0),
            jax.nn.relu,
            lambda x: x - x.max(-1, keepdims=True) / 4,
        ],
    )
    def test_slopes_that_flip(self, dtype, activation):
        spec, rows = partial(net, activation=activation), Input((16, 64), dtype)
        jaxval.check_function(jax.jit(spec), spec, rows, gradients=True).assert_ok()

    def test_its_passes_do_not_stand_for_declined_cases(self):
        def one_size_only(x):
            if len(x) != 1031:
                raise NotImplementedError
            return net(x)

        inputs = Input(("rows", 64), jnp.bfloat16)
        report = jaxval.check_function(one_size_only, net, inputs, arrays="jax", suite="full")
        self.assertTrue(any(result.ok and result.is_statistical for result in report.results))
        self.assertIn("NOT OK: under a tenth", repr(report))

    def test_a_loss_is_told_from_a_constant(self):
        def loss(x):
            return jnp.square(net(x)[:2].astype(jnp.float32)).mean()

        jaxval.check_function(jax.jit(loss), loss, ROWS).assert_ok()
        usual = loss(np.random.default_rng(0).standard_normal(ROWS.shape).astype(ROWS.dtype))
        self.assertEqual(jaxval.check_function(lambda x: usual, loss, ROWS).verdict, "wrong")

    @parameterized.product(dtype=["float32", "bfloat16"], pattern=["ones", "ramp", "stripes"])
    def test_regular_inputs_raise_no_alarm(self, dtype, pattern):
        values = {
            "ones": np.ones(512),
            "ramp": np.linspace(-2, 2, 512),
            "stripes": np.arange(512) % 2,
        }
        x = values[pattern].reshape(8, 64).astype(dtype)
        for kernel in (net, jax.jit(net)):
            jaxval.check_function(kernel, net, x, gradients=True).assert_ok()

    def test_an_operator_of_the_catalogue(self):
        x = np.random.default_rng(0).standard_normal((256, 100_000), np.float32)
        sums = np.cumsum(x, 1)[:, -1]
        right, off = (jaxval.compare("reduce_sum", y, x, axes=[1]) for y in (sums, 1.02 * sums))
        self.assertEqual((right.verdict, right.is_statistical), ("right", True))
        self.assertEqual((off.verdict, off.is_statistical), ("wrong", True))

    def test_small_terms_may_be_lost_in_a_half_total(self):
        x = np.random.default_rng(0).uniform(0, 0.9, (16, 2000)).astype(jnp.bfloat16)
        x[:, 0] = 300
        spec = partial(jax.lax.cumsum, axis=1)
        self.assertEmpty(jaxval.check_function(lambda x: np.cumsum(x, 1), spec, x).failures)

    def test_a_sharp_bound_draws_nothing(self):
        with mock.patch.object(Noise, "__init__", side_effect=AssertionError):
            report = jaxval.check_function(jax.nn.softmax, jax.nn.softmax, Input((8, 100)))
        self.assertTrue(report.ok)
        self.assertNotIn("second judge", str(report))

    @parameterized.parameters(
        (net, ROWS), (net, Input((8, 64))), (jax.nn.softmax, Input((8, 100))), (jnp.exp, ROWS)
    )
    def test_an_error_of_the_stated_resolution_is_seen(self, spec, described):
        report = jaxval.check_function(jax.jit(spec), spec, described)
        self.assertRegex(str(report), r"resolution.*: \w+ \d")

        def verdict(error):
            def kernel(x):
                return (np.asarray(spec(x), np.float64) * (1 + error)).astype(x.dtype)

            return jaxval.check_function(kernel, spec, described, arrays="jax").verdict

        self.assertNotEqual(verdict(1.5 * report.resolution), "right")
        self.assertLess(report.resolution, 0.05 if described is ROWS else 1e-4)


class StatisticalFailureTest(support.TestCase):
    def test_it_says_so_and_can_be_run_again(self):
        report, folder = jaxval.check_function(swapped, net, ROWS), self.folder()
        failure = report.groups[0].leader
        self.assertTrue(failure.is_statistical)
        self.assertIn("rests on the second judge, which is statistical", str(report))
        report.save(folder)
        self.assertEqual(jaxval.Report.load(folder).failures, report.failures)

        (case,), (script,) = (
            list((folder / part).iterdir()) for part in ("failures", "reproducers")
        )
        for name, status in (("swapped", 1), ("net", 0)):
            kernel = f"tests.verdict.test_second_judge:{name}"
            self.assertEqual(runs.in_process("replay", case, "--kernel", kernel)[0], status)
            done = support.python(script, kernel)
            self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        status, output = runs.in_process("replay", case)
        self.assertEqual(status, 1)
        self.assertIn("second judge", output)


@support.needs_torch
class HonestKernelTest(absltest.TestCase):
    def test_the_worst_honest_kernels_raise_no_alarm(self):
        from benchmarks import false_alarms
        from tests.honest_corpus import PAIRS

        found = [false_alarms.of_pair(3, 0, None, pair.name) for pair in PAIRS[::7]]
        self.assertEmpty([alarm for _, alarms, _ in found for alarm in alarms])
        self.assertGreater(sum(count for count, _, _ in found), 100)


if __name__ == "__main__":
    absltest.main()
