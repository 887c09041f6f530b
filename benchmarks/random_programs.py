"""Checks `jit(spec)` against `spec` on random programs, and prints each failure cut down."""

import argparse
import multiprocessing
import os
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax

from tests.random_programs import cut_down, random_program

LARGEST_PRINTED = 40


def described(program, device):
    failure = program.check(device).failures[0]
    # A step that fails only under jit points to a rewrite or a fusion.
    eager = "fails" if program.check(device, jit=False).failures else "does not fail"
    lines = [program.source]
    for name, x in program.inputs.items():
        values = f" = {x.tolist()}" if x.size <= LARGEST_PRINTED else ""
        lines.append(f"{name}: {x.dtype}{list(x.shape)}{values}")
    return "\n".join([*lines, failure.reason, failure.message, f"without jit it {eager}"])


def examined(seed, device, as_script):
    """The seed's status, and what to print about it."""
    if seed % 100 == 0:
        jax.clear_caches()
    program = random_program(seed)
    heading = f"seed {seed}, {program.fill} inputs"
    try:
        report = program.check(device)
        if not report.failures:
            return report.results[0].status, ""
        program = cut_down(program, lambda smaller: bool(smaller.check(device).failures))
        text = f"{heading}\n{described(program, device)}"
        return report.failures[0].status, text + f"\n\n{program.script}" * as_script
    except Exception:
        return "raised", f"{heading}\n{program.source}\n{traceback.format_exc(limit=-3)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1500)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--device", choices=["cpu", "gpu"])
    parser.add_argument("--scripts", action="store_true", help="prints a script for each failure")
    options = parser.parse_args()
    # The workers share one GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    examine = partial(examined, device=options.device, as_script=options.scripts)
    counts, failing = Counter(), []
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        for seed, (status, text) in zip(seeds, pool.map(examine, seeds)):
            counts[status] += 1
            if text:
                failing.append(seed)
                print(text, end="\n\n", flush=True)
    print(f"JAX {jax.__version__}: {dict(counts)}; failing seeds: {failing}")
    sys.exit(bool(failing))


if __name__ == "__main__":
    main()
