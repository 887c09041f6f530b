"""Times a float32 sweep beside NumPy on every core.

    python benchmarks/sweep.py [--op exp --op log] [--stride N] [--baseline-stride N]

The baseline runs the same kernel, then takes its worst ULP error against the float64 reference in
NumPy threads. It is measured on one run of inputs in `--baseline-stride`, and scaled. The sweep's
time includes its compiles; only starting JAX and the device is left out.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import jaxval
from jaxval import ops, reference
from jaxval.bounds.grid import ulp
from jaxval.core.dtypes import FLOAT32
from jaxval.runner.machine import usable_cores

RUN, PIECE = 2**20, 2**16


def numpy_seconds(op: str, stride: int) -> float:
    """The time for all 2^32 inputs."""
    kernel, exact = getattr(ops, op), getattr(reference, op)

    @np.errstate(all="ignore")
    def worst_error(start: int) -> float:
        x = (np.arange(RUN, dtype=np.uint32) + np.uint32(start)).view(np.float32)
        y, worst = np.asarray(kernel(x)), 0.0
        for inputs, actual in zip(x.reshape(-1, PIECE), y.reshape(-1, PIECE)):
            expected = exact(inputs)
            errors = np.abs(actual - expected) / ulp(expected, FLOAT32)
            worst = np.fmax.reduce(errors, initial=worst)
        return worst

    worst_error(0)
    starts = range(0, 2**32, RUN * stride)
    began = time.perf_counter()
    with ThreadPoolExecutor(usable_cores()) as pool:
        max(pool.map(worst_error, starts))
    return (time.perf_counter() - began) * 2**32 / (len(starts) * RUN)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--op", action="append")
    parser.add_argument("--stride", type=int, default=1, help="of the sweep, whose time is scaled")
    parser.add_argument("--baseline-stride", type=int, default=15)
    args = parser.parse_args()
    jax.jit(lambda x: x + 1)(1.0).block_until_ready()
    print(f"{jax.devices()[0].device_kind}, {usable_cores()} cores, jax {jax.__version__}")
    print(f"seconds for 2^32 inputs, from 1/{args.stride} and 1/{args.baseline_stride} of them")
    print(
        f"{'operator':10} {'sweep':>8} {'NumPy':>8} {'ratio':>6} {'worst ULP':>10} {'rejudged':>9}"
    )
    for op in args.op or ("exp", "log", "rsqrt", "sin", "round", "tanh"):
        began = time.perf_counter()
        result = jaxval.sweep(op, dtype="float32", stride=args.stride)
        ours = (time.perf_counter() - began) * args.stride
        theirs = numpy_seconds(op, args.baseline_stride)
        print(
            f"{op:10} {ours:8.2f} {theirs:8.1f} {theirs / ours:6.1f} {result.worst.error:10.2f} "
            f"{result.tally.judged / result.tried:9.3%}  {result.status}",
            flush=True,
        )


if __name__ == "__main__":
    main()
