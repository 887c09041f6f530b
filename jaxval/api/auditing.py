"""`audit`: runs a function a primitive at a time, and judges each on what it really received."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxval.api.models import audit_file
from jaxval.bounds.model import Model
from jaxval.core.errors import require
from jaxval.core.privacy import public
from jaxval.frontends.calling import Convention, placed
from jaxval.frontends.stepping import run_in_steps
from jaxval.report.report import Audit
from jaxval.runner.audit import AuditRun
from jaxval.runner.known import KnownSource, load_known
from jaxval.targets.device import Device, find_device
from jaxval.targets.libraries import is_module, libraries_in, library_used_by
from jaxval.targets.naming import kernel_name


def audit(
    function: Callable[..., object] | str | PathLike[str],
    *args: object,
    kwargs: Mapping[str, object] | None = None,
    subnormals: str = "any",
    operands: str | None = None,
    algorithm: str | None = None,
    allow: Iterable[str] | str = (),
    device: str | None = None,
    known: KnownSource = None,
    **keywords: object,
) -> Audit:
    """Judges each step of `function(*args)` on the inputs that it gets on the device.

    A step is a primitive of a JAX function, or an ATen operator of a PyTorch function or module.
    No error is carried from one to the next, so the depth of a model does not matter. Each runs
    alone, so a fault that takes a compiler's fusion to appear is for `check_function`.

    The options are those of `jaxval.check`. Other keywords go to `function`, and so do those in
    `kwargs`. The report also has `output`, `judged` and `skipped`, and each of its results has a
    `primitive` and a `source`.

    `function` may also be the path of an .onnx or a .tflite file, which runs in the runtime that
    the keyword `target` names. Its inputs go in order or by name, and `seed` decides the others.
    """
    if isinstance(function, str | PathLike):
        require(device in (None, "cpu"), "a model file runs on the cpu only")
        target: Any = keywords.pop("target", None)
        seed: Any = keywords.pop("seed", 0)
        inputs: Any = dict(enumerate(args)) | {**(kwargs or {}), **keywords}
        return audit_file(
            Path(function), target, inputs, Model.of(locals()), load_known(known), seed
        )
    require(callable(function), f"function must be callable, got {type(function).__name__}")
    is_mapping = kwargs is None or isinstance(kwargs, Mapping)
    require(is_mapping, f"kwargs must map names to arguments, got {type(kwargs).__name__}")
    name, model = public(kernel_name(function)), Model.of(locals())
    new_run = partial(AuditRun, name, model, known=load_known(known))
    keywords = {**(kwargs or {}), **keywords}
    in_library = _in_torch if _is_in_torch(function, (args, keywords)) else _in_jax
    run, output = in_library(new_run, function, args, keywords, device)
    makers = run.saved, partial(run.saved, may_shrink=False)
    report = Audit(run.ledger.header, run.ledger.results(), *makers)
    report.output = output
    return report


def _is_in_torch(function: Callable[..., object], arguments: object) -> bool:
    if "torch" not in sys.modules:
        return False
    leaves = [leaf for _, leaf in placed(arguments)]
    if is_module(function) or any(map(is_module, leaves)):
        return True
    if any(isinstance(leaf, sys.modules["torch"].Tensor) for leaf in leaves):
        return library_used_by(function, given="torch") == "torch"
    has_jax_arrays = any(isinstance(leaf, jax.Array) for leaf in leaves)
    return not has_jax_arrays and libraries_in(function) - {"numpy"} == {"torch"}


def _in_jax(
    new_run: Callable[[Device], AuditRun],
    function: Callable[..., object],
    args: Sequence[object],
    keywords: Mapping[str, object],
    device: str | None,
) -> tuple[AuditRun, object]:
    run = new_run(chosen := find_device(device, "jax"))
    arguments = (*args, *keywords.values())
    convention = replace(Convention.of(arguments, _is_array, False), keywords=tuple(keywords))
    arrays = [jax.device_put(x, chosen.handle) for x in jax.tree.leaves(arguments) if _is_array(x)]
    with jax.default_device(chosen.handle):
        output = run_in_steps(lambda *xs: convention.apply(function, xs), arrays, run)
        # The dtype of a random key is not NumPy's.
        leaves = (y for y in jax.tree.leaves(output) if isinstance(y.dtype, np.dtype))
        run.finish(map(np.asarray, leaves))
    return run, output


def _in_torch(
    new_run: Callable[[Device], AuditRun],
    function: Callable[..., object],
    args: Sequence[object],
    keywords: Mapping[str, object],
    device: str | None,
) -> tuple[AuditRun, object]:
    from jaxval.frontends.pytorch.stepping.watching import unseen  # it loads PyTorch
    from jaxval.frontends.pytorch.stepping.whole import TorchModel

    model = TorchModel(function, args, keywords, device)
    run = new_run(model.device)
    outcome = model.run(run)
    with unseen():
        run.finish(outcome.arrays)
    run.ledger.facts["departure"] = outcome.departure
    if outcome.gap:
        run.ledger.add_gap(outcome.gap)
    return run, outcome.output


def _is_array(leaf: object) -> bool:
    require(not isinstance(leaf, jax.ShapeDtypeStruct), "audit needs arrays, not their shapes")
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)
