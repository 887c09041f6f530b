"""Scores jaxval on a blind set of faulty kernels, each with its right twin.

python -m benchmarks.blind first|second|third [--seeds N] [--only TEXT]
"""

import argparse
import importlib
from collections import Counter

from benchmarks.processes import in_processes


def entries(name):
    return importlib.import_module(f"tests.blind_corpus.{name}").ENTRIES


def verdicts(job):
    name, index, seed = job
    entry = entries(name)[index]
    return [entry.check(kernel, seed=seed).verdict for kernel in (entry.faulty, entry.right)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=["first", "second", "third"])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", default="", help="the entries whose name holds this")
    options = parser.parse_args()
    listed = entries(options.set)
    chosen = [i for i, entry in enumerate(listed) if options.only in entry.name]
    jobs = [(options.set, i, seed) for i in chosen for seed in range(options.seeds)]
    due, caught, passed = Counter(), Counter(), 0
    for (_, index, seed), (faulty, right) in in_processes(verdicts, jobs):
        entry = listed[index]
        is_caught = faulty in ("wrong", "imprecise")
        due[entry.kind] += 1
        caught[entry.kind] += is_caught
        passed += right == "right"
        if not is_caught or right != "right":
            print(f"{entry.name}, seed {seed}: {faulty}, and its twin {right}", flush=True)
    print(", ".join(f"{kind} {caught[kind]} of {count}" for kind, count in due.items()))
    print(f"caught {caught.total()} of {len(jobs)}, and passed {passed} right twins")


if __name__ == "__main__":
    main()
