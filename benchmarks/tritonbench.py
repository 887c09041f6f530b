"""Judges machine-written Triton kernels against their PyTorch references.

python -m benchmarks.tritonbench ANSWERS.jsonl [--only TEXT] [--processes N] [--out DIR]

Each line has an `id`, the source of a `reference` and of an `answer` that define `function`, one
call as `args` and `kwargs`, and `probes` that no check sees. An answer is checked at that call's
shapes and, unless it is wrong there, with a named dimension for each size. A failure is confirmed
if its reproducer fails, and its recorded output differs from the reference's in float64.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import jaxval
from benchmarks.processes import in_processes
from jaxval.targets.naming import load_kernel

# Several processes share the GPU, and so none has room for a view with huge strides.
SHARE_OF_THE_GPU = 0.06


def is_tensor(argument):
    return isinstance(argument, dict) and "shape" in argument


def described(argument, is_named):
    if not is_tensor(argument):
        return argument
    shape = [f"n{size}" if is_named else size for size in argument["shape"]]
    return jaxval.Input(shape, argument["dtype"])


def checked(kernel, spec, answer, is_named):
    inputs = [described(each, is_named) for each in answer["args"]]
    try:
        return jaxval.check_function(kernel, spec, *inputs, kwargs=answer["kwargs"])
    except jaxval.UsageError as refusal:
        if "is an index" not in str(refusal):
            raise
    for i, x in enumerate(inputs):
        if isinstance(x, jaxval.Input) and x.dtype == np.int64:
            inputs[i] = jaxval.Input(x.shape, x.dtype, below=x.shape[-1])
    return jaxval.check_function(kernel, spec, *inputs, kwargs=answer["kwargs"])


def error_in_float64(spec, answer, saved):
    """The largest error of the recorded outputs, over the largest of the reference's."""
    import torch

    arrays = (torch.from_numpy(np.array(x)) for x in saved.call.inputs)
    tensors = (x.double() if x.is_floating_point() else x for x in arrays)
    due = spec(*(next(tensors) if is_tensor(x) else x for x in answer["args"]), **answer["kwargs"])
    errors = [0.0]
    for got, y in zip(saved.outputs, due if isinstance(due, tuple | list) else [due]):
        got, y = np.asarray(got, np.float64), y.double().numpy()
        if got.shape != y.shape:
            return np.inf
        with np.errstate(all="ignore"):
            error = np.where((got == y) | np.isnan(got) & np.isnan(y), 0, np.abs(got - y))
            size = np.max(np.abs(y), initial=1e-300, where=np.isfinite(y))
        errors.append(np.max(np.nan_to_num(error, nan=np.inf), initial=0) / size)
    return max(errors)


def confirmation(report, spec, answer, folder):
    saved = report.shrunk(report.groups[0].leader)
    (script := folder / "reproducer.py").write_text(saved.reproducer, "utf-8")
    ran = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, check=False)
    how = "from its record" if "out of reach" in saved.reproducer else "on the kernel"
    error = f", error {error_in_float64(spec, answer, saved):.2g}" if saved.outputs else ""
    return f"reproducer {'fails' if ran.returncode else 'PASSES'} {how}{error}"


def judged(out, line):
    import torch

    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(SHARE_OF_THE_GPU)
    answer, started = json.loads(line), time.monotonic()
    folder = Path(tempfile.mkdtemp())
    files = [folder / f"{part}_{answer['id']}.py" for part in ("answer", "reference")]
    for file, part in zip(files, ("answer", "reference")):
        file.write_text(answer[part], "utf-8")
    kernel, spec = (load_kernel(f"{file}:{answer['function']}") for file in files)
    try:
        report = checked(kernel, spec, answer, is_named=False)
        if report.verdict != "wrong":
            report = checked(kernel, spec, answer, is_named=True)
    except (jaxval.UsageError, jaxval.TranslationError) as error:
        return "refused", "", str(error)[:200]
    cause = note = ""
    if report.verdict == "wrong":
        leader = report.groups[0].leader
        cause = leader.cause.partition(":")[0] or leader.reason or "wrong values"
        is_expected = "wrong" in answer["probes"].values()
        note = "" if is_expected else confirmation(report, spec, answer, folder)
    if out:
        (out / f"{answer['id']}.txt").write_text(str(report), "utf-8")
    return report.verdict, cause, f"{report.needs or ''}{note} ({time.monotonic() - started:.0f} s)"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("answers", type=Path)
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the answers' ids")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--out", type=Path, help="a folder for the reports")
    options = parser.parse_args()
    lines = options.answers.read_text("utf-8").splitlines()
    lines = [line for line in lines if any(part in json.loads(line)["id"] for part in options.only)]
    counts = Counter()
    # A kernel may leave the GPU unusable for its process.
    results = in_processes(partial(judged, options.out), lines, options.processes, each=1)
    for line, (verdict, cause, note) in results:
        answer = json.loads(line)
        label = "a wrong probe" if "wrong" in answer["probes"].values() else "no wrong probe"
        counts[label, verdict, cause] += 1
        print(f"{answer['id']}: {label}; {verdict}; {cause}; {note}", flush=True)
    for key, count in sorted(counts.items()):
        print(f"{count:3} {', '.join(filter(None, key))}")


if __name__ == "__main__":
    main()
