"""Checks the kernels of a corpus with and without the screen, and compares.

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
def checks(corpus):
    if corpus == "functions":
        return {entry.name: entry.check for entry in ENTRIES if entry.is_available}
    return {str(task): partial(deep.check, task) for task in deep.tasks("tests.deep_corpus", 0)}


def compared(corpus, library, name):
    """Both verdicts, how many cases differ in status, and why the screen was set aside."""
    reports, set_aside = [], logging.handlers.BufferingHandler(capacity=2**20)
    logging.getLogger("jaxval").handlers = [set_aside]
    for screen in ("off", library):
        os.environ["JAXVAL_SCREEN"] = screen
        reports.append(checks(corpus)[name]())
    pairs = list(zip(*(report.results for report in reports), strict=True))
    differing = sum(a.status != b.status for a, b in pairs)
    causes = [record.args[-1] for record in set_aside.buffer]
    return [report.verdict for report in reports], len(pairs), differing, causes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", choices=["functions", "deep"])
    parser.add_argument("--library", choices=["torch", "jax"], default="torch")
    parser.add_argument("--every", type=int, default=1, help="takes one check in so many")
    parser.add_argument("--processes", type=int)
    options = parser.parse_args()
    names = list(checks(options.corpus))[:: options.every]
    counts = Counter()
    compare = partial(compared, options.corpus, options.library)
    for name, found in in_processes(compare, names, options.processes):
        (plain, screened), cases, differing, causes = found
        counts.update({"checks": 1, "other verdicts": plain != screened, "cases": cases})
        counts.update({"other statuses": differing, "set aside": len(causes)})
        print(name, plain, screened, differing, dict(Counter(causes)), flush=True)
    print(", ".join(f"{name}: {count}" for name, count in counts.items()))


if __name__ == "__main__":
    main()
