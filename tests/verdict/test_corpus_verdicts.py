"""A part of the corpus. `benchmarks/faults.py` scores all of it, over many seeds."""

import importlib.util

from absl.testing import absltest, parameterized

from benchmarks.faults import jaxval_accepts
from tests.corpus import FAULTY, RIGHT


def some(entries, step):
    return [(entry.name, entry) for entry in entries[::step]]


class CorpusTest(parameterized.TestCase):
    @parameterized.named_parameters(some(FAULTY, 11))
    def test_faulty_kernel_is_caught(self, entry):
        self.assertFalse(jaxval_accepts(entry, seed=0))

    @parameterized.named_parameters(some(RIGHT, 23))
    def test_right_kernel_passes(self, entry):
        if entry.arrays == "torch" and not importlib.util.find_spec("torch"):
            self.skipTest("needs PyTorch")
        self.assertTrue(jaxval_accepts(entry, seed=0))


if __name__ == "__main__":
    absltest.main()
