"""The modules and tensors of PyTorch's that a function holds. It never imports PyTorch."""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from types import MethodType
from typing import Any

from jaxval.targets.libraries import is_module, reached_from

type Tensor = Any
# `torch.compile` puts this into the names.
_WRAPPER = "_orig_mod."
_PLAIN = (bool, int, float, str, type(None))


class Attributes:
    """What some modules held at one time, in their attributes and in the tables among those."""

    def __init__(self, modules: Iterable[object]) -> None:
        tables = [("", vars(module)) for module in modules]
        tables += [pair for _, table in tables for pair in table.items() if _is_table(pair[1])]
        self._tables = [(name, table, table.copy()) for name, table in tables]

    def changed(self) -> set[str]:
        """The names of what has been bound anew since."""
        return {name for each in self._tables for name in _changed(*each)}

    def put_back(self) -> None:
        for name, table, old in self._tables:
            if _changed(name, table, old):
                table.clear()
                (table.extend if isinstance(table, list) else table.update)(old)


class Holdings:
    """What the `roots` are, mention or contain."""

    def __init__(self, *roots: object) -> None:
        self._roots = roots

    def __getstate__(self) -> dict[str, object]:
        """A worker may import a function anew, and must then put what it holds into this state."""
        plain = [{k: v for k, v in vars(m).items() if type(v) in _PLAIN} for m in self._modules]
        return {"roots": self._roots, "tensors": self.tensors, "plain": plain}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._roots = state["roots"]
        for module, plain in zip(self._modules, state["plain"]):
            vars(module).update(plain)
        for name, own in self.tensors.items():
            own.data = state["tensors"].get(name, own).data

    @functools.cached_property
    def _reached(self) -> list[Any]:
        """In an order that only the code decides, with each module before its parts."""
        if "torch" not in sys.modules:
            return []
        return [item for item, _ in reached_from(self._roots, opened=_contents)]

    @functools.cached_property
    def _modules(self) -> list[Any]:
        tops = filter(is_module, self._reached)
        return list({id(inner): inner for top in tops for inner in top.modules()}.values())

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """By name. Those of a second module, and of later ones, end in its number: `bias #2`."""
        named: dict[int, tuple[str, Tensor]] = {}
        owners = 0
        for module in filter(is_module, self._reached):
            pairs = [*module.named_parameters(), *module.named_buffers()]
            if new := [(name.replace(_WRAPPER, ""), x) for name, x in pairs if id(x) not in named]:
                owners += 1
                named |= {id(x): (f"{name} #{owners}".removesuffix(" #1"), x) for name, x in new}
        loose = [x for x in self._reached if id(x) not in named and _is_tensor(x)]
        return dict(named.values()) | {f"tensor #{i}": x for i, x in enumerate(loose, 1)}

    @property
    def module_names(self) -> dict[int, str]:
        """By id, the qualified name of each module within the outermost one that holds it."""
        tops = sorted(filter(is_module, self._reached), key=lambda top: len([*top.modules()]))
        pairs = (pair for top in tops for pair in top.named_modules())
        return {id(module): f"{name}.".replace(_WRAPPER, "")[:-1] for name, module in pairs}

    def attributes(self) -> Attributes:
        return Attributes(self._modules)

    @property
    def parameters(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.tensors.items() if x.requires_grad and x.is_leaf}

    @property
    def device(self) -> str | None:
        """A GPU if any tensor lies on one. A scalar on the CPU goes with any device."""
        devices = (x.device for x in self.tensors.values() if x.dim() or x.device.type != "cpu")
        return max(map(str, devices), default=None)

    def name_of(self, view: Tensor) -> str | None:
        return next((n for n, x in self.tensors.items() if _address(x) == _address(view)), None)

    @contextlib.contextmanager
    def kept(self, values: bool = True) -> Iterator[set[str]]:
        """Afterwards each module has its old attributes, and each tensor its old memory.

        That memory has its old `values` too, if asked. The set that it gives then has the names of
        what was bound anew.
        """
        attributes = self.attributes()
        memory = {name: x.data for name, x in self.tensors.items()}
        copies = [(x, x.clone()) for x in memory.values() if values]
        rebound: set[str] = set()
        try:
            yield rebound
        finally:
            rebound |= attributes.changed()
            attributes.put_back()
            for name, data in memory.items():
                if _address(self.tensors[name]) != _address(data):
                    self.tensors[name].data = data
                    rebound.add(name)
            for data, copy in copies:
                if not data.equal(copy):  # a broadcast view cannot even be written to
                    data.copy_(copy)


def _contents(item: object) -> Iterable[object]:
    """What a search for code would pass over."""
    if isinstance(item, MethodType):
        return [item.__self__]
    if is_module(item):
        # Its own tables would spend the search on what `named_parameters` lists anyway.
        parts = [vars(inner) for inner in item.modules()]  # type: ignore[attr-defined]
        return [x for each in parts for name, x in each.items() if name not in _own_attributes()]
    if not isinstance(item, dict | list | tuple):
        return ()
    members = item.values() if isinstance(item, dict) else item
    return [x for x in members if type(x) not in _PLAIN]


@functools.cache
def _own_attributes() -> frozenset[str]:
    return frozenset(vars(sys.modules["torch"].nn.Module()))


def _is_tensor(item: object) -> bool:
    torch = sys.modules["torch"]
    return isinstance(item, torch.Tensor) and item.layout == torch.strided


def _is_table(value: object) -> bool:
    return isinstance(value, dict | list)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _changed(name: str, table: Any, old: Any) -> list[str]:
    """The names of the entries that differ. A list has the `name` of its attribute."""
    if isinstance(table, list):
        return [name] if [*map(id, table)] != [*map(id, old)] else []
    return [str(key) for key in {*table, *old} if table.get(key, table) is not old.get(key, old)]
