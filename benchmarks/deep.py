"""Scores `check_function` on the deep corpus: right kernels must be right, and faulty ones wrong.

The right kernels take turns at 1, 2, 4 and 8 blocks. Each fault is in one of four blocks, in turn.
Each `--round` moves all of them on by one, and has its own seed.
"""

import argparse
import importlib
import itertools
import time
from collections import Counter
from typing import NamedTuple

import jax.numpy as jnp

import jaxval
from benchmarks.processes import in_processes

DEPTHS = (8, 1, 4, 2)


class Task(NamedTuple):
    corpus: str
    model: str
    dtype: str
    gradients: bool
    blocks: int
    kernel: str
    faulty_block: int | None
    seed: int

    def __str__(self):
        place = "" if self.faulty_block is None else f" in block {self.faulty_block}"
        passes = "gradients" if self.gradients else "forward"
        return f"{self.model}/{self.dtype}/{passes}/{self.blocks} blocks/{self.kernel}{place}"


def models(corpus):
    return {model.name: model for model in importlib.import_module(corpus).MODELS}


def tasks(corpus, round):
    settings = itertools.product(models(corpus).values(), ("float32", "bfloat16"), (False, True))
    for turn, (model, dtype, gradients) in enumerate(settings, round):
        common, built = (corpus, model.name, dtype, gradients), model.build(1, jnp.dtype(dtype))
        for i, name in enumerate(built.right, turn):
            yield Task(*common, DEPTHS[i % 4], name, None, round)
        for i, name in enumerate(built.faulty(0), turn):
            if gradients or not name.startswith("backward:"):
                yield Task(*common, 4, name, i % 4, round)


def check(task):
    built = models(task.corpus)[task.model].build(task.blocks, jnp.dtype(task.dtype))
    kernels = built.right if task.faulty_block is None else built.faulty(task.faulty_block)
    kernel = kernels[task.kernel]
    options = {"gradients": task.gradients, "arrays": getattr(kernel, "arrays", "jax")}
    return jaxval.check_function(kernel, built.spec, *built.inputs, seed=task.seed, **options)


def outcome(task):
    started = time.monotonic()
    report = check(task)
    errors = [failure.detail for failure in report.failures if failure.is_statistical]
    words = [report.summary.last_line, *errors[-1:], f"{time.monotonic() - started:.0f} s"]
    return report.verdict, ", ".join(words)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", default="tests.deep_corpus")
    parser.add_argument("--round", type=int, default=0)
    parser.add_argument("--only", nargs="*", default=(), help="words that a check's name must hold")
    parser.add_argument("--processes", type=int)
    options = parser.parse_args()
    chosen = (
        t for t in tasks(options.corpus, options.round) if all(w in str(t) for w in options.only)
    )
    counts = Counter()
    for task, (verdict, words) in in_processes(outcome, chosen, options.processes):
        label = "right" if task.faulty_block is None else "wrong"
        counts[label, task.dtype, verdict] += 1
        print("as labelled" if verdict == label else "MISJUDGED", verdict, task, words, flush=True)
    for (label, dtype, verdict), count in sorted(counts.items()):
        print(f"labelled {label}, {dtype}: {count} {verdict}")


if __name__ == "__main__":
    main()
