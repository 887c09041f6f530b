"""The one function that judges, matches and diagnoses."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest

import jaxval
from jaxval import catalog
from jaxval.bounds.model import Model
from jaxval.core.result import ERROR, Result
from jaxval.verdict import suspects
from jaxval.verdict.diagnosis import Diagnoser, Leads
from jaxval.verdict.judge import judge

X = np.random.default_rng(0).standard_normal((4, 64), np.float32)
BLANK = Result("id", "softmax", "float32", ERROR, ordinary=True)


def judged(output, diagnoser, x=X):
    operator = catalog.lookup("softmax")
    call = operator.bind((x,), {"axis": 0})
    return judge(BLANK, operator, call, np.asarray(output), Model(), diagnoser=diagnoser)


class DiagnosisTest(absltest.TestCase):
    def test_a_cause_is_sought_only_with_a_diagnoser(self):
        along_rows = jax.nn.softmax(X, -1)
        self.assertEqual(judged(along_rows, None).cause, "")
        self.assertEqual(judged(along_rows, Diagnoser()).cause, "axis is ignored")

    def test_a_batch_stops_searching_but_still_follows_its_leads(self):
        leads, along_rows = Leads(), jax.nn.softmax(X, -1)
        judged(along_rows, Diagnoser(leads))
        for _ in range(10):
            judged(X, Diagnoser(leads))
        self.assertEqual(leads.wasted_searches, 4)
        self.assertEqual(judged(along_rows, Diagnoser(leads)).cause, "axis is ignored")

    def test_a_huge_output_is_diagnosed_only_if_jaxval_ran_it(self):
        with (
            mock.patch("jaxval.verdict.diagnosis._LARGEST_HANDED_IN", X.size - 1),
            mock.patch.object(suspects.Evidence, "cause", return_value="found"),
        ):
            self.assertEqual(judged(X, Diagnoser()).cause, "")
            self.assertEqual(judged(X, Diagnoser(rerun=lambda call: X)).cause, "found")


def scaled(x, divisor):
    exact = jnp.abs(x).max(-1, keepdims=True) + 1
    scale = exact.astype(jnp.bfloat16)
    return x / divisor(exact, scale.astype(jnp.float32)), scale


class StoredCastTest(absltest.TestCase):
    def check(self, divisor):
        def spec(x):
            return scaled(x, lambda exact, rounded: rounded)

        return jaxval.check_function(
            lambda x: scaled(x, divisor), spec, jaxval.Input((8, 32)), arrays="jax"
        )

    def test_a_kernel_that_uses_the_unrounded_scale_is_told_so(self):
        report = self.check(lambda exact, rounded: exact)
        self.assertRegex(report.groups[0].leader.cause, "unrounded value.*optimization_barrier")
        self.assertNotIn("skips_stored_casts", str(report.header))

    def test_another_fault_is_not_taken_for_that(self):
        report = self.check(lambda exact, rounded: 1.05 * rounded)
        self.assertEqual({failure.cause for failure in report.failures}, {""})


if __name__ == "__main__":
    absltest.main()
