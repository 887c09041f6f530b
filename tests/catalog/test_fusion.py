from absl.testing import absltest, parameterized

import jaxval
from jaxval import catalog, reference
from jaxval.core.dtypes import element_type
from jaxval.runner.settings import Settings

CHAIN = "conv2d+add+activation+pool2d"


def staged(fault=None):
    """The chain from NumPy operators, each of which rounds its result."""

    def kernel(x, w, addend, *, kind, window, activation, out_qinfo=None):
        def stored(y):
            return (
                y if isinstance(y, jaxval.QArray) else y.astype(element_type(x.dtype.name).storage)
            )

        def pooled(y, **options):
            return stored(reference.pool2d(y, kind=kind, window=window, stride=window, **options))

        y = stored(reference.conv2d(x, w))
        if fault == "activation_first":
            y = stored(
                reference.add(stored(reference.activation(y, activation=activation)), addend)
            )
        else:
            y = stored(reference.add(y, addend))
            if fault == "pool_first":
                return stored(
                    reference.activation(pooled(y), activation=activation, out_qinfo=out_qinfo)
                )
            y = stored(reference.activation(y, activation=activation))
        return pooled(y, out_qinfo=out_qinfo)

    return kernel


class FusionTest(parameterized.TestCase):
    @parameterized.parameters(*catalog.chains())
    def test_our_chains_pass_as_one_program(self, name):
        report = jaxval.check(name, suite="fusion", dtypes=["bfloat16", "qasymm8"])
        report.assert_ok()
        self.assertNotIn("call", {result.case.program.mode for result in report.results})

    @parameterized.product(
        fault=[None, "activation_first", "pool_first"], dtype=["float16", "qasymm8_signed"]
    )
    def test_a_wrong_order_is_caught(self, fault, dtype):
        report = jaxval.check(CHAIN, staged(fault), dtypes=[dtype], arrays="numpy")
        self.assertEqual({f.reason for f in report.failures}, {"wrong values"} if fault else set())
        self.assertEqual(report.ok, fault is None)

    def test_an_operator_selects_the_chains_that_hold_it(self):
        self.assertEqual(Settings(suite="fusion").ops, tuple(catalog.chains()))
        self.assertEqual(
            Settings(suite="fusion", ops=("pool2d",)).ops, (CHAIN, "conv2d+pool2d+activation")
        )
        with self.assertRaisesRegex(jaxval.UsageError, "no chain .* holds neg"):
            Settings(suite="fusion", ops=("neg",))
        with self.assertRaisesRegex(jaxval.UsageError, "stands for one of"):
            Settings(suite="fusion", ops=("conv2d",), kernel=abs)


if __name__ == "__main__":
    absltest.main()
