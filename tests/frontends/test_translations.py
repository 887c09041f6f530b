"""Each PyTorch spec of the table, as a graph, against PyTorch itself in float64."""

import numpy as np
import pytest

from jaxval import UsageError
from jaxval.bounds.model import Model
from jaxval.core.call import Call
from jaxval.frontends.reading import Reading

torch = pytest.importorskip("torch")

from tests.torch_specs import SPECS  # noqa: E402

# With the operator that each refusal must name.
REFUSED = {
    "elementwise/error_functions": "aten.erfinv",
    "elementwise/gamma_functions": "aten.lgamma",
    "spatial/bilinear_antialias": "aten._upsample_bilinear2d_aa",
}
REFUSED_GRADIENTS = {
    "layers/embedding_bag": "aten._embedding_bag_backward",
    "losses/multi_margin": "aten.multi_margin_loss_backward",
}
NEEDING_A_RECENT_TORCH = ("products/bilinear", "reductions/aminmax")
# PyTorch's float64 gradient of hardsigmoid has that constant.
WITH_A_FLOAT32_SIXTH = ("blocks/squeeze_excite", "elementwise/hard_gates")


def read(function, inputs, gradients):
    options = {"keywords": (), "device": None, "refilled": (), "keeps_views": False, "extras": ()}
    reading = Reading(
        function, inputs, gradients=gradients, kernel=function, arrays="torch", model=Model(),
        suite="quick", **options,
    )  # fmt: skip
    return reading.spec()[0]


@pytest.mark.parametrize("name", sorted(SPECS.keys() - REFUSED.keys()))
def test_values_and_gradients(name):
    if name in NEEDING_A_RECENT_TORCH and torch.__version__ < "2.16":
        pytest.skip("this PyTorch has no formula or no gradient for it")
    gradients = SPECS[name].has_gradients and name not in REFUSED_GRADIENTS
    spec = read(*SPECS[name].make(torch.float64), gradients)
    rng, slots = np.random.default_rng(0), spec.first.inputs
    cotangents = [rng.normal(size=x.shape).astype(x.dtype) for x in slots[len(spec.given) :]]
    call = Call((*spec.given.values(), *cotangents), {})
    steps = spec.first.all_steps()
    # Some specs cast to a narrower type themselves, and the exact value leaves that out.
    unit = max((step.format.unit for step in steps if step.is_float), default=0)
    unit = 2.0**-24 if name in WITH_A_FLOAT32_SIXTH else unit
    pairs = zip(
        spec.bound(call, Model()), spec.front.real(spec.flat, call.inputs).as_it_is(), strict=True
    )
    for (bound, real), slot in zip(pairs, spec.first.outputs, strict=True):
        assert (slot.shape, slot.dtype) == (real.shape, real.dtype)
        real = real.astype(np.float64)
        size = np.max(np.abs(real), initial=1, where=np.isfinite(real))
        np.testing.assert_allclose(bound.value, real, rtol=0, atol=size * max(1e-11, 8 * unit))


@pytest.mark.parametrize(("name", "operator"), (REFUSED | REFUSED_GRADIENTS).items())
def test_refusals_name_the_operator(name, operator):
    with pytest.raises(UsageError, match=f"no error model for {operator}"):
        read(*SPECS[name].make(torch.float32), gradients=name in REFUSED_GRADIENTS)
