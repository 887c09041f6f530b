"""The parameters and buffers of PyTorch's that a function holds. It never imports PyTorch."""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from jaxval.core.errors import UsageError
from jaxval.targets.libraries import reached_from

type Tensor = Any
# `torch.compile` puts this into the names.
_WRAPPER = "_orig_mod."


class Holdings:
    """Those of the modules that the `roots` are or mention, and the tensors that they mention."""

    def __init__(self, *roots: object) -> None:
        self._roots = roots

    def __getstate__(self) -> dict[str, object]:
        """A worker may import a function anew, and must then give its tensors these values."""
        return {"roots": self._roots, "values": self.tensors}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._roots = state["roots"]
        for name, own in self.tensors.items():
            sent = state["values"].get(name, own)
            if sent is not own and (sent.shape, sent.dtype) == (own.shape, own.dtype):
                own.data = sent.data

    @functools.cached_property
    def _reached(self) -> tuple[list[Any], list[Tensor]]:
        if (torch := sys.modules.get("torch")) is None:
            return [], []
        items = {id(x): x for root in self._roots for x, _ in reached_from(root)}.values()
        modules = [x for x in items if isinstance(x, torch.nn.Module)]
        return modules, [x for x in items if isinstance(x, torch.Tensor)]

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """By name. Those of several modules have the module's number in front."""
        modules, loose = self._reached
        named: dict[int, tuple[str, Tensor]] = {}
        owners = 0
        for module in modules:
            pairs = [*module.named_parameters(), *module.named_buffers()]
            if new := [(name, x) for name, x in pairs if id(x) not in named]:
                prefix, owners = f"{owners}." if owners else "", owners + 1
                named |= {id(x): (prefix + name.replace(_WRAPPER, ""), x) for name, x in new}
        loose = [x for x in loose if id(x) not in named]
        return dict(named.values()) | {f"tensor {i}": x for i, x in enumerate(loose)}

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(name for name, x in self.tensors.items() if x.requires_grad and x.is_leaf)

    @property
    def device(self) -> str | None:
        """A scalar on the CPU goes with tensors on any device."""
        devices = (x.device for x in self.tensors.values() if x.dim() or x.device.type != "cpu")
        return max(map(str, devices), default=None)

    def names_of(self, views: Iterable[Tensor]) -> list[str]:
        addresses = {x.untyped_storage().data_ptr() for x in views}
        return [n for n, x in self.tensors.items() if x.untyped_storage().data_ptr() in addresses]

    def counterparts(self, spec: "Holdings") -> tuple[str, ...]:
        """For each parameter of the `spec`, the name of the tensor here that stands for it."""
        return tuple(self._counterpart(name, spec.tensors[name]) for name in spec.parameters)

    def _counterpart(self, name: str, wanted: Tensor) -> str:
        alike = {n: x for n, x in self.tensors.items() if x.shape == wanted.shape}
        for is_match in (
            lambda n, x: x is wanted,
            lambda n, x: n == name,
            lambda n, x: x.dtype == wanted.dtype and x.cpu().equal(wanted.cpu()),
        ):
            if len(found := [n for n, x in alike.items() if is_match(n, x)]) == 1:
                return found[0]
        raise UsageError(
            f"the gradient of the spec's parameter {name!r} cannot be judged, as the kernel holds "
            "no tensor of that name, nor just one of those values. Give it that name, or turn "
            "off `requires_grad` in the spec"
        )

    @contextlib.contextmanager
    def kept(self, values: bool = True) -> Iterator[None]:
        """Afterwards each module has its old attributes, and each tensor its old `values`."""
        modules = [inner for module in self._reached[0] for inner in module.modules()]
        tables = [each for m in modules for each in (vars(m), m._buffers, m._parameters)]
        before = [(table, dict(table)) for table in tables]
        copies = [(x, x.detach().clone()) for x in self.tensors.values() if values]
        try:
            yield
        finally:
            for table, entries in before:
                table.clear()
                table.update(entries)
            for tensor, copy in copies:
                if not tensor.equal(copy):  # a broadcast view cannot even be written to
                    tensor.data.copy_(copy)
