"""Memory and time as runs and tensors grow, and the start-up of the command line."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import psutil

import jaxval

_MEGABYTE = 2**20


def measured_run(*arguments):
    """The seconds that a command takes, and the peak memory of all its processes together."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", "jaxval", *arguments], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children(True))))
        time.sleep(0.02 if time.perf_counter() - started < 1 else 0.2)
    if process.returncode:
        sys.exit(f"jaxval {' '.join(arguments)} exited with {process.returncode}")
    return time.perf_counter() - started, peak


def start_up(selection):
    for word in ("--help", "list"):
        print(f"jaxval {word}: {min(measured_run(word)[0] for _ in range(5)):.2f} s")


def suite_size(selection):
    """`--size` multiplies only the varied programs, so ten times the programs takes about 40."""
    for size in (1, 40):
        with tempfile.TemporaryDirectory() as folder:
            options = "--suite", "full", "--no-cache", "--size", str(size), "--out", folder
            seconds, peak = measured_run("run", *options, *selection)
            cases = json.loads(Path(folder, "run.json").read_text())["cases"]
        print(f"full, {cases} cases: {seconds:.0f} s, {peak / _MEGABYTE:.0f} MB", flush=True)


def large_tensors(selection):
    """Each input has 10^8 elements. NumPy tells `tracemalloc` of its allocations."""
    x = np.random.default_rng(0).integers(-3, 4, 10**8, np.int8).astype(np.float32)
    image, volume = x.reshape(1, 10**4, 10**4, 1), x.reshape(1, 100, 250, 250, 16)
    w = np.ones((1, 1, 1, 16, 1), np.float32)
    corners = [image[:, i::2, j::2] for i in range(2) for j in range(2)]
    for op, output, inputs, attrs in (
        ("abs", lambda: np.abs(x), (x,), {}),
        ("reduce_mean", lambda: np.float32(x.mean(dtype=np.float64)), (x,), {"axes": [0]}),
        (
            "pool2d",
            lambda: sum(corners) / 4,
            (image,),
            {"kind": "avg", "window": (2, 2), "stride": (2, 2)},
        ),
        ("space_to_batch", lambda: np.concatenate(corners), (image,), {"block": (2, 2)}),
        ("conv3d", lambda: volume.sum(-1, keepdims=True), (volume, w), {}),
    ):
        y = output()
        tracemalloc.start()
        started = time.perf_counter()
        status = jaxval.compare(op, y, *inputs, **attrs).status
        seconds, extra = time.perf_counter() - started, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        share = 1 + extra / (x.nbytes + y.nbytes)
        print(
            f"{op}: {status} in {seconds:.1f} s, {share:.2f}x the bytes of inputs and output",
            flush=True,
        )


def main():
    parts = {part.__name__: part for part in (start_up, large_tensors, suite_size)}
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to `jaxval run`."
    )
    parser.add_argument("--part", action="append", choices=parts)
    arguments, selection = parser.parse_known_args()
    for name in arguments.part or parts:
        parts[name](selection)


if __name__ == "__main__":
    main()
