"""`jaxval.testing` and the pytest plugin, from a user's own folder."""

import collections
import contextlib
import io
import os
import re
import unittest
from unittest import mock
from xml.etree import ElementTree

from absl.testing import absltest, parameterized

import jaxval
from jaxval import testing
from jaxval.runner.run import IsolatedRun
from tests import runs, support, troubled_kernels

# The kernel logs each call, so that a test can tell what has run, and how often.
MODULE = """
from absl.testing import parameterized
from jaxval import testing
from tests import troubled_kernels

OPTIONS = {"dtypes": "float32", "arrays": "numpy", "shapes": troubled_kernels.SHAPES}

def kernel(x):
    with open("calls", "a") as calls:
        calls.write(f"{x.shape}\\n")
    return troubled_kernels.%s(x)
"""
FOR_PYTEST = """
test_abs = testing.for_pytest("abs", kernel, **OPTIONS, %s)
"""
FOR_ABSL = """
class AbsTest(parameterized.TestCase):
    test_mine = testing.for_absl("abs", kernel, **OPTIONS)

if __name__ == "__main__":
    testing.main()
"""


def programs(results):
    return {result.case.program.id for result in results}


def every_call(seed=0):
    """How often `check` calls a right kernel with each shape."""
    calls = collections.Counter()

    def kernel(x):
        calls[str(x.shape)] += 1
        return troubled_kernels.right(x)

    shapes = troubled_kernels.SHAPES
    jaxval.check("abs", kernel, dtypes="float32", arrays="numpy", shapes=shapes, seed=seed)
    return calls


class UserProjectTest(support.TestCase):
    def project(self, source):
        self.root = self.folder()
        (self.root / "test_mine.py").write_text(source)

    def pytest(self, *arguments):
        plugins = ("-p", "jaxval.pytest_plugin", *("-p", "xdist.plugin") * ("-n" in arguments))
        return support.python(
            "-m", "pytest", *plugins, *arguments, cwd=self.root, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
        )

    def calls(self):
        return collections.Counter((self.root / "calls").read_text().splitlines())

    def test_pytest_names_a_test_after_each_program_and_fails_the_wrong_ones(self):
        excused, *failing = sorted(programs(runs.untroubled().failures))
        known = {excused: "a ticket", "abs/float32/1": "an old ticket"}
        self.project(MODULE % "wrong" + FOR_PYTEST % f"known={known}")
        done = self.pytest("--junitxml=junit.xml", "--jaxval-device=cpu")
        self.assertEqual(done.returncode, 1, done.stdout)
        device = runs.untroubled().header["device"]["name"]
        self.assertIn(f"jaxval: test_mine:kernel on {device} (cpu)", done.stdout)
        self.assertIn("replay: jaxval replay", done.stdout)
        self.assertIn("known failure no longer fails: abs/float32/1 ", done.stdout)
        outcomes = {
            re.fullmatch(r"test_abs\[(.*)\]", case.get("name"))[1]: [each.tag for each in case]
            for case in ElementTree.parse(self.root / "junit.xml").iter("testcase")
        }
        expected = {name: [] for name in programs(runs.untroubled().results)}
        expected |= {name: ["failure"] for name in failing} | {excused: ["skipped"]}
        self.assertEqual(outcomes, expected)

    @parameterized.parameters(FOR_PYTEST % "", FOR_ABSL)
    def test_pytest_runs_only_what_is_selected(self, source):
        self.project(MODULE % "right" + source)
        done = self.pytest("-k", "4099", "--jaxval-seed=7")
        self.assertIn("1 passed", done.stdout)
        self.assertIn("suite quick, seed 7", done.stdout)
        self.assertEqual(self.calls(), {"(4099,)": every_call(seed=7)["(4099,)"]})

    def test_under_xdist_no_case_runs_twice(self):
        self.project(MODULE % "right" + FOR_PYTEST % "")
        done = self.pytest("-n", "2", "--maxschedchunk=1")
        self.assertEqual(done.returncode, 0, done.stdout)
        self.assertIn("jaxval: test_mine:kernel on", done.stdout)
        self.assertEqual(self.calls(), every_call())

    def test_absl_shards_share_out_the_cases(self):
        self.project(MODULE % "right" + FOR_ABSL)
        names = []
        for index in "01":
            variables = {
                "TEST_TOTAL_SHARDS": "2",
                "TEST_SHARD_INDEX": index,
                "XML_OUTPUT_FILE": "x.xml",
            }
            done = support.python("test_mine.py", cwd=self.root, **variables)
            self.assertEqual(done.returncode, 0, done.stderr)
            names += [
                c.get("name") for c in ElementTree.parse(self.root / "x.xml").iter("testcase")
            ]
        self.assertIn("test_mine_abs_float32_4099", names)
        self.assertLen(names, len(programs(runs.untroubled().results)))
        self.assertEqual(self.calls(), every_call())

    def test_a_switch_that_a_fixture_sets_holds(self):
        self.project(
            "import jax, pytest\nfrom jaxval import testing\n"
            "@pytest.fixture(autouse=True)\ndef x64():\n"
            "    with jax.enable_x64(): yield\n"
            "def kernel(x):\n    assert jax.config.jax_enable_x64\n    return abs(x)\n"
            "test_abs = testing.for_pytest('abs', kernel, dtypes='float32', suite='acl')\n"
        )
        done = self.pytest()
        self.assertEqual(done.returncode, 0, done.stdout)

    def test_the_plugin_imports_nothing_heavy_when_unused(self):
        self.project(
            "import sys\ndef test_light(request):\n"
            "    assert request.config.getoption('jaxval_seed') == 3\n"
            "    assert not {'jax', 'numpy', 'jaxval.testing'} & set(sys.modules)\n"
        )
        done = self.pytest("--jaxval-seed=3")
        self.assertIn("1 passed", done.stdout)
        self.assertNotIn("jaxval: ", done.stdout)


def run_quietly(*classes):
    with contextlib.redirect_stdout(io.StringIO()):
        return testing.main(*classes)


class InProcessTest(support.TestCase):
    def test_our_own_operators_stream_from_the_workers_in_one_go(self):
        class Own(parameterized.TestCase):
            test = testing.for_absl(["neg", "abs"], suite="acl", dtypes="float32", workers=1)

        with mock.patch.object(
            IsolatedRun, "results", autospec=True, side_effect=IsolatedRun.results
        ) as spy:
            outcome = run_quietly(Own)
        self.assertTrue(outcome.wasSuccessful())
        self.assertEmpty(outcome.skipped)
        self.assertGreater(outcome.testsRun, 2)
        spy.assert_called_once()

    def test_running_again_calls_the_kernel_again(self):
        kernels = [troubled_kernels.wrong]

        class Mine(unittest.TestCase):
            test = testing.for_absl(
                "abs",
                lambda x: kernels[-1](x),
                dtypes="float32",
                arrays="numpy",
                shapes=troubled_kernels.SHAPES,
            )

        self.assertLen(run_quietly(Mine).failures, len(programs(runs.untroubled().failures)))
        kernels.append(troubled_kernels.right)
        self.assertTrue(run_quietly(Mine).wasSuccessful())

    def test_what_a_kernel_does_not_support_is_skipped(self):
        def kernel(x):
            if x.ndim > 1:
                raise NotImplementedError("vectors only")
            return abs(x)

        class Mine(unittest.TestCase):
            test = testing.for_absl("abs", kernel, dtypes="float32", arrays="numpy")

        outcome = run_quietly(Mine)
        self.assertTrue(outcome.wasSuccessful())
        self.assertEqual({why for _, why in outcome.skipped}, {"unsupported: vectors only"})

    def test_a_missing_device_fails_every_test(self):
        class Mine(unittest.TestCase):
            test = testing.for_absl("abs", troubled_kernels.right, dtypes="float32", device="gpu")

        refusal = jaxval.UsageError("no gpu")
        with mock.patch("jaxval.runner.session.find_device", side_effect=refusal) as find:
            outcome = run_quietly(Mine)
        self.assertLen(outcome.errors, outcome.testsRun)
        find.assert_called_once()

    @parameterized.parameters(
        ({"op": "abz"}, {}, "Did you mean 'abs'"),
        ({"op": "abs", "dtype": "float32"}, {}, "attribute 'dtype'"),
        ({"op": "abs"}, {"JAXVAL_SEED": "one"}, "JAXVAL_SEED"),
        ({"op": "abs"}, {"JAXVAL_SUITE": "ful"}, "Did you mean 'full'"),
    )
    def test_bad_arguments_are_refused_at_once(self, arguments, environment, words):
        with (
            mock.patch.dict(os.environ, environment),
            self.assertRaisesRegex(jaxval.UsageError, words),
        ):
            testing.for_pytest(**arguments)


if __name__ == "__main__":
    absltest.main()
