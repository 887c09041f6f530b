"""Checks each production kernel, again under what it needs, and then with each planted fault."""

import argparse
import time
from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks import false_alarms
from benchmarks.processes import in_processes
from benchmarks.production import KERNELS


def scored(cases, name):
    """What is as it should be, a line about it, and every report."""
    entry, started = next(entry for entry in KERNELS if entry.name == name), time.monotonic()
    first = entry.check(entry.kernel)
    declared = entry.check(entry.kernel, **first.needs) if first.needs else first
    faulty = {name: entry.check(kernel, **first.needs) for name, kernel in entry.faults.items()}
    check = partial(entry.check, entry.kernel, **first.needs)
    results, alarms, ratio = false_alarms.tallied(list(false_alarms.opinions(check, cases, 1)))
    counts = Counter([first.verdict, *(f"fault {each.verdict}" for each in faulty.values())])
    counts.update({"ok under its needs": declared.ok, "results": results, "alarms": len(alarms)})
    words = [
        f"{first.verdict} {first.needs or ''}, then {declared.verdict}",
        f"excess {first.summary.need.excess:g}" if first.needs else "",
        f"resolution {declared.resolution}",
        *(f"{fault}: {report.verdict}" for fault, report in faulty.items()),
        f"{len(alarms)} alarms in {results}, ratio {ratio:.2f}",
        f"{time.monotonic() - started:.0f} s",
    ]
    surprises = [each for each in (declared,) if not each.ok]
    surprises += [each for each in faulty.values() if each.verdict != "wrong"]
    return counts, "; ".join(filter(None, words)), "\n\n".join([*map(str, surprises), *alarms])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the kernels' names")
    parser.add_argument("--cases", type=int, default=20, help="more cases, to count false alarms")
    parser.add_argument("--out", type=Path, help="a folder for the reports that are not as due")
    parser.add_argument("--processes", type=int)
    options = parser.parse_args()
    names = [entry.name for entry in KERNELS if any(part in entry.name for part in options.only)]
    names.reverse()  # the slowest come last in the list
    totals, score = Counter(), partial(scored, options.cases)
    for name, (counts, line, surprises) in in_processes(score, names, options.processes):
        totals.update(counts)
        print(f"{name}: {line}", flush=True)
        if surprises and options.out:
            (options.out / f"{names.index(name)}.txt").write_text(f"{name}\n{surprises}", "utf-8")
    print(", ".join(f"{count:,} {what}" for what, count in totals.items()))


if __name__ == "__main__":
    main()
