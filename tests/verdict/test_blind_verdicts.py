"""A sample of the blind corpus. `benchmarks.blind` scores all of it."""

import importlib

import pytest
from absl.testing import absltest, parameterized

pytest.importorskip("torch")
ENTRIES = importlib.import_module("tests.blind_corpus.first").ENTRIES
SAMPLE = {each.kind: each for each in reversed(ENTRIES) if each.kind in ("attribute", "memory")}


class BlindCorpusTest(parameterized.TestCase):
    @parameterized.named_parameters(SAMPLE.items())
    def test_the_fault_is_caught_and_its_twin_passes(self, entry):
        self.assertIn(entry.check(entry.faulty).verdict, ("wrong", "imprecise"))
        entry.check(entry.right).assert_ok()


if __name__ == "__main__":
    absltest.main()
