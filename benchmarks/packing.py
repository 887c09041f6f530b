"""Runs a suite packed and then alone, and counts the verdicts that differ."""

import sys
import tempfile
from pathlib import Path

import jaxval
from tests.support import cli


def results_of(*options):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "run"
        print(cli("run", *sys.argv[1:], *options, "--out", out).stdout.splitlines()[-1], flush=True)
        return {result.id: result for result in jaxval.Report.load(out).results}


if __name__ == "__main__":
    packed, alone = results_of(), results_of("--no-pack")
    verdicts, bits = (
        sum(getattr(packed[name], field) != getattr(alone[name], field) for name in packed)
        for field in ("status", "digest")
    )
    rescued = sum(any("in a pack" in note for note in result.notes) for result in packed.values())
    print(f"{len(packed)} cases: {verdicts} verdicts and {bits} outputs differ")
    print(f"{rescued} cases failed in a pack")
