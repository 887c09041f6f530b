"""Times the `acl` suite, as whole processes, through each interface and the usual harness."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from jaxval.runner.run import usable_cores

PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider")
COMMANDS = {
    "usual": ("-m", "benchmarks.usual_harness"),
    "xdist": (*PYTEST, "-n", str(usable_cores()), "benchmarks/usual_harness.py"),
    "run": ("-m", "jaxval", "run", "--suite", "acl"),
    "pytest": (*PYTEST, "benchmarks/as_pytest.py"),
    "absltest": ("-m", "benchmarks.as_absltest"),
}
BASELINES = ("usual", "xdist")


def seconds(name, cache):
    # Without this, xdist's workers would not fit on one GPU.
    environment = {"JAXVAL_CACHE_DIR": cache, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *COMMANDS[name]],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip", action="append", default=[], choices=COMMANDS)
    skipped = parser.parse_args().skip
    times = {}
    for name in (name for name in COMMANDS if name not in skipped):
        with tempfile.TemporaryDirectory() as cache:
            for state in ("cold",) if name in BASELINES else ("cold", "warm"):
                times[name, state] = seconds(name, cache)
                print(f"{name}, {state}: {times[name, state]:.1f} s", flush=True)
    for slower, faster in (
        (("usual", "cold"), ("run", "cold")),
        (("xdist", "cold"), ("run", "cold")),
        (("usual", "cold"), ("run", "warm")),
        *(
            ((name, state), ("run", state))
            for name in ("pytest", "absltest")
            for state in ("cold", "warm")
        ),
    ):
        if slower in times and faster in times:
            print(f"{' '.join(slower)} / {' '.join(faster)}: {times[slower] / times[faster]:.2f}x")


if __name__ == "__main__":
    main()
