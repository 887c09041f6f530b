"""Tells the tensors that are plain random draws from those that were given a structure."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_DRAWING = {"rand", "randn", "rand_like", "randn_like"}
_MOVING = {
    *("to", "cpu", "cuda", "clone", "contiguous", "detach", "requires_grad", "pin_memory"),
    *("type", "type_as", "double", "float", "half", "bfloat16"),
}
_SCALING = {"mul", "rmul", "imul", "div", "truediv", "itruediv"}


class PlainDraws(TorchFunctionMode):
    """Watches tensors being made, within its `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self._versions = WeakIdKeyDictionary()
        """A write to a tensor, or to any view of it, changes its version."""

    def __contains__(self, value: object) -> bool:
        """Whether it comes from `rand` or `randn`, at most moved, cast to a float or scaled."""
        if not isinstance(value, torch.Tensor) or value not in self._versions:
            return False
        return self._versions[value] == value._version

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        is_plain = name in _DRAWING or self._is_kept_plain(name, args, kwargs or {})
        result = func(*args, **kwargs or {})
        is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
        if is_plain and is_float and not result.is_inference():  # such a tensor has no version
            self._versions[result] = result._version
        return result

    def _is_kept_plain(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        is_scaled = name in _SCALING and len(args) == 2 and isinstance(args[1], Real)
        is_kept = name in _MOVING or (is_scaled and args[1] != 0 and not kwargs)
        return is_kept and bool(args) and args[0] in self
