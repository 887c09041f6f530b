"""The two usual ways to compare outputs, re-enacted."""

import numpy as np

from jaxval.core.quantized import values_of

# torch.testing's relative tolerances are tighter than hand-written tests use; these are typical.
ALLCLOSE = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 2e-2}


def as_float64(tensor):
    return np.asarray(values_of(tensor)).astype(np.float64)


def allclose_limits(dtype):
    """The keywords of `np.allclose`: one code for quantized dtypes, nothing for integers."""
    if dtype in ALLCLOSE:
        return {"rtol": ALLCLOSE[dtype], "atol": ALLCLOSE[dtype]}
    return {"rtol": 0, "atol": int(dtype != "int32")}


@np.errstate(all="ignore")
def acl_accepts(actual, expected, tolerance):
    """Arm Compute Library's comparison, under one of its case groups' tolerances."""
    error = np.abs(actual - expected)
    neither_finite = ~np.isfinite(actual) & ~np.isfinite(expected)
    fine = (actual == expected) | neither_finite
    if "abs" in tolerance:
        fine |= error <= tolerance["abs"]
    else:
        floor = np.where((expected == 0) | tolerance.get("rel_in_float16", False), 0.01, 1e-5)
        fine |= error <= np.maximum(tolerance["rel"] * np.abs(expected), floor)
        fine |= error <= tolerance.get("abs_fallback", 0)
    return np.count_nonzero(~fine) <= tolerance.get("mismatch_fraction", 0) * fine.size
