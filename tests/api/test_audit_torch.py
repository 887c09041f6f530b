import contextlib
import copy
import ctypes
import dataclasses
import gc
import runpy
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import jaxval
from jaxval.cases.saved import SavedCase
from jaxval.runner.replay import replay_case

torch = pytest.importorskip("torch")
nn, F, aten = torch.nn, torch.nn.functional, torch.ops.aten
TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode
tree_map_only = torch.utils._pytree.tree_map_only


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).view(2, -1, 3, 2, 8).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + F.gelu(self.out(mixed.transpose(1, 2).flatten(2)))


@dataclasses.dataclass
class Output:
    logits: object


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.blocks = nn.Embedding(20, 16), nn.ModuleList(Block() for _ in range(3))

    def forward(self, ids, scale=1.0):
        x = self.table(ids) * scale
        for block in self.blocks:
            x = block(x)
        return Output(x)


IDS = torch.arange(10).view(2, 5)


def convnet():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 4))


def scaled(result, factor=1.002):
    return (scaled(result[0], factor), *result[1:]) if type(result) is tuple else result * factor


class Spoiling(TorchDispatchMode):
    """Changes the result of an operator: at its `turn`th call, or at all."""

    def __init__(self, name, turn=None, change=scaled):
        super().__init__()
        self.name, self.turn, self.change, self.calls = name, turn, change, 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.overloadpacket.__name__ != self.name:
            return result
        self.calls += 1
        return self.change(result) if self.turn in (None, self.calls) else result


@contextlib.contextmanager
def overridden(name, kernel):
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(name, kernel, "CPU")
        yield


def failed(audit):
    return [(each.primitive, each.source.partition(",")[0]) for each in audit.failures]


def test_each_operator_has_a_result_that_names_its_layer_and_line():
    model = Decoder()
    audit = jaxval.audit(model, ids=IDS, kwargs={"scale": 2.0})
    audit.assert_ok()
    assert torch.equal(audit.output.logits, model(IDS, 2.0).logits)
    assert audit.header["departure"] == "The untouched model gives the same output."
    counts = {"addmm": 6, "native_layer_norm": 3, "_scaled_dot_product_flash_attention_for_cpu": 3}
    assert {name: audit.judged[name] for name in counts} == counts
    assert audit.judged["permute"] == 3
    assert len(audit.results) == audit.judged.total()
    last = [each for each in audit.results if each.primitive == "addmm"][-1]
    assert last.id == "addmm/float32/16_10x16_16x16/blocks.2.out/1"
    assert last.source.startswith("blocks.2.out, ")
    assert "test_audit_torch.py:" in last.source
    assert last.source.endswith("(Block.forward)")


@pytest.mark.parametrize(
    ("name", "turn", "layer"),
    [
        ("addmm", 4, "blocks.1.out"),
        ("native_layer_norm", 3, "blocks.2.norm"),
        ("_scaled_dot_product_flash_attention_for_cpu", 2, "blocks.1"),
        ("embedding", 1, "table"),
        ("permute", 1, "blocks.0"),
    ],
)
def test_a_mode_that_spoils_one_step_is_found_there_alone(name, turn, layer):
    model = Decoder()
    with Spoiling(name, turn):
        assert failed(jaxval.audit(model, IDS)) == [(name, layer)]


def test_a_mode_that_the_model_enters_is_a_kernel_too():
    class Spoiled(nn.Linear):
        def forward(self, x):
            with Spoiling("addmm"):
                return super().forward(x)

    model = nn.Sequential(nn.Linear(8, 8), Spoiled(8, 8), nn.Linear(8, 8))
    methods = dict(vars(torch.Tensor)), dict(vars(TorchDispatchMode))
    assert failed(jaxval.audit(model, torch.randn(2, 8))) == [("addmm", "1")]
    assert (vars(torch.Tensor), vars(TorchDispatchMode)) == methods


def test_a_known_failure_may_name_a_layer():
    model = Decoder()
    with Spoiling("addmm", 4, lambda y: y * 1.0002):
        audit = jaxval.audit(model, IDS, known={"addmm/*/blocks.1.out": "rounds"})
    assert [each.status for each in audit.results if not each.ok] == ["known"]


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode])
def test_a_tensor_subclass_that_spoils_its_own_products_is_found(context):
    class Wrapper(torch.Tensor):
        @staticmethod
        def __new__(cls, inner, factor):
            made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride())
            made.inner, made.factor = inner, factor
            return made

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            own = next(x for x in args if isinstance(x, cls))
            result = op(*tree_map_only(cls, lambda x: x.inner, args), **kwargs or {})
            if op in (aten.addmm.default, aten.linear.default):
                return result * own.factor
            return cls(result, own.factor) if op.is_view else result

    def audited(factor):
        model = Decoder().requires_grad_(False)
        layer = model.blocks[1].qkv
        layer.weight = nn.Parameter(Wrapper(layer.weight.data, factor), requires_grad=False)
        with context():
            return jaxval.audit(model, IDS)

    audited(1.0).assert_ok()
    assert [layer for _, layer in failed(audited(1.002))] == ["blocks.1.qkv"]


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode])
def test_an_overridden_kernel_is_found(context):
    def gelu(x, approximate="none"):
        return aten.gelu.out(x, approximate="tanh", out=torch.empty_like(x))

    model = Decoder()
    with overridden("gelu", gelu), context():
        assert failed(jaxval.audit(model, IDS)) == [("gelu", f"blocks.{i}") for i in range(3)]


def test_tf32_is_found_in_a_sum_that_is_too_long_to_show_it():
    class Narrowing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is aten.mm.default:
                args = [(x.view(torch.int32) + 2**12 & -(2**13)).view(torch.float32) for x in args]
            return op(*args, **kwargs or {})

    x, w = torch.randn(4, 4096), torch.randn(4096, 16)
    with Narrowing():
        (failure,) = jaxval.audit(torch.mm, x, w).failures
        jaxval.audit(torch.mm, x, w, operands="tf32").assert_ok()
    assert "TF32" in failure.cause
    assert "zeroed" in failure.notes[0]


def updates(x, y):
    z = torch.empty(0)
    torch.add(x, y, out=z)
    z[:, ::2].mul_(y[0, ::2])
    x.add_(x.t().expand(4, 4).clone())
    return z.unsqueeze_(0), *torch.sort(z, out=(torch.empty(0), torch.empty(0, dtype=torch.long)))


def branches(x, y):
    while x.abs().max().item() > 0.5:
        x = x / 2
    kept = x > 0
    y[kept] = x[kept] * 2
    values, counts = (x * 9).long().unique(return_counts=True)
    return y, kept.nonzero(), values.repeat_interleave(counts), torch.equal(x, y)


def integers(x, y):
    large = torch.arange(16).view(4, 4) * 2**55 + (x * 9).long()
    return large // 7, (x > y) & torch.ones(4, 4, dtype=torch.bool).tril()


@pytest.mark.parametrize(
    ("function", "name", "change"),
    [
        (updates, "add", lambda y: y.mul_(1.001)),
        (updates, "mul_", lambda y: y.mul_(1.001)),
        (branches, "_local_scalar_dense", lambda y: y * 1.001),
        (branches, "nonzero", lambda y: y[:-1]),
        (branches, "index", lambda y: y.flip(0)),
        (branches, "equal", lambda y: not y),
        (integers, "arange", lambda y: y.flip(0)),
        (integers, "floor_divide", lambda y: y + 1),
        (integers, "tril", lambda y: y.logical_not()),
    ],
)
def test_updates_branches_and_integers_are_judged(function, name, change):
    inputs = torch.randn(4, 4), torch.randn(4, 4)
    plain, audited = copy.deepcopy(inputs), copy.deepcopy(inputs)
    expected, audit = function(*plain), jaxval.audit(function, *audited)
    audit.assert_ok()
    torch.testing.assert_close((audit.output, audited), (expected, plain), rtol=0, atol=0)
    with Spoiling(name, 1, change):
        assert [each.primitive for each in jaxval.audit(function, *inputs).failures] == [name]


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_kernels_are_those_of_the_callers_mode(context):
    model, x = convnet().eval(), torch.randn(2, 3, 8, 8)
    with context():
        audit, expected = jaxval.audit(model, x), model(x)
    audit.assert_ok()
    assert torch.equal(audit.output, expected)
    dtypes = {each.primitive: each.dtype for each in audit.results}
    assert dtypes["convolution"] == dtypes["addmm"] == str(expected.dtype).removeprefix("torch.")


def test_a_step_of_training_leaves_the_state_of_one_call():
    def step(model, x):
        model(x).square().mean().backward()
        with torch.no_grad():
            torch._foreach_add_([*model.parameters()], [p.grad for p in model.parameters()])

    audited, x = convnet(), torch.randn(2, 3, 8, 8)
    step(plain := copy.deepcopy(audited), x)
    audit = jaxval.audit(step, audited, x)
    audit.assert_ok()
    assert "not also run untouched" in audit.header["departure"]
    torch.testing.assert_close(audited.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert torch.equal(audited[0].weight.grad, plain[0].weight.grad)


def test_an_attribute_that_counts_calls_counts_one():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    jaxval.audit(model := Counting(), torch.randn(4)).assert_ok()
    assert model.calls == 1


def attention_gradient(x):
    q = x.view(2, 2, 5, 8).clone().requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(F.scaled_dot_product_attention(q, q, q).square().sum(), q)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (
            lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(),
            "_transformer_encoder_layer_fwd",
        ),
        (lambda: nn.LSTM(16, 8), "mkldnn_rnn_layer"),
        (lambda: attention_gradient, "_scaled_dot_product_flash_attention_for_cpu_backward"),
    ],
)
def test_a_fused_layer_is_judged_as_it_runs(make, name):
    model, x = make(), torch.randn(2, 5, 16)
    with torch.no_grad():
        audit = jaxval.audit(model, x)
        audit.assert_ok()
        if not audit.judged[name]:
            pytest.skip("this build of PyTorch has no such kernel")
        with Spoiling(name):
            assert [each.primitive for each in jaxval.audit(model, x).failures] == [name]


@pytest.mark.parametrize(
    ("kernel", "arguments"),
    [
        ("flash_attention", {"is_causal": True}),
        ("efficient_attention", {"attn_bias": None, "compute_log_sumexp": False}),
        ("cudnn_attention", {"attn_bias": torch.randn(5, 5), "compute_log_sumexp": False}),
    ],
)
def test_the_attention_kernels_of_a_gpu_are_judged(kernel, arguments):
    operator = getattr(aten, f"_scaled_dot_product_{kernel}").default
    options = {"attn_mask": arguments.get("attn_bias"), "is_causal": "is_causal" in arguments}

    def audited(factor):
        def on_the_cpu(q, k, v, *args, **kwargs):
            y = F.scaled_dot_product_attention(q, k, v, **options) * factor
            rest, state = operator._schema.returns[1:], torch.zeros(2, dtype=torch.uint64)
            return y, *(state if str(each.type) == "Tensor" else 5 for each in rest)

        with overridden(operator.__name__.removesuffix(".default"), on_the_cpu):
            return jaxval.audit(lambda *qkv: operator(*qkv, **arguments)[0], *inputs)

    inputs = torch.randn(3, 1, 2, 5, 8)
    audited(1.0).assert_ok()
    assert audited(1.002).failures


def test_pytorchs_own_rounding_of_a_constant_is_only_imprecise():
    x = torch.randn(64).bfloat16()
    assert jaxval.audit(lambda x: x + 0.1, x).verdict != "wrong"
    jaxval.audit(lambda x: x + 0.1, x, allow="bfloat16-steps").assert_ok()


def test_a_step_that_saturates_is_proved_on_other_values():
    x = torch.cat([torch.linspace(-12, -5, 64), torch.ones(2)])
    assert not jaxval.audit(F.gelu, x).ok
    audit = jaxval.audit(lambda x: F.gelu(x + 0.25), x)
    audit.assert_ok()
    assert "normal values" in audit.results[1].notes[0]


@torch.library.custom_op("jaxval_test::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(np.tanh(x.numpy()))


def through_a_pointer(x):
    """As an extension does it, with no method of a tensor's."""
    y = torch.empty_like(x)
    ctypes.memmove(y.untyped_storage().data_ptr(), x.untyped_storage().data_ptr(), x.nbytes)
    return y


def in_a_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.tanh, x).result()


@pytest.mark.parametrize(
    ("step", "why"),
    [
        (doubled, "jaxval_test.doubled"),
        (ThroughNumpy.apply, "left PyTorch"),
        (through_a_pointer, "written outside"),
        (lambda x: (x.data_ptr(), x)[1], "handed to code"),
        (in_a_thread, "another thread"),
        (F.dropout, "random numbers"),
        (lambda x: x.to_sparse().to_dense(), "sparse"),
        (lambda x: torch.as_strided_copy(x[1:], (2,), (3,), 0), "on a view"),
        (lambda x: torch.ops.higher_order.cond(True, torch.sin, torch.cos, (x,)), "higher-order"),
        (torch.lgamma, "aten.lgamma"),
    ],
)
def test_what_cannot_be_judged_is_listed(step, why):
    audit = jaxval.audit(lambda x: step(x * 2) + 1, torch.randn(8))
    assert audit.verdict == "unjudged"
    assert why in audit.skipped[0]


def test_an_autograd_function_of_operators_is_judged_by_those():
    class Squared(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * x * torch.tensor([1.0, 2.0])

    audit = jaxval.audit(Squared.apply, torch.randn(2, requires_grad=True))
    audit.assert_ok()
    assert audit.judged["mul"] == 2


def test_an_untouched_model_that_takes_another_path_is_not_ok():
    def model(x, error):
        is_watched = torch._C._len_torch_dispatch_stack()
        return {"y": x * (2 if is_watched else 2 + error)}

    near, far = (jaxval.audit(model, torch.arange(4.0), error) for error in (1e-6, 0.02))
    assert (near.verdict, far.verdict) == ("right", "unjudged")
    words = "output y departs in 3 of 4 elements, most at [3], by 1% of the largest"
    assert words in far.header["departure"]
    assert "departs" in near.header["departure"]


def exit_status(script, *arguments):
    with (
        mock.patch.object(sys, "argv", [str(script), *arguments]),
        pytest.raises(SystemExit) as end,
    ):
        runpy.run_path(str(script), run_name="__main__")
    return end.value.code


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_failure_has_a_saved_case_and_a_script_of_one_operator(dtype, tmp_path):
    model, x = nn.Linear(3, 2, dtype=dtype), torch.randn(2, 3, dtype=dtype)
    with Spoiling("addmm", change=lambda y: y * 1.05):
        audit = jaxval.audit(model, x)
    audit.save(tmp_path)
    (case,), (script,) = tmp_path.glob("failures/*"), tmp_path.glob("reproducers/*")
    saved = SavedCase.load(case)
    assert replay_case(saved, None).status == "fail"

    text = script.read_text()
    assert "torch.ops.aten.addmm.default(" in text
    imported = {line.split()[1] for line in text.splitlines() if line.startswith("import ")}
    assert imported - sys.stdlib_module_names == {"numpy", "torch"}
    assert (exit_status(script), exit_status(script, "--run")) == (1, 0)
    with Spoiling("addmm", change=lambda y: y * 1.05):
        assert exit_status(script, "--run") == 1


def test_a_fault_of_pytorchs_own_kernel_is_reproduced_by_calling_it(tmp_path):
    x = (4096 + torch.randn(1, 4, 8, 8)).contiguous(memory_format=torch.channels_last)
    audit = jaxval.audit(lambda x: F.group_norm(x, 2), x)
    if audit.ok:
        pytest.skip("this release keeps the variance")
    audit.save(tmp_path)
    (script,) = tmp_path.glob("reproducers/*")
    assert "RECORDED" not in script.read_text()
    assert exit_status(script) == 1


def test_layers_share_their_traces_and_no_tensor_is_kept():
    from jaxval.frontends.pytorch.front import TorchFront

    model, made = nn.Sequential(*(nn.Linear(16, 16) for _ in range(6))), []
    for layer in model:
        layer.register_forward_hook(lambda _, x, y: made.append(weakref.ref(y.untyped_storage())))
    spy = mock.patch.object(TorchFront, "trace", autospec=True, side_effect=TorchFront.trace)
    with spy as trace, torch.no_grad():
        audit = jaxval.audit(model, np.ones((2, 16), np.float32))
    gc.collect()
    assert (audit.ok, trace.call_count) == (True, 1)
    assert sum(each() is not None for each in made) == 1


def test_bad_arguments_are_refused():
    with pytest.raises(jaxval.UsageError, match="is on meta"):
        jaxval.audit(torch.tanh, torch.ones(2, device="meta"))
    with pytest.raises(jaxval.UsageError, match="kwargs must map"):
        jaxval.audit(torch.tanh, torch.ones(2), kwargs=[1])
