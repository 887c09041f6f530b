"""An operator registered from outside the package, through each way in."""

import importlib.util
import re
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import catalog
from tests import support

MODULE = '''
import numpy as np
import jaxval

def scaled_sum(x, *, factor=1.0):
    """The sum of each row, scaled."""
    return x.sum(-1) * factor

jaxval.register(jaxval.define(scaled_sum, (3, "n"), attributes={"factor": [0.3]}))

def right(x, *, factor):
    return (x.astype(np.float32)[:, ::-1].sum(-1) * np.float32(factor)).astype(x.dtype)

def drops_the_tail(x, *, factor):
    return right(x[:, :256], factor=factor)

def rounds_twice(x, *, factor):
    return right(x, factor=1) * x.dtype.type(factor)
'''


def lookup(table, indices, *, scale):
    return table[indices] * scale, indices + 1


class OwnOperatorTest(support.TestCase):
    def setUp(self):
        self.enter_context(mock.patch.dict(catalog._registered, clear=True))
        self.home = self.folder()
        (self.home / "mine.py").write_text(MODULE)
        found = importlib.util.spec_from_file_location("mine", self.home / "mine.py")
        self.mine = importlib.util.module_from_spec(found)
        found.loader.exec_module(self.mine)

    def test_check_tells_right_from_wrong_and_tries_every_value(self):
        report = jaxval.check("scaled_sum", self.mine.right)
        report.assert_ok()
        tried = {(r.dtype, "factor=0.3" in r.id) for r in report.results if r.status == "pass"}
        self.assertLen(tried, 6)
        self.assertFalse(jaxval.check("scaled_sum", self.mine.drops_the_tail, dtypes="float32").ok)

    @parameterized.parameters(True, False)
    def test_half_types_round_once_unless_told_otherwise(self, mixed):
        options = {"dtypes": "bfloat16", "factor": 0.7, "mixed_precision": mixed}
        self.assertEqual(
            jaxval.check("scaled_sum", self.mine.rounds_twice, **options).ok, not mixed
        )

    def test_compare_and_the_reference(self):
        x = np.float32([[1, 2], [3, 4], [5, 2.0**-30]])
        np.testing.assert_array_equal(
            jaxval.reference.scaled_sum(x, factor=2), [6, 14, 10 + 2.0**-29]
        )
        for factor, status in ((2, "pass"), (2.00001, "fail")):
            result = jaxval.compare("scaled_sum", x.sum(-1) * factor, x, factor=2)
            self.assertEqual(result.status, status)

    def test_it_travels_to_a_worker(self):
        options = {"dtypes": "float32", "isolate": True, "workers": 1}
        report = jaxval.check("scaled_sum", self.mine.drops_the_tail, **options)
        self.assertEqual({result.status for result in report.failures}, {"fail"})

    def test_it_becomes_tests(self):
        class Generated(absltest.TestCase):
            test_it = jaxval.testing.for_absl("scaled_sum", self.mine.drops_the_tail)

        outcome = unittest.TestResult()
        unittest.TestLoader().loadTestsFromTestCase(Generated).run(outcome)
        self.assertEmpty(outcome.errors)
        self.assertBetween(len(outcome.failures), 1, outcome.testsRun - 1)

    def test_the_command_line_loads_it(self):
        def cli(*arguments):
            return support.cli(*arguments, "--load", "mine", cwd=self.home)

        self.assertRegex(cli("list").stdout, "registered: +scaled_sum")
        selection = "--op", "scaled_sum", "--dtype", "float32", "--workers", 1
        done = cli("run", *selection, "--kernel", "mine:drops_the_tail", "--out", "out")
        self.assertEqual(done.returncode, 1, done.stderr)
        saved = next(p for p in (self.home / "out/failures").iterdir() if p.suffix != ".py")
        printed = re.search(r"replay: jaxval (.*)", done.stdout)[1].split()
        self.assertEqual(support.cli(*printed, cwd=self.home).returncode, 1)
        self.assertIn("with --load", support.cli("replay", saved).stderr)
        self.assertEqual(cli("replay", saved, "--kernel", "mine:right").returncode, 0)

    def test_a_module_that_registers_nothing_is_refused(self):
        done = support.cli("list", "--load", "json")
        self.assertEqual(done.returncode, 2)
        self.assertIn("json does not call jaxval.register", done.stderr)

    def test_the_spec_itself_with_indices_and_two_outputs(self):
        inputs = (5, 4), jaxval.Input((3,), "int32", below=5)
        operator = jaxval.define(lookup, *inputs, attributes={"scale": [3.0]})
        jaxval.check(operator, dtypes="float16").assert_ok()

    @parameterized.parameters(
        (lambda: jaxval.define(lambda x, axis=0: x, (3,)), "after a \\*"),
        (lambda: jaxval.define(lookup, (3,), (3,)), "scale has no default"),
        (lambda: jaxval.define(lookup, (3,), (3,), attributes={"scal": [1]}), "Did you mean"),
        (lambda: jaxval.define(lookup, (3,), (3,), attributes={"scale": 1}), "a list of values"),
        (lambda: jaxval.define(lambda x: x, (3,), dtypes="qasymm8"), "dtype 'qasymm8'"),
        (lambda: jaxval.register(jaxval.define(lambda x: x, (3,))), "a name"),
        (lambda: jaxval.register(jaxval.define(lambda x: x, (3,), name="exp")), "jaxval's own"),
        (lambda: jaxval.register(jax.nn.relu), "takes an Operator"),
        (lambda: jaxval.check(jaxval.define(lambda x: jnp.fft.fft(x), (4,))), "no error model"),
    )
    def test_a_bad_definition_is_refused(self, attempt, message):
        with self.assertRaisesRegex(jaxval.UsageError, message):
            attempt()


if __name__ == "__main__":
    absltest.main()
