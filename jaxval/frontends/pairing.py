"""Finds the kernel's tensor that stands for each parameter of a PyTorch spec."""

from collections.abc import Mapping

from jaxval.core.errors import require
from jaxval.frontends.holdings import Tensor


def counterparts(parameters: Mapping[str, Tensor], held: Mapping[str, Tensor]) -> tuple[str, ...]:
    """The names in `held`. A guess could fail a right kernel, so doubt is a refusal."""
    found: list[str] = []
    for name, wanted in parameters.items():
        names = _candidates(name, wanted, held)
        require(
            len(names) == 1 and names[0] not in found,
            f"the gradient of the spec's parameter {name!r} cannot be judged, as its values and "
            "its name single out no tensor that the kernel holds. Give the kernel's that name, or "
            "turn off `requires_grad` in the spec",
        )
        found += names
    return tuple(found)


def _candidates(name: str, wanted: Tensor, held: Mapping[str, Tensor]) -> list[str]:
    alike = {key: x for key, x in held.items() if x.shape == wanted.shape}
    if same := [key for key, x in alike.items() if x is wanted]:
        return same
    equal = [key for key, x in alike.items() if x.cpu().equal(wanted.cpu().to(x.dtype))]
    if len(equal) == 1:
        return equal
    named = [
        key
        for key in equal or alike
        if _path(key).endswith(_path(name)) or _path(name).endswith(_path(key))
    ]
    return [key for key in named if _path(key) == _path(name)] or named


def _path(name: str) -> str:
    """Without the number of its module, which depends on how the code is written."""
    return "." + name.partition(" #")[0]
