"""A sample of the blind corpus. `benchmarks.blind` scores all of it."""

import importlib

import pytest
from absl.testing import absltest, parameterized

pytest.importorskip("torch")
ENTRIES = importlib.import_module("tests.blind_corpus.first").ENTRIES
FIRST_OF_EACH_KIND = {entry.kind: entry for entry in reversed(ENTRIES)}


class BlindCorpusTest(parameterized.TestCase):
    @parameterized.named_parameters(FIRST_OF_EACH_KIND.items())
    def test_the_fault_is_caught_and_its_twin_passes(self, entry):
        self.assertIn(entry.check(entry.faulty).verdict, ("wrong", "imprecise"))
        entry.check(entry.right).assert_ok()


if __name__ == "__main__":
    absltest.main()
