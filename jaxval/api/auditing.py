"""`audit`: runs a function a primitive at a time, and judges each on what it really received."""

from collections.abc import Callable, Iterable
from functools import partial

import jax
import numpy as np

from jaxval.bounds.model import Model
from jaxval.core.errors import require
from jaxval.core.privacy import public
from jaxval.frontends.calling import Convention
from jaxval.frontends.stepping import run_in_steps
from jaxval.report.report import Audit
from jaxval.runner.audit import AuditRun
from jaxval.runner.known import KnownSource, load_known
from jaxval.targets.device import find_device
from jaxval.targets.naming import kernel_name


def audit(
    function: Callable[..., object],
    *args: object,
    subnormals: str = "any",
    operands: str | None = None,
    algorithm: str | None = None,
    allow: Iterable[str] | str = (),
    device: str | None = None,
    known: KnownSource = None,
) -> Audit:
    """Judges each primitive of `function(*args)` on the inputs that it gets on the device.

    No error is carried from one primitive to the next, so the depth of a model does not matter.
    Each is compiled alone, so a fault that takes fusion to appear is for `check_function`.

    The options are those of `jaxval.check`. The report also has `output`, `judged` and `skipped`,
    and each of its results has a `primitive` and a `source`.
    """
    require(callable(function), f"function must be callable, got {type(function).__name__}")
    model, chosen = Model.of(locals()), find_device(device, "jax")
    run = AuditRun(public(kernel_name(function)), model, chosen, load_known(known))
    convention = Convention.of(args, _is_array, False)
    arrays = [jax.device_put(x, chosen.handle) for x in jax.tree.leaves(args) if _is_array(x)]
    with jax.default_device(chosen.handle):
        output = run_in_steps(lambda *xs: convention.apply(function, xs), arrays, run)
        # The dtype of a random key is not NumPy's.
        leaves = (y for y in jax.tree.leaves(output) if isinstance(y.dtype, np.dtype))
        run.finish(map(np.asarray, leaves))
    makers = run.saved, partial(run.saved, may_shrink=False)
    report = Audit(run.ledger.header, run.ledger.results(), *makers)
    report.output = output
    return report


def _is_array(leaf: object) -> bool:
    require(not isinstance(leaf, jax.ShapeDtypeStruct), "audit needs arrays, not their shapes")
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)
