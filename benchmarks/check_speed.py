"""Times `check` on each operator in one dtype, for a kernel that takes every attribute.

python -m benchmarks.check_speed [numpy|jax] [OPERATOR ...]

The NumPy kernel is the rounded reference, and the JAX one is jaxval's operator, with no cache.
"""

import functools
import statistics
import sys
import time

import numpy as np

import jaxval
from jaxval import catalog


def rounded_reference(operator):
    @functools.wraps(operator.reference)
    def kernel(*inputs, **attrs):
        call = operator.bind(inputs, attrs)
        specs = operator.output_specs(call)
        results = operator.reference(*inputs, **attrs)
        results = operator.as_outputs(results, call) if operator.as_outputs else results
        results = results if isinstance(results, tuple) else (results,)
        pairs = zip(results, specs)
        outputs = [y if spec.qinfo else np.asarray(y).astype(spec.storage) for y, spec in pairs]
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    return kernel


def main(library="numpy", *names):
    seconds = {}
    for operator in map(catalog.lookup, names or catalog.operators()):
        own = getattr(jaxval.ops, operator.name) if library == "jax" else None
        kernel = own or rounded_reference(operator)
        started = time.perf_counter()
        report = jaxval.check(
            operator, kernel, dtypes=operator.dtypes[0], arrays=library, cache=False
        )
        seconds[operator.name] = time.perf_counter() - started
        print(f"{operator.name:22} {seconds[operator.name]:5.1f} s  {report!r}", flush=True)
    slowest = max(seconds, key=seconds.get)
    print(f"median {statistics.median(seconds.values()):.1f} s, {slowest} {seconds[slowest]:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
