"""Integers other than int32, which calls may have and suites do not."""

import itertools

import numpy as np
from absl.testing import absltest, parameterized
from numpy.testing import assert_array_equal

import jaxval
from jaxval import catalog, ops, reference
from jaxval.cases.generate import make_call
from jaxval.core.dtypes import OTHER_INTEGERS
from jaxval.suites.generated import list_series
from jaxval.suites.scope import Scope
from jaxval.targets.interface import own_interface

NAMES = [name for name, op in catalog.operators().items() if "uint64" in op.call_only_dtypes]
LARGE = 2**62 + 3


def drawn_call(name, dtype):
    """The first of its int32 suite, with values of every size."""
    operator, rng, limits = catalog.lookup(name), np.random.default_rng(0), np.iinfo(dtype)
    series = list_series(operator, own_interface(operator), Scope("quick", ("int32",)))[0]
    call, kept = make_call(operator, series.cases(0)[0]), operator.input_dtypes("int32")

    def redrawn(x):
        values = rng.integers(limits.min, limits.max, x.shape, dtype, endpoint=True)
        return np.asarray(values >> rng.integers(0, limits.bits, x.shape, dtype))

    return call.with_inputs(*(x if i in kept else redrawn(x) for i, x in enumerate(call.inputs)))


class OtherIntegersTest(parameterized.TestCase):
    @parameterized.parameters(zip(NAMES, itertools.cycle(OTHER_INTEGERS[::-1])))
    def test_the_operator_passes_and_a_last_bit_fails(self, name, dtype):
        call = drawn_call(name, dtype)
        y = np.asarray(getattr(ops, name)(*call.inputs, **call.attrs))
        self.assertFalse(jaxval.compare(name, y, *call.inputs, **call.attrs).failed)
        self.assertTrue(
            jaxval.compare(name, y ^ y.dtype.type(1), *call.inputs, **call.attrs).failed
        )

    @parameterized.parameters(
        ("add", "uint64", 2**64 - 1, LARGE, LARGE - 1),
        ("sub", "uint8", 3, 5, 254),
        ("mul", "int16", 300, 300, 90_000 - 2**16),
        ("div", "int64", -LARGE, 2, -(LARGE // 2)),
        ("div", "uint64", 2**64 - 1, 3, (2**64 - 1) // 3),
        ("pow", "int64", 3, 39, 3**39),
        ("pow", "int64", -1, -LARGE, -1),
        ("maximum", "int64", LARGE, LARGE - 1, LARGE),
        ("less", "uint64", LARGE - 1, LARGE, True),
    )
    def test_worked_examples(self, name, dtype, a, b, wanted):
        x, y = np.array([a], dtype), np.array([b], dtype)
        for side in (ops, reference):
            result = np.asarray(getattr(side, name)(x, y))
            self.assertEqual(result.tolist(), [wanted])
        self.assertEqual(jaxval.compare(name, result, x, y).status, "pass")
        self.assertEqual(jaxval.compare(name, result ^ result.dtype.type(1), x, y).status, "fail")

    def test_a_division_by_zero_may_give_anything(self):
        x, y = np.int64([LARGE, 7]), np.int64([1, 0])
        self.assertFalse(jaxval.compare("div", np.int64([LARGE, 12345]), x, y).failed)
        self.assertTrue(jaxval.compare("div", np.int64([LARGE - 1, 12345]), x, y).failed)

    def test_padding_must_fit(self):
        with self.assertRaisesRegex(jaxval.UsageError, "that uint8 holds"):
            reference.pad(np.uint8([1]), padding=((1, 1),), value=-1)

    def test_an_extreme_of_truth_values(self):
        x = np.array([[True, False], [True, True]])
        for side in (ops, reference):
            assert_array_equal(side.reduce_min(x, axes=1), [False, True])
        self.assertEqual(jaxval.compare("reduce_min", x.any(1), x, axes=1).status, "fail")


if __name__ == "__main__":
    absltest.main()
