"""Times whole checks at production sizes, beside PyTorch in float64 with `assert_close`.

python -m benchmarks.real_sizes [NAME ...] [--shrink N]

Each check runs in a new process with a cold cache. The usual check makes normal inputs, calls the
kernel, and compares with the spec in float64, once on the CPU and once on the GPU if there is one.
The Llama layer needs `transformers`.
"""

import argparse
import copy
import os
import tempfile
import time

import torch
import torch.nn.functional as F

import jaxval
from benchmarks.processes import in_processes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def floats(*shape):
    return jaxval.Input(shape, torch.bfloat16)


def rms_norm(x, gain):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * gain).to(x.dtype)


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def cross_entropy(x, weights, labels):
    logits = x @ weights.T
    return F.cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)), labels)


def llama_layer(shrink):
    from transformers.models.llama import modeling_llama as llama

    width, tokens = 4096 // shrink, 2048 // shrink
    config = llama.LlamaConfig(
        hidden_size=width,
        intermediate_size=14336 // shrink,
        num_attention_heads=32 // shrink,
        num_key_value_heads=max(8 // shrink, 1),
        attn_implementation="sdpa",
    )
    with torch.device(DEVICE):
        layer = llama.LlamaDecoderLayer(config, 0).bfloat16()
        angles = llama.LlamaRotaryEmbedding(config)(
            torch.empty(0).bfloat16(), torch.arange(tokens)[None]
        )
    return layer, [floats(1, tokens, width)], {"kwargs": {"position_embeddings": angles}}


def loss(shrink):
    tokens, width, words = (size // shrink for size in (2048, 4096, 128256))
    labels = jaxval.Input((tokens,), torch.int64, below=words)
    return cross_entropy, [floats(tokens, width), floats(words, width), labels], {"gradients": True}


CHECKS = {
    "rms_norm": lambda n: (rms_norm, [floats(2048 // n, 4096), floats(4096)], {}),
    "matmul": lambda n: (torch.mm, [floats(4096 // n, 4096 // n)] * 2, {}),
    "attention": lambda n: (attention, [floats(1, 8, 2048 // n, 128)] * 3, {}),
    "long_attention": lambda n: (attention, [floats(1, 32, 8192 // n, 128)] * 3, {}),
    "cross_entropy": loss,
    "llama_layer": llama_layer,
}
"""Each takes what its sizes are divided by, and gives a spec, its inputs and the options."""


def usual_check(spec, inputs, options, device):
    """Its tolerance is infinite, as only its time counts."""

    def results(function, tensors, keywords):
        leaves = [x.requires_grad_() for x in tensors if x.is_floating_point() and gradients]
        with torch.set_grad_enabled(gradients):
            output = function(*tensors, **keywords)
        return output, *(torch.autograd.grad(output, leaves) if gradients else ())

    def widened(x):
        return x.detach().to(device, torch.float64 if x.is_floating_point() else x.dtype)

    gradients, keywords = options.get("gradients", False), options.get("kwargs", {})
    is_module = isinstance(spec, torch.nn.Module)
    reference = copy.deepcopy(spec).to(device, torch.float64) if is_module else spec
    started = time.perf_counter()
    with torch.device(DEVICE):
        tensors = [
            torch.randint(x.below, x.shape) if x.below else torch.randn(x.shape).bfloat16()
            for x in inputs
        ]
    wide = {name: tuple(map(widened, each)) for name, each in keywords.items()}
    expected = results(reference, list(map(widened, tensors)), wide)
    for ours, theirs in zip(results(spec, tensors, keywords), expected):
        torch.testing.assert_close(widened(ours), theirs, rtol=0, atol=float("inf"))
    return time.perf_counter() - started


def timed(task):
    name, shrink = task
    spec, inputs, options = CHECKS[name](shrink)
    with tempfile.TemporaryDirectory() as os.environ["JAXVAL_CACHE_DIR"]:
        started = time.perf_counter()
        report = jaxval.check_function(spec, spec, *inputs, **options)
        seconds = time.perf_counter() - started
    each = seconds / len(report.results)
    words = [f"{report.verdict}, {len(report.results)} cases in {seconds:.1f} s"]
    for device in dict.fromkeys([DEVICE, "cpu"]):
        if name == "long_attention" and shrink < 4:  # its scores take 17 GB in float64
            continue
        usual = min(usual_check(spec, inputs, options, device) for _ in range(2))
        words.append(
            f"a case takes {each / usual:.2f} times the usual check on {device} ({usual:.3f} s)"
        )
    return "; ".join(words)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CHECKS), metavar="NAME")
    parser.add_argument("--shrink", type=int, default=1, help="divides the sizes")
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    tasks = [(name, options.shrink) for name in options.names]
    for (name, _), words in in_processes(timed, tasks, count=1, each=1):
        print(f"{name}: {words}", flush=True)


if __name__ == "__main__":
    main()
