"""Scores `check_function` on the model-labelled corpus, and times its bounds beside plain NumPy."""

import argparse
import resource
import time
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np

import jaxval
from jaxval.frontends.tracing import trace
from jaxval.graph.analysis import prepare
from jaxval.graph.context import Context
from jaxval.graph.evaluate import enclose
from tests.function_corpus import ENTRIES, attention, norms

HEADS = [(8, 1024, 64)] * 3


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer_norm(x, gain, bias):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) / np.sqrt(((x - mean) ** 2).mean(-1, keepdims=True) + 1e-5) * gain + bias


def gelu(x):
    return x * (0.5 * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * (x * x * x)))))


def attend(q, k, v):
    return softmax(q @ k.swapaxes(1, 2) / 8) @ v


TIMED = {
    "matmul": (jnp.dot, np.dot, [(1024, 1024)] * 2),
    "softmax": (jax.nn.softmax, softmax, [(1024, 4096)]),
    "layer norm": (norms.layer_norm, layer_norm, [(1024, 4096), (4096,), (4096,)]),
    "gelu": (jax.nn.gelu, gelu, [(1024, 4096)]),
    "attention": (attention.FULL["plain"], attend, HEADS),
}


def score(seeds, only):
    """An entry counts only if it gets the right verdict on every seed."""
    counts, kernels = Counter(), {True: set(), False: set()}
    for entry in (entry for entry in ENTRIES if entry.is_available and only in entry.name):
        reports = [entry.check(seed) for seed in range(seeds)]
        verdicts = [
            r.ok if entry.is_right else any(f.mismatch for f in r.failures) for r in reports
        ]
        counts[entry.is_right, all(verdicts)] += 1
        kernels[entry.is_right].add(tuple(entry.name.split("/")[:2]))
        if not all(verdicts):
            what = "false alarm" if entry.is_right else "missed"
            print(f"{what}: {entry.name}, on {verdicts.count(False)} of {seeds} seeds", flush=True)
    for is_right, outcome in ((False, "faulty kernels: caught"), (True, "right kernels: passed")):
        good, bad = counts[is_right, True], counts[is_right, False]
        print(f"{len(kernels[is_right])} {outcome} in {good} of {good + bad} dtype and spec pairs")


def cpu_seconds(function, *args):
    started = time.process_time()
    function(*args)
    return time.process_time() - started


def speed():
    rng = np.random.default_rng(0)
    for name, (spec, plain, shapes) in TIMED.items():
        arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
        program = prepare(trace(spec, *arrays)[0])

        def widened(plain=plain, arrays=arrays):
            return plain(*(x.astype(np.float64) for x in arrays))

        rounds = [
            (cpu_seconds(enclose, program, arrays, Context()), cpu_seconds(widened))
            for _ in range(5)
        ]
        ours, theirs = np.median(rounds, axis=0)
        print(f"{name}: value and bound cost {ours / theirs:.1f}x plain NumPy float64")


def whole_check():
    spec = attention.CAUSAL["cast"]
    inputs = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in HEADS]
    started = time.process_time()
    report = jaxval.check_function(jax.jit(attention.by_jax), spec, *inputs)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    seconds = time.process_time() - started
    print(f"attention, 8x1024x64: {report.summary.last_line}, {seconds:.0f} CPU s, {peak:.1f} GiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["score", "speed", "attention"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="scores the entries whose names hold this")
    options = parser.parse_args()
    if options.part == "score":
        score(options.seeds, options.only)
    else:
        {"speed": speed, "attention": whole_check}[options.part]()


if __name__ == "__main__":
    main()
