"""PyTorch functions and modules as specs, through `check_function`."""

import copy
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxval
from jaxval import Input, UsageError, check_function
from jaxval.runner.replay import replay_case
from tests import reproducers

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402

from jaxval.frontends.pytorch.translations import TRANSLATIONS  # noqa: E402

ROWS = Input((6, 40), torch.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def verdict(*arguments, **options):
    return check_function(*arguments, **options).verdict


def rms_norm(x, weight, eps=1e-6):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm = nn.Linear(40, 12), nn.LayerNorm(12)

    def forward(self, x):
        return F.relu(self.norm(self.up(x)))


def test_named_dimensions_shrink_and_replay():
    def short_rows(x, weight):
        squares = x.float()[:, :64].pow(2).sum(-1, keepdim=True) / x.shape[1]
        return weight * (x.float() * torch.rsqrt(squares + 1e-6)).to(x.dtype)

    inputs = Input((3, "width"), torch.bfloat16), Input(("width",), torch.bfloat16)
    assert verdict(rms_norm, rms_norm, *inputs, shapes=[((3, 70), (70,))]) == "right"
    report = check_function(short_rows, rms_norm, *inputs)
    assert report.verdict == "wrong"
    saved = report.shrunk(report.groups[0].leader)
    assert 64 < saved.call.shapes[0][1] < 80
    assert replay_case(saved, short_rows, None, None).failed
    assert replay_case(saved, rms_norm, None, None).ok


@pytest.mark.parametrize(
    ("spec", "example", "ddof"),
    [
        (lambda x: x.var(-1), ROWS.shape, 1),  # on tensors, code of no library is PyTorch's
        (lambda x: x.astype(np.float32).var(-1), ROWS.shape, 0),
        (lambda x: x.var(-1), None, 1),
        (lambda x: x.float().var(dim=-1), None, 1),
        (lambda x: torch.var(x, -1), None, 1),
    ],
)
def test_finds_the_library_of_the_spec(spec, example, ddof):
    x = torch.randn(example) if example else ROWS
    assert verdict(lambda x: torch.var(x, -1, correction=ddof), spec, x) == "right"
    assert verdict(lambda x: torch.var(x, -1, correction=1 - ddof), spec, x) == "wrong"


def test_the_dtypes_are_the_contract():
    x = Input((6, 200), torch.bfloat16)

    def in_half(x):
        e = (x - x.amax(-1, keepdim=True)).exp()
        return e / e.sum(-1, keepdim=True)

    assert verdict(lambda x: x.float().softmax(-1).bfloat16(), nn.Softmax(-1), x) == "right"
    assert check_function(in_half, nn.Softmax(-1), x).needs == {"allow": ["bfloat16-steps"]}
    assert verdict(in_half, in_half, x) == "right"


def test_a_kernel_that_rounds_as_pytorch_does_is_not_wrong():
    x = torch.randn(2, 4, 13).bfloat16()

    def stretched(x):
        return F.interpolate(x, scale_factor=2.5, mode="linear")

    assert verdict(stretched, stretched, x) in ("right", "imprecise")
    assert verdict(lambda x: stretched(x) * 1.03, stretched, x) == "wrong"
    weight, bias = torch.randn(7, 13).bfloat16(), torch.randn(7).bfloat16()
    assert verdict(F.linear, F.linear, x, weight, bias) in ("right", "imprecise")


def test_gradients_of_parameters():
    spec = Block()
    kernel = copy.deepcopy(spec)
    assert verdict(kernel, spec, ROWS, gradients=True) == "right"
    assert verdict(lambda x: spec(x), spec, ROWS, gradients=True) == "right"
    kernel.up.bias.register_hook(lambda gradient: gradient * 1.01)
    report = check_function(kernel, spec, ROWS, gradients=True)
    assert report.verdict == "wrong" and "the gradient of up.bias" in str(report)
    assert all(x.grad is None for x in (*spec.parameters(), *kernel.parameters()))


def test_parameters_are_paired_by_value_or_refused():
    spec = nn.Linear(40, 3)
    weight, bias = (x.detach().clone().requires_grad_() for x in spec.parameters())
    assert verdict(lambda x: x @ weight.T + bias, spec, ROWS, gradients=True) == "right"
    assert verdict(lambda x: x @ weight.T + bias.detach(), spec, ROWS, gradients=True) == "wrong"
    turned = weight.detach().T.clone()
    with pytest.raises(UsageError, match="parameter 'weight' cannot be judged"):
        check_function(lambda x: x @ turned + bias, spec, ROWS, gradients=True)


def test_the_slope_of_relu_is_open_only_at_zero():
    def with_slopes(below, at_zero):
        def kernel(x):
            slope = torch.where(x > 0, 1.0, torch.where(x == 0, at_zero, below))
            return x.detach().relu() + (x - x.detach()) * slope

        return kernel

    assert verdict(with_slopes(0.0, 1.0), torch.relu, ROWS, gradients=True) == "right"
    assert verdict(with_slopes(0.01, 0.0), torch.relu, ROWS, gradients=True) == "wrong"


def test_the_module_is_left_unchanged():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls = nn.BatchNorm1d(40), 0
            self.register_buffer("mean", torch.ones(40))

        def forward(self, x):
            self.calls += 1
            self.mean = 0.5 * self.mean + 0.5 * x.mean(0)
            return self.norm(x) + self.mean * self.calls

    module = Running()
    before = copy.deepcopy(module.state_dict())
    report = check_function(module, module, ROWS)
    assert report.verdict == "right" and "norm.running_mean" in str(report)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.calls == 0 and module.training


def test_updates_in_place():
    def step(weights, momentum, gradient):
        momentum.mul_(0.9).add_(gradient)
        weights[1:].sub_(momentum[1:], alpha=0.1)

    def forgetful(weights, momentum, gradient):
        weights[1:] -= 0.1 * (0.9 * momentum + gradient)[1:]

    def in_jax(weights, momentum, gradient):
        momentum = 0.9 * momentum + gradient
        return jnp.asarray(weights).at[1:].add(-0.1 * momentum[1:]), momentum

    tensors = [torch.randn(6, 40) for _ in range(3)]
    before = copy.deepcopy(tensors)
    assert verdict(step, step, *tensors) == verdict(in_jax, step, ROWS, ROWS, ROWS) == "right"
    assert "the new value of momentum" in str(check_function(forgetful, step, ROWS, ROWS, ROWS))
    torch.testing.assert_close(tensors, before, rtol=0, atol=0)


def test_out_and_keywords():
    def spec(x, *, out, scale):
        return torch.mul(x, scale, out=out)

    def elsewhere(x, *, out, scale):
        return x * scale

    options = {"kwargs": {"out": ROWS, "scale": 0.3}}
    assert verdict(lambda x, out, scale: out.copy_(x * scale), spec, ROWS, **options) == "right"
    assert verdict(elsewhere, spec, ROWS, **options) == "wrong"


def test_int64_is_not_narrowed():
    x = torch.tensor([2**40 + 1, -(2**62) + 3, 7])
    assert verdict(lambda x: x + x // 3, lambda x: x.add(x.floor_divide(3)), x) == "right"
    assert verdict(lambda x: (x.double() + 1).long(), lambda x: x.add(1), x) == "wrong"
    assert verdict(lambda x: x.argmax(1).int(), lambda x: torch.argmax(x, 1), ROWS) == "wrong"


def test_labels_must_be_confined():
    labels = Input((6,), torch.int64, below=40)
    assert verdict(F.cross_entropy, F.cross_entropy, ROWS, labels, gradients=True) == "right"
    with pytest.raises(UsageError, match="target is an index"):
        check_function(F.cross_entropy, F.cross_entropy, ROWS, Input((6,), torch.int64))


def test_ties_are_open_where_pytorch_leaves_them_open():
    def last_first(x):
        values, indices = x.flip(1).sort(dim=1, descending=True, stable=True)
        return values[:, :3], 39 - indices[:, :3]

    def repeating(x):
        values, _ = x.topk(3)
        return values, (x[:, None] == values[..., None]).int().argmax(-1)

    def stable(x):
        return tuple(each[:, :3] for each in x.sort(dim=1, descending=True, stable=True))

    assert verdict(last_first, lambda x: torch.topk(x, 3), ROWS) == "right"
    assert verdict(repeating, lambda x: torch.topk(x, 3), ROWS) == "wrong"
    assert check_function(last_first, stable, ROWS).needs == {"allow": ["any-ties"]}


def test_a_port_to_jax_or_numpy():
    spec = nn.Sequential(nn.Embedding(11, 8), nn.GELU())
    table, tokens = spec[0].weight.detach().numpy(), Input((4, 5), torch.int64, below=11)

    def port(approximate):
        return lambda tokens: jax.nn.gelu(jnp.asarray(table)[tokens], approximate)

    assert verdict(port(False), spec, tokens) == "right"
    assert verdict(port(True), spec, tokens) == "wrong"
    assert verdict(jax.nn.silu, nn.SiLU(), ROWS, gradients=True) == "right"
    assert verdict(lambda x: np.argmax(x, 1), lambda x: torch.argmax(x, 1), ROWS) == "right"
    assert verdict(lambda x: jnp.argmax(x, 1), lambda x: torch.argmax(x, 1), ROWS) == "right"


def test_attention_may_round_its_weights():
    def spec(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def leaking(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, torch.ones(24, 24).tril(1).bool())

    inputs = [Input((1, 2, 24, 16), torch.bfloat16)] * 3
    assert verdict(spec, spec, *inputs) == "right"
    assert verdict(leaking, spec, *inputs) == "wrong"


def test_isolated_with_weights_that_an_import_would_draw_anew(tmp_path, monkeypatch):
    lines = ["import torch", "LAYER = torch.nn.BatchNorm1d(40)", "LAYER.weight.data.normal_()"]
    (tmp_path / "drawn_anew.py").write_text("\n".join([*lines, "def kernel(x): return LAYER(x)"]))
    monkeypatch.syspath_prepend(tmp_path)
    import drawn_anew

    drawn_anew.LAYER.eval()
    options = {"isolate": True, "workers": 1, "gradients": True}
    assert verdict(drawn_anew.kernel, drawn_anew.LAYER, ROWS, **options) == "right"


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (lambda x: F.dropout(x), "aten.bernoulli.*random numbers"),
        (lambda x: x + torch.randn_like(x), "aten.randn_like.*random numbers"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), "dropout_p.*random"),
        (lambda x: torch.abs(x[x > 0]), "aten.nonzero.*decide a shape"),
        (lambda x: torch.abs(x) / x.max().item(), "aten._local_scalar_dense"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "Tensor.numpy.*out of PyTorch"),
        (lambda x: torch.tensor([x.sum(), x.mean()]), "tensor of a list of tensors"),
        (lambda x: torch.lgamma(x), "aten.lgamma"),
    ],
)
def test_refusals_name_the_operator_and_the_line(spec, words):
    line = f"test_torch_specs.py:{spec.__code__.co_firstlineno}"
    with pytest.raises(UsageError, match=f"{words}.* from .*{line}"):
        check_function(torch.abs, spec, ROWS)


def test_a_slip_in_translation_is_no_verdict():
    slip = mock.patch.dict(TRANSLATIONS, tanh=TRANSLATIONS["erf"])
    with slip, pytest.raises(jaxval.TranslationError, match="was not judged"):
        check_function(torch.tanh, torch.tanh, ROWS)


def test_a_fault_in_pytorchs_own_kernel_does_not_stop_the_check():
    def off_in_float32(x):
        y = torch.tanh(x)
        return (
            y * 1.1 if x.dtype == torch.float32 and not torch._C._len_torch_dispatch_stack() else y
        )

    report = check_function(torch.tanh, off_in_float32, ROWS)
    assert report.ok and "right in float64" in str(report)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 13)), max_size=3), st.integers(0, 9))
def test_any_view_is_read_and_written(axes, offset):
    shape, strides = [size for size, _ in axes], [stride for _, stride in axes]
    length = 1 + offset + sum((size - 1) * stride for size, stride in axes)
    places = torch.arange(length).as_strided(shape, strides, offset)

    def spec(x):
        y = torch.neg(x)
        view = y.as_strided(shape, strides, offset)
        before = view.clone()
        if len(set(places.flatten().tolist())) == math.prod(shape):
            view.mul_(2)
        return before, y

    x = torch.arange(1.0, length + 1)
    assert not check_function(spec, spec, x, assume="contiguous").failures


class ReproducerTest(reproducers.TestCase):
    def test_passes_plain_arguments(self):
        source = """
            import torch

            def kernel(x, factor, *, dim):
                return torch.cumsum(x, dim) * factor * 1.01
        """

        def spec(x, factor, dim):
            return torch.cumsum(x, dim) * factor

        report = check_function(self.loaded(source).kernel, spec, ROWS, 0.5, kwargs={"dim": 1})
        script = report.shrunk(report.groups[0].leader).reproducer
        self.assertIn("under_test(inputs[0], 0.5, dim=1)", script)
        self.assert_shows_wrong_values(script, reproducers.COPIED)


def test_several_modules_and_modules_in_containers():
    def layered(layers, is_linked=True):
        def function(x):
            bias = layers["up"].bias if is_linked else layers["up"].bias.detach()
            return layers["down"](F.linear(x, layers["up"].weight, bias).tanh())

        return function

    layers = {"up": nn.Linear(40, 40), "down": nn.Linear(40, 40)}
    turned, x = dict(reversed(copy.deepcopy(layers).items())), torch.randn(6, 40)
    assert verdict(layered(turned), layered(layers), x, gradients=True) == "right"
    assert verdict(layered(turned, False), layered(layers), x, gradients=True) == "wrong"
    norms = nn.Sequential(nn.LayerNorm(40), nn.Tanh(), nn.LayerNorm(40))
    assert verdict(nn.Sequential(copy.deepcopy(norms)), norms.forward, x, gradients=True) == "right"


def test_state_that_is_bound_anew():
    class Averaging(nn.Module):
        def __init__(self):
            super().__init__()
            self.seen, self.scale = [], nn.Parameter(torch.ones(40))

        def forward(self, x):
            self.seen.append(x.mean(0))
            self.scale.data = self.scale.data / 2
            return x * self.scale + torch.stack(self.seen).sum(0)

    module = Averaging()
    assert verdict(copy.deepcopy(module), module, ROWS) == verdict(module, module, ROWS) == "right"
    assert not module.seen and module.scale.min() == 1


def test_an_updated_input_that_is_returned_must_be_the_new_one():
    def spec(x, residual):
        return torch.tanh(residual.add_(x)), residual

    def stale(x, residual):
        old = residual.clone()
        return spec(x, residual)[0], old

    assert verdict(lambda x, r: (spec(x, r)[0], r.clone()), spec, ROWS, ROWS) == "right"
    assert verdict(stale, spec, ROWS, ROWS) == "wrong"


@pytest.mark.parametrize(
    "spec",
    [
        lambda x: x > torch.tensor(0.999),
        lambda x: x * torch.arange(1000, 1040),
        lambda x: x + torch.tensor(0.3001),
        torch.compile(lambda x: torch.tanh(x), backend="eager"),
    ],
)
def test_passes_against_itself_in_bfloat16(spec):
    assert verdict(spec, spec, Input((6, 40), torch.bfloat16)) == "right"


def test_scaled_products():
    a, b = Input((16, 32), torch.float8_e4m3fn), Input((48, 32), torch.float8_e4m3fn)
    scale = torch.tensor(0.37, device="cuda" if torch.cuda.is_available() else "cpu")
    has_public = scale.is_cuda or torch.__version__ >= "2.16"

    def private(a, b):
        return torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.bfloat16)

    def public(a, b):
        return F.scaled_mm(a, b.T, scale, F.ScalingType.TensorWise, scale, F.ScalingType.TensorWise)

    def plain(factor):
        return lambda a, b: (torch.mm(a.float(), b.float().T) * factor).bfloat16()

    for spec in (private, public) if has_public else [private]:
        assert verdict(plain(scale * scale), spec, a, b) == "right"
        assert verdict(plain(scale), spec, a, b) == "wrong"
