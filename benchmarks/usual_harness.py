"""The baseline: an absl test for each of ACL's cases that jits, runs the reference and compares."""

import functools

import jax
import numpy as np
from absl.testing import absltest, parameterized

from benchmarks.tolerances import allclose_limits, as_float64
from jaxval import catalog, ops, reference
from jaxval.cases.generate import make_call
from jaxval.runner.plan import make_plan
from jaxval.runner.settings import Settings
from jaxval.targets.interface import own_interface

_INTERFACES = {name: own_interface(op) for name, op in catalog.operators().items()}
CASES = list(make_plan(Settings(suite="acl"), _INTERFACES).cases())


class UsualTest(parameterized.TestCase):
    @parameterized.named_parameters((case.id, case) for case in CASES)
    def test_case(self, case):
        op = case.program.op
        call = make_call(catalog.lookup(op), case)
        actual = jax.jit(functools.partial(getattr(ops, op), **call.attrs))(*call.inputs)
        expected = getattr(reference, op)(*call.inputs, **call.attrs)
        limits = allclose_limits(call.dtype)
        np.testing.assert_allclose(as_float64(actual), as_float64(expected), **limits)


if __name__ == "__main__":
    absltest.main()
