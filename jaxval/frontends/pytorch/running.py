"""Runs the real spec, and leaves what it holds as it was."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from jaxval.core.quantized import on_host
from jaxval.frontends.fronts import Flat
from jaxval.frontends.holdings import Holdings
from jaxval.targets.guards import in_torch


def uncompiled() -> contextlib.AbstractContextManager[object]:
    """With any `torch.compile` set aside."""
    is_compiling = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_compiling else contextlib.nullcontext()


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Whatever the caller has switched on."""
    with uncompiled(), torch.inference_mode(False), torch.no_grad():
        yield


class RealSpec:
    """Each method gives its outputs for `arrays`, on the first of the `devices` that works."""

    def __init__(
        self, flat: Flat, holdings: Holdings, devices: Sequence[str], arrays: Sequence[np.ndarray]
    ) -> None:
        self._flat, self._holdings, self._devices, self._arrays = flat, holdings, devices, arrays

    def as_it_is(self) -> list[np.ndarray]:
        return self._outputs(self._flat)

    def on_views(self) -> list[np.ndarray]:
        return self._outputs(lambda *inputs: self._flat(*map(_with_gaps, inputs)))

    def in_float64(self) -> list[np.ndarray]:
        def widened(*inputs: Tensor) -> list[Tensor]:
            for tensor in self._holdings.tensors.values():
                tensor.data = _in_float64(tensor.data)
            with _InFloat64():
                return self._flat(*map(_in_float64, inputs))

        return self._outputs(widened)

    def _outputs(self, flat: Flat) -> list[np.ndarray]:
        errors = []
        for device in self._devices:
            try:
                with plainly(), self._holdings.kept():
                    inputs = [in_torch(np.array(x, order="C")).to(device) for x in self._arrays]
                    return [np.array(on_host(y.detach())) for y in flat(*inputs)]
            except RuntimeError as error:
                errors.append(error)
        raise errors[0]


class _InFloat64(TorchDispatchMode):
    """Gives every float that type, whatever the spec asks for."""

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        def wide(dtype: torch.dtype) -> torch.dtype:
            return torch.float64 if dtype.is_floating_point else dtype

        arguments = tree_map_only(torch.dtype, wide, (args, kwargs or {}))
        args, kwargs = tree_map_only(Tensor, _in_float64, arguments)
        return tree_map_only(Tensor, _in_float64, op(*args, **kwargs))


def _in_float64(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


def _with_gaps(x: Tensor) -> Tensor:
    return torch.cat([x, x], -1)[..., : x.shape[-1]] if x.dim() else x
