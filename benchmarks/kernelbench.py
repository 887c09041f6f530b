"""Scores PyTorch modules as specs, on problems in KernelBench's convention.

python -m benchmarks.kernelbench PROBLEMS.jsonl [--fills] [--only TEXT]

Each line has a `name`, and the problem's source as `small`. A problem works if its module passes
against itself, as right or imprecise, and is wrong once one element of its output is moved by 2% of
the largest.
"""

import argparse
import json
import statistics
import time
from collections import Counter
from pathlib import Path

import torch

import jaxval


def with_one_element_moved(module):
    def kernel(*inputs):
        y = module(*inputs).detach().clone(memory_format=torch.contiguous_format)
        step = 0.02 * y.abs().max() if y.is_floating_point() else 1
        y.view(-1)[y.numel() // 3] += step
        return y

    return kernel


def outcome(source, fills):
    """The two verdicts, each with the seconds that it took."""
    problem = {}
    exec(source, problem)
    torch.manual_seed(0)
    module, inputs = problem["Model"](*problem["get_init_inputs"]()), problem["get_inputs"]()
    if fills:
        is_float = [isinstance(x, torch.Tensor) and x.is_floating_point() for x in inputs]
        inputs = [jaxval.Input(x.shape, x.dtype) if f else x for x, f in zip(inputs, is_float)]
    for kernel in (module, with_one_element_moved(module)):
        started = time.perf_counter()
        yield jaxval.check_function(kernel, module, *inputs).verdict, time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("problems", type=Path)
    parser.add_argument("--fills", action="store_true", help="in place of the problem's own inputs")
    parser.add_argument("--only", default="", help="a part of the problems' names")
    options = parser.parse_args()
    problems = map(json.loads, options.problems.read_text("utf-8").splitlines())
    verdicts, times = Counter(), []
    for problem in (each for each in problems if each["small"] and options.only in each["name"]):
        try:
            found, seconds = zip(*outcome(problem["small"], options.fills))
        except (jaxval.UsageError, jaxval.TranslationError) as error:
            found, seconds = ("refused", str(error)[:150]), (0, 0)
        else:
            times.append(seconds)
        verdicts[found] += 1
        took = " ".join(f"{each:5.1f} s" for each in seconds)
        print(f"{problem['name'][:60]:60} {took}  {', '.join(found)}", flush=True)
    working = verdicts["right", "wrong"] + verdicts["imprecise", "wrong"]
    print(f"{working} of {verdicts.total()} work, {verdicts['imprecise', 'wrong']} as imprecise")
    for which, each in zip(("against itself", "moved"), zip(*times)):
        print(f"{which}: median {statistics.median(each):.1f} s, longest {max(each):.1f} s")


if __name__ == "__main__":
    main()
