"""Backward operators that PyTorch has no formula for: autograd differentiates the forward one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from jaxval.frontends.pytorch.formulas import FORMULAS, aten

# Each names its arguments as its forward operator does, and gives the gradients of the first ones.
_NAMES = """
    hardshrink softshrink grid_sampler_2d grid_sampler_3d replication_pad1d
    replication_pad2d replication_pad3d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d _weight_norm_interface
"""
_FORWARD = {f"{name}_backward": name for name in _NAMES.split()}
_FORWARD["_cdist_backward"] = "_cdist_forward"


def _differentiated(name: str, forward_name: str, /, *args: Any, **kwargs: Any) -> Any:
    backward, forward = getattr(aten, name).default, getattr(aten, forward_name).default
    given = dict(zip(_parameters(backward), args)) | kwargs
    gradient, count = args[0], len(backward._schema.returns)
    if "input_size" in given:  # a linear operator's gradient does not depend on its input
        given["self"] = gradient.new_zeros(given["input_size"])
    arguments: list[Any] = [
        given.get(each, given.get(f"saved_{each}")) for each in _parameters(forward)
    ]
    formula = FORMULAS.get(forward_name) or decomposition_table[forward]
    with torch.overrides.enable_reentrant_dispatch(), torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in arguments[:count]]
        y = formula(*inputs, *arguments[count:])
        y = y if isinstance(y, Tensor) else y[0]
        found = torch.autograd.grad(y, inputs, gradient.detach(), materialize_grads=True)
    return found if count > 1 else found[0]


def _parameters(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


DERIVATIVES: dict[str, Callable[..., Any]] = {
    name: functools.partial(_differentiated, name, forward) for name, forward in _FORWARD.items()
}
