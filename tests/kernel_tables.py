"""Helpers for tables of kernels that must pass, or be caught."""

import functools

import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jaxval
from jaxval.cases.generate import make_call
from jaxval.catalog import lookup
from jaxval.core.quantized import QArray
from jaxval.suites.generated import list_series
from jaxval.suites.scope import Scope
from jaxval.targets.interface import inspect_kernel

BF16 = jnp.bfloat16


def table(**rows):
    """Named parameters from `name=(op, dtype, kernel)`."""
    return parameterized.named_parameters((name, *row) for name, row in rows.items())


def widened(kernel, dtype=np.float32):
    """`kernel` on float inputs converted to `dtype`, with its result rounded once."""

    @functools.wraps(kernel)
    def wrapped(*inputs, **attrs):
        wide = [x.astype(dtype) if x.dtype == inputs[0].dtype else x for x in inputs]
        return np.asarray(kernel(*wide, **attrs)).astype(inputs[0].dtype)

    return wrapped


def real(x):
    if not isinstance(x, QArray):
        return x
    return (x.values.astype(np.float32) - x.qinfo.zero_point) * np.float32(x.qinfo.scale)


def codes(values, qinfo, like, whole=np.rint):
    limits = np.iinfo(like.values.dtype)
    steps = whole(values / np.float32(qinfo.scale)) + qinfo.zero_point
    return np.asarray(np.clip(steps, limits.min, limits.max)).astype(limits.dtype)


def assert_passes(op, dtype, kernel, **pins):
    jaxval.check(op, kernel, dtypes=[dtype], arrays="numpy", **pins).assert_ok()


@np.errstate(all="ignore")
def is_caught(op, dtype, kernel, opt_in=(), **pins):
    """Whether `check` would fail `kernel`. It stops at the first wrong output."""
    operator = lookup(op)
    interface = inspect_kernel(kernel, operator, "numpy")
    for series in list_series(
        operator, interface, Scope("quick", (dtype,), pins, frozenset(opt_in))
    ):
        for case in series.cases(0):
            call = make_call(operator, case)
            output = interface.invoke(kernel, operator, call)
            if jaxval.compare(op, output, *call.inputs, **call.attrs).status == "fail":
                return True
    return False
