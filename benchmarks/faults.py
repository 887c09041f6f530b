"""Scores jaxval, ACL's protocol and plain allclose on the corpus of faulty and right kernels."""

import argparse
import functools
import multiprocessing
import os
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from random import Random

import numpy as np

import jaxval
from benchmarks.tolerances import acl_accepts, allclose_limits, as_float64
from jaxval.cases.generate import make_call
from jaxval.core.case import Case
from jaxval.core.dtypes import element_type
from jaxval.core.grounds import Grounds
from jaxval.core.quantized import QArray
from jaxval.runner.run import LocalRun, usable_cores
from jaxval.runner.session import Session
from jaxval.runner.settings import Settings
from jaxval.suites.acl import acl_cases
from jaxval.targets.handing import call_directly
from tests.corpus import FAULTY, RIGHT

ENTRIES = {entry.name: entry for entry in (*FAULTY, *RIGHT)}
_SMALL_ELEMENTS = 3000


def _settings(entry, seed, **changes):
    chosen = {"dtypes": (entry.dtype,), "arrays": entry.arrays, "pins": entry.pins, "seed": seed}
    return Settings(ops=(entry.op,), kernel=entry.kernel, **chosen | changes)


def jaxval_accepts(entry, seed):
    """Stops at the first failure, which settles the verdict."""
    grounds = Grounds()
    for result in LocalRun(_settings(entry, seed)).results():
        if grounds.add(result).failed:
            break
    return grounds.ok


def _outputs(entry, seed, cases):
    """The kernel's output and the reference's, rounded, for each case that the kernel supports."""
    target = Session(_settings(entry, seed)).target(entry.op)
    for case in cases:
        call = make_call(target.operator, case)
        try:
            actual = call_directly(target, call)
        except NotImplementedError:
            continue
        expected = target.operator.reference(*call.inputs, **call.attrs)
        with np.errstate(over="ignore"):
            if not isinstance(expected, QArray):
                expected = expected.astype(element_type(entry.dtype).storage)
        yield as_float64(actual), as_float64(expected)


def acl_protocol_accepts(entry, seed):
    """ACL has no bfloat16, so such kernels get its float16 cases and tolerances."""
    dtype = entry.dtype.replace("bfloat16", "float16")
    groups = (g for g, _ in acl_cases("acl") if (g["op"], g["dtype"]) == (entry.op, dtype))
    try:
        cases = LocalRun(_settings(entry, seed, suite="acl", dtypes=(dtype,))).plan.cases()
    except jaxval.UsageError:
        return True  # it has no case for this kernel
    tolerance = next(groups)["tolerance"]
    cases = (Case(replace(c.program, dtype=entry.dtype), c.fill, seed) for c in cases)
    return all(
        actual.shape == expected.shape and acl_accepts(actual, expected, tolerance)
        for actual, expected in _outputs(entry, seed, cases)
    )


def allclose_accepts(entry, seed):
    """Three small shapes with random attributes, on normal values or uniform codes."""
    cases = [
        case
        for case in LocalRun(_settings(entry, seed)).plan.cases()
        if case.fill.name in ("normal", "uniform") and case.program.elements < _SMALL_ELEMENTS
    ]
    limits = allclose_limits(entry.dtype)
    return all(
        actual.shape == expected.shape and np.allclose(actual, expected, equal_nan=True, **limits)
        for actual, expected in _outputs(entry, seed, Random(seed).choices(cases, k=3))
    )


HARNESSES = {"jaxval": jaxval_accepts, "acl": acl_protocol_accepts, "allclose": allclose_accepts}


def score(name, seeds, harnesses):
    """For each harness, the seeds on which its verdict is wrong."""
    entry = ENTRIES[name]

    def accepts(harness, seed):
        try:
            return HARNESSES[harness](entry, seed)
        except Exception:
            if harness == "jaxval":
                raise
            return False  # the kernel raised, which fails any test

    wrong = {h: [seed for seed in seeds if accepts(h, seed) == bool(entry.kind)] for h in harnesses}
    if wrong.get("jaxval"):
        print(f"jaxval misjudges {name} ({entry.kind or 'right'}) on {wrong['jaxval']}", flush=True)
    return wrong


def time_check(name):
    entry, started = ENTRIES[name], time.perf_counter()
    options = {"dtypes": [entry.dtype], "arrays": entry.arrays, "cache": False}
    jaxval.check(entry.op, entry.kernel, **options, **entry.pins)
    return time.perf_counter() - started


def print_scores(names, scores, seeds):
    print("| Harness | Faults caught on every seed | Mean caught | Right kernels ever failed |")
    print("|---|---|---|---|")
    for harness in scores[0]:
        wrong = {name: each[harness] for name, each in zip(names, scores)}
        faulty = [wrong[name] for name in names if ENTRIES[name].kind]
        right = [wrong[name] for name in names if not ENTRIES[name].kind]
        mean = len(faulty) - sum(map(len, faulty)) / len(seeds)
        always, alarms = faulty.count([]), len(right) - right.count([])
        print(f"| {harness} | {always} of {len(faulty)} | {mean:.1f} | {alarms} of {len(right)} |")


def print_times(names):
    seconds = Counter({name: time_check(name) for name in names})
    for arrays in ("numpy", "jax", "torch"):
        ranked = [(name, s) for name, s in seconds.most_common() if ENTRIES[name].arrays == arrays]
        if ranked:
            median = ranked[len(ranked) // 2][1]
            slowest = ", ".join(f"{name} {s:.1f} s" for name, s in ranked[:5])
            print(f"{arrays}: {len(ranked)} kernels, median {median:.2f} s; slowest {slowest}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a part of the kernels' names")
    parser.add_argument("--harness", action="append", choices=HARNESSES)
    parser.add_argument(
        "--time", action="store_true", help="time whole checks, one by one, instead"
    )
    arguments = parser.parse_args()
    os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    names = [name for name in ENTRIES if arguments.only in name]
    if arguments.time:
        print_times(names)
        return
    os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    scoring = functools.partial(score, seeds=seeds, harnesses=arguments.harness or list(HARNESSES))
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool:
        print_scores(names, list(pool.map(scoring, names)), seeds)


if __name__ == "__main__":
    main()
