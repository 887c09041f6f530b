"""PyTorch in float64 agrees with each float reference, on the catalogue's own cases.

Both sides are exact to about 2^-53 of their terms. They must agree to within 2^-12 of what a
float32 kernel is allowed, or to within 2^-40 of the result where it is allowed nothing. Where
an input is NaN or infinite, PyTorch may also give any outcome that the bound names as right, such
as NaN for an infinite weight over padding.
"""

from importlib.util import find_spec

import numpy as np
from absl.testing import absltest, parameterized

from jaxval import catalog
from jaxval.bounds.model import Model
from jaxval.cases.generate import make_call
from jaxval.core.quantized import values_of
from jaxval.runner.plan import make_plan
from jaxval.runner.settings import Settings
from jaxval.targets.interface import Interface
from jaxval.verdict.blocks import as_tuple

HAS_TORCH = find_spec("torch") is not None
if HAS_TORCH:
    import torch

    from tests.torch_counterparts import COUNTERPARTS, Inexpressible

    torch.set_num_threads(1)

FLOAT_OPERATORS = [
    name
    for name, op in catalog.operators().items()
    if catalog.is_builtin(op)
    if "float32" in op.dtypes
    if name != "quantize_blocks"  # tests/blocks holds it to torchao
]
_MOST_ELEMENTS = 6000
_NOT_ABOUT_THE_RESULT = ("mixed_precision", "layout", "arithmetic", "saturate", "round_mode")


def cases_of(operator):
    """Those that a NumPy kernel gets, which names every attribute."""
    settings = Settings(ops=(operator.name,), dtypes=("float32",), opt_in=("per_channel",))
    interface = Interface(frozenset(operator.attribute_names), arrays="numpy")
    cases = make_plan(settings, {operator.name: interface}).cases()
    return [case for case in cases if case.program.elements <= _MOST_ELEMENTS]


def in_torch(operator, call):
    """The counterpart's outputs. Channels, and heads, come first for it."""
    tensors = [
        torch.tensor(x.astype(np.float64) if x.dtype.kind == "f" else x) for x in call.inputs
    ]
    attrs = {
        name: value
        for name, value in call.attrs.items()
        if name not in _NOT_ABOUT_THE_RESULT and (name != "out_qinfo" or value)
    }
    layout = call.attrs.get("layout", "")
    axis = 2 if layout == "BSHD" else -1 if layout.endswith("C") else None
    if axis:
        for i in range(3 if layout == "BSHD" else 1):
            tensors[i] = tensors[i].movedim(axis, 1).contiguous()
        if operator.name.startswith("conv"):
            tensors[1] = tensors[1].movedim((-1, -2), (0, 1))
    outputs = as_tuple(COUNTERPARTS[operator.name](*tensors, **attrs))
    return [(y.movedim(1, axis) if axis else y).double().numpy() for y in outputs]


@np.errstate(all="ignore")
def disagreement(operator, call, theirs):
    ours = as_tuple(operator.reference(*call.inputs, **call.attrs))
    for i, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
        mine = np.asarray(values_of(mine), np.float64)
        if mine.shape != other.shape:
            return f"shape {mine.shape}, but {other.shape} in PyTorch"
        gap = np.abs(mine - other)
        same = (mine == other) | (np.isnan(mine) & np.isnan(other))
        same |= np.isfinite(gap) & (gap <= 2.0**-40 * np.abs(mine))
        if not same.all():
            bound = as_tuple(operator.bound(call, Model()))[i]
            same |= np.isfinite(gap) & (gap <= 2.0**-13 * (bound.high - bound.low))
            if not all(np.isfinite(x).all() for x in call.inputs):
                for low, high, where in bound.others:
                    same |= where & (
                        (low <= other) & (other <= high) | np.isnan(low) & np.isnan(other)
                    )
        if not same.all():
            return f"{mine[~same][:3]}, but {other[~same][:3]} in PyTorch"
    return ""


@absltest.skipUnless(HAS_TORCH, "needs the torch extra")
class TorchTest(parameterized.TestCase):
    def test_every_float_operator_has_a_counterpart(self):
        self.assertCountEqual(COUNTERPARTS, FLOAT_OPERATORS)

    @parameterized.parameters(FLOAT_OPERATORS)
    def test_the_reference_agrees(self, name):
        operator, found, compared = catalog.lookup(name), [], 0
        cases = cases_of(operator)
        for case in cases:
            call = make_call(operator, case)
            try:
                theirs = in_torch(operator, call)
            except Inexpressible:
                continue
            compared += 1
            if why := disagreement(operator, call, theirs):
                found.append(f"{case.id}: {why}")
        self.assertFalse(found, "\n".join(found))
        self.assertGreater(compared, max(len(cases) / 3, 20))


if __name__ == "__main__":
    absltest.main()
