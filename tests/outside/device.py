"""A compiled header, with kernels in Python standing in for those of a device."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

from jaxval.core.dtypes import element_type
from jaxval.outside.header.ranges import allowed_values
from jaxval.outside.manifest import Manifest
from jaxval.verdict.assessment import Attempt
from jaxval.verdict.outcomes import pending

STRICT = ("-Wall", "-Wextra", "-pedantic", "-Werror")
RIGHT, WRONG, UNJUDGED = range(3)
_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))
_GLUE = """
#include "jaxval_cases.h"
static int (*answer)(int, void *const *);
static int kernel(const jaxval_case *c, void *const *y) { return answer(c - jaxval_cases, y); }
int self_test(int (*given)(int, void *const *), int32_t *cases) {
    static jaxval_arena arena;
    jaxval_summary summary;
    answer = given;
    jaxval_self_test(kernel, NULL, &arena, &summary);
    for (int i = 0; i < 4; i++) cases[i] = summary.cases[i];
    return summary.verdict;
}
void check(int i, int output, const void *got, jaxval_mismatch *wrong) {
    *wrong = jaxval_check(&jaxval_cases[i], output, got);
}
const char *id(int i) { return jaxval_cases[i].id; }
const void *input(int i, int input) { return jaxval_cases[i].inputs[input].data; }
"""


class Device:
    def __init__(self, folder: Path, more: str = ""):
        source, library = folder / "glue.c", folder / "glue.so"
        source.write_text(_GLUE + more)
        flags = ["-std=c99", *STRICT, "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        self.library = ctypes.CDLL(library)
        self.library.id.restype, self.library.input.restype = ctypes.c_char_p, ctypes.c_void_p
        manifest = Manifest.load(folder)
        self.cases = [(entry, manifest.call(entry)) for entry in manifest.entries.values()]

    def check(self, number, output, got):
        """The count of wrong elements, and the first."""
        wrong = (ctypes.c_int32 * 2)()
        self.library.check(number, output, got.tobytes(), wrong)
        return tuple(wrong)

    def self_test(self, kernel):
        """`kernel` takes a case's number, and gives bytes or None. Returns verdict and counts."""

        def answer(number, outputs):
            if (data := kernel(number)) is not None:
                ctypes.memmove(outputs[0], data, len(data))
            return data is None

        counts = (ctypes.c_int32 * 4)()
        return self.library.self_test(_KERNEL(answer), counts), list(counts)

    def verdicts(self, model, rng):
        """For outputs near every edge: the id, what the checker finds, and what `judge` finds."""
        dtypes = {entry.case.program.dtype for entry, _ in self.cases}
        for number, (entry, call) in enumerate(self.cases):
            operator, own = entry.operator, model.for_dtype(entry.case.program.dtype, dtypes)
            allowed, specs = allowed_values(operator, call, own), operator.output_specs(call)
            right = [each.first.lowest.reshape(spec.shape) for each, spec in zip(allowed, specs)]
            for i, spec in enumerate(specs):
                for got in _probes(allowed[i], spec, rng):
                    outputs = (*right[:i], got.reshape(spec.shape), *right[i + 1 :])
                    blank = pending(operator, entry.case)
                    wrong = Attempt(blank, operator, call, outputs, own, False).assessed()[1].wrong
                    at = [] if wrong is None else np.flatnonzero(wrong).tolist()
                    yield blank.id, self.check(number, i, got), (len(at), at[0] if at else -1)


def _probes(allowed, spec, rng):
    """Each end of each range and its two neighbours, and then special values and any bits."""
    first, others = allowed
    bits = np.dtype(f"u{spec.storage.itemsize}")
    ends = [first.lowest, first.highest]
    for end in (others.lowest, others.highest) if others.at.size else ():
        ends.append(first.lowest.copy())
        ends[-1][others.at] = end
    for end in ends:
        yield from (x.view(spec.storage) for x in (end.view(bits) - 1, end, end.view(bits) + 1))
    if element_type(spec.dtype).is_float:
        special = np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan]).astype(spec.storage)
        yield rng.choice(special, first.at.size)
    yield np.frombuffer(rng.bytes(first.lowest.nbytes), spec.storage)
