"""Checks the kernels of the function and deep corpora with and without the screen, and compares.

The screen is forced onto cases of every size, on the best device that its library has.
"""

import argparse
import logging.handlers
import os
from collections import Counter
from functools import cache, partial

from benchmarks import deep
from benchmarks.processes import in_processes
from tests.function_corpus import ENTRIES


@cache
def checks():
    shallow = {entry.name: entry.check for entry in ENTRIES if entry.is_available}
    return shallow | {str(t): partial(deep.check, t) for t in deep.tasks("tests.deep_corpus", 0)}


def compared(library, name):
    """Both verdicts, how many cases differ in status, and why the screen was set aside."""
    reports, set_aside = [], logging.handlers.BufferingHandler(capacity=2**20)
    logging.getLogger("jaxval").handlers = [set_aside]
    for screen in ("off", library):
        os.environ["JAXVAL_SCREEN"] = screen
        reports.append(checks()[name]())
    pairs = list(zip(*(report.results for report in reports), strict=True))
    differing = sum(a.status != b.status for a, b in pairs)
    causes = [record.args[-1] for record in set_aside.buffer]
    return [report.verdict for report in reports], len(pairs), differing, causes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", choices=["torch", "jax"], default="torch")
    parser.add_argument("--only", default="", help="a word that a check's name must hold")
    parser.add_argument("--every", type=int, default=1, help="takes one check in so many")
    parser.add_argument("--processes", type=int)
    options = parser.parse_args()
    names = [name for name in checks() if options.only in name][:: options.every]
    counts = Counter()
    for name, found in in_processes(partial(compared, options.library), names, options.processes):
        (plain, screened), cases, differing, causes = found
        counts.update({"checks": 1, "other verdicts": plain != screened, "cases": cases})
        counts.update({"other statuses": differing, "set aside": len(causes)})
        print(name, plain, screened, differing, dict(Counter(causes)), flush=True)
    print(", ".join(f"{name}: {count}" for name, count in counts.items()))


if __name__ == "__main__":
    main()
