"""Takes parts of Hugging Face's Llama as specs, unchanged, for `torch.compile` and for Liger.

python -m benchmarks.llama [DTYPE]

It needs `transformers`. Liger's kernels run if `liger_kernel` and a GPU are there. Each kernel is
checked with gradients, then under the trades that it needs, and then with its input 3% off.
"""

import copy
import importlib.util
import sys
import time

import torch
from transformers.models.llama import modeling_llama as llama

import jaxval

BATCH, POSITIONS, WIDTH, HEADS, KEY_HEADS = 2, 48, 256, 4, 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONFIG = llama.LlamaConfig(
    hidden_size=WIDTH,
    intermediate_size=688,
    num_attention_heads=HEADS,
    num_key_value_heads=KEY_HEADS,
    attn_implementation="sdpa",
)


def liger_twins(norm, mlp, layer):
    from liger_kernel import transformers as liger

    def like(module, twin):
        twin.to(DEVICE, next(module.parameters()).dtype).load_state_dict(module.state_dict())
        return twin

    def new_norm(module):
        return like(module, liger.LigerRMSNorm(WIDTH, module.variance_epsilon, in_place=False))

    def rotated(q, k, cos, sin):
        """It writes into its inputs, and into the incoming gradients."""
        return tuple(y * 1 for y in liger.liger_rotary_pos_emb(q.clone(), k.clone(), cos, sin))

    patched = copy.deepcopy(layer)
    patched.mlp = like(layer.mlp, liger.LigerSwiGLUMLP(CONFIG))
    patched.input_layernorm = new_norm(layer.input_layernorm)
    patched.post_attention_layernorm = new_norm(layer.post_attention_layernorm)
    return new_norm(norm), rotated, like(mlp, liger.LigerSwiGLUMLP(CONFIG)), patched


def checks(dtype):
    """Each as a name, a kernel, a spec, inputs and keywords."""
    torch.manual_seed(0)
    modules = llama.LlamaRMSNorm(WIDTH), llama.LlamaMLP(CONFIG), llama.LlamaDecoderLayer(CONFIG, 0)
    norm, mlp, layer = (each.to(DEVICE, dtype) for each in modules)
    angles, x = (
        llama.LlamaRotaryEmbedding(CONFIG).to(DEVICE),
        jaxval.Input((BATCH, POSITIONS, WIDTH), dtype),
    )
    positions = torch.arange(POSITIONS, device=DEVICE)[None]
    cos, sin = angles(torch.empty(0, dtype=dtype, device=DEVICE), positions)
    q, k = (jaxval.Input((BATCH, n, POSITIONS, WIDTH // HEADS), dtype) for n in (HEADS, KEY_HEADS))

    def with_angles(rotate):
        """The angles are no inputs, as no kernel gives their gradients."""
        return lambda q, k: rotate(q, k, cos, sin)

    specs = {
        "RMSNorm": (norm, [x], {}),
        "rotary embedding": (with_angles(llama.apply_rotary_pos_emb), [q, k], {}),
        "MLP": (mlp, [x], {}),
        "decoder layer": (layer, [x], {"position_embeddings": (cos, sin)}),
    }
    kernels = {"compile": [torch.compile(spec) for spec, *_ in specs.values()]}
    if DEVICE == "cuda" and importlib.util.find_spec("liger_kernel"):
        kernels["Liger"] = [*liger_twins(norm, mlp, layer)]
        kernels["Liger"][1] = with_angles(kernels["Liger"][1])
    for family, twins in kernels.items():
        for kernel, (name, spec) in zip(twins, specs.items()):
            yield f"{family} {name}", kernel, *spec


def with_larger_input(kernel):
    return lambda x, *others, **keywords: kernel(x * 1.03 + 0.03, *others, **keywords)


def main(dtype="bfloat16"):
    for name, kernel, spec, inputs, keywords in checks(getattr(torch, dtype)):

        def check(kernel, spec=spec, inputs=inputs, keywords=keywords, **options):
            options |= {"kwargs": keywords, "gradients": True}
            return jaxval.check_function(kernel, spec, *inputs, **options)

        started = time.perf_counter()
        first = check(kernel)
        seconds = time.perf_counter() - started
        declared = check(kernel, **first.needs) if first.needs else first
        faulty = check(with_larger_input(kernel), **first.needs)
        then = f" {first.needs}, then {declared.verdict}" if first.needs else ""
        print(f"{name}: {first.verdict}{then}; fault {faulty.verdict}; {seconds:.0f} s", flush=True)
        if not declared.ok:
            print(declared, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
