"""Counts the second judge's false alarms on right kernels.

A check gives it few cases, and only where the bound is wide. Here it gets every dense case, on many
seeds. A result counts only if the judge has spoken, and has seen some error in the draws.
"""

import argparse
import itertools
from collections import Counter
from functools import partial
from unittest import mock

import jaxval
from benchmarks.processes import in_processes
from jaxval.api import checking, functions
from jaxval.cases.generate import DENSE_FILLS, make_call
from jaxval.runner.plan import make_plan
from jaxval.runner.session import Session
from jaxval.verdict.assessment import named_specs
from jaxval.verdict.contract import checked_arrays
from jaxval.verdict.diagnosis import Leads
from jaxval.verdict.second import second_opinion


def settings_of(check):
    """What `check()` would run."""

    def keep(settings, isolate):
        return settings

    with (
        mock.patch.object(checking, "run_to_report", keep),
        mock.patch.object(functions, "run_to_report", keep),
    ):
        return check()


def opinions(check, count, first_seed=0, fills=DENSE_FILLS):
    """The first `count` cases of as many seeds as that takes, each with the judge's opinion."""
    session = Session(settings := settings_of(check))
    plan = make_plan(settings, session.interfaces)
    series = [each for group in plan.groups for each in group]
    trials = {each.program: session.trial(each.program, Leads()) for each in series}
    seeds = range(first_seed, first_seed + count)
    cases = (c for seed in seeds for s in series for c in s.cases(seed) if c.fill.name in fills)
    with session.surroundings():
        for case in itertools.islice(cases, count):
            trial = trials[case.program]
            call = make_call(trial.operator, case)
            specs = named_specs(trial.operator, call)
            try:
                outputs = checked_arrays(trial.caller(call), specs)
            except NotImplementedError:
                continue
            yield case, second_opinion(trial.operator, call, outputs, specs, trial.model)


def tallied(found):
    """The number of results, the ids of the alarms, and the largest error over a draw's."""
    spoken = [(case, each) for case, each in found if each and each.ratio > 0]
    alarms = [
        f"{case.id}, seed {case.seed}" for case, x in found if x and x.found.wrong is not None
    ]
    return len(spoken), alarms, max((each.ratio for _, each in spoken), default=0.0)


def of_pair(count, first_seed, device, name):
    from tests.honest_corpus import PAIRS

    pair = next(pair for pair in PAIRS if pair.name == name)
    # NumPy has no GPU.
    options = pair.options | {"device": None if pair.options["arrays"] == "numpy" else device}
    check = partial(jaxval.check_function, pair.kernel, pair.spec, *pair.inputs, **options)
    return tallied(list(opinions(check, count, first_seed)))


def main():
    from tests.honest_corpus import PAIRS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=400, help="for each kernel")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the kernels' names")
    parser.add_argument("--device")
    parser.add_argument("--processes", type=int)
    options = parser.parse_args()
    names = dict.fromkeys(
        pair.name for pair in PAIRS if any(part in pair.name for part in options.only)
    )
    count = partial(of_pair, options.cases, options.first_seed, options.device)
    totals = Counter()
    for name, (results, alarms, ratio) in in_processes(count, names, options.processes):
        totals.update(results=results, alarms=len(alarms), kernels=int(results > 0))
        print(
            f"{name}: {results} results, {len(alarms)} alarms, ratio {ratio:.2f}",
            *alarms[:1],
            flush=True,
        )
    print("{alarms} false alarms in {results:,} results of {kernels} kernels".format(**totals))


if __name__ == "__main__":
    main()
