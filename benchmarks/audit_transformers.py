"""Audits pretrained Hugging Face models in PyTorch, and times that. It needs `transformers`.

python -m benchmarks.audit_transformers [NAME ...]
"""

import resource
import sys
import time

import torch
import transformers

import jaxval

TEXT = (
    "The quick brown fox jumps over the lazy dog, and then it runs far into the forest, "
    "where nobody has ever seen it again, although many have tried to."
)
MODELS = {
    "distilbert/distilgpt2": ("AutoModelForCausalLM", torch.float32),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", torch.bfloat16),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", torch.float32),
    "microsoft/resnet-50": ("AutoModelForImageClassification", torch.float32),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", torch.float32),
}


def inputs_for(name: str) -> dict[str, torch.Tensor]:
    if "Image" in MODELS[name][0]:
        return {"pixel_values": torch.randn(1, 3, 224, 224)}
    tokens = dict(transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt"))
    if "Seq2Seq" in MODELS[name][0]:
        tokens["decoder_input_ids"] = tokens["input_ids"][:, :8]
    return tokens


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


@torch.no_grad()
def main(names: list[str]) -> None:
    audit = jaxval.audit  # importing it is not timed
    for name in names:
        torch.manual_seed(0)
        kind, dtype = MODELS[name]
        model = getattr(transformers, kind).from_pretrained(name, dtype=dtype)
        model(**(inputs := inputs_for(name)))
        wall, cpu, memory = time.perf_counter(), time.process_time(), peak_gigabytes()
        report = audit(model, **inputs)
        print(
            f"{name}: {report.verdict}, {len(report.results)} steps, "
            f"{time.perf_counter() - wall:.1f} s, {time.process_time() - cpu:.1f} s of CPU, "
            f"peak memory from {memory:.1f} to {peak_gigabytes():.1f} GB"
        )


if __name__ == "__main__":
    main(sys.argv[1:] or list(MODELS))
