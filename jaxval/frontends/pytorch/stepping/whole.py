"""Runs a whole model: once while it is watched, and again untouched if that changes nothing."""

import copy
import functools
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor

from jaxval.core.departures import departure_of
from jaxval.core.errors import require
from jaxval.core.grounds import Gap, listing
from jaxval.frontends.calling import placed
from jaxval.frontends.holdings import Holdings
from jaxval.frontends.pytorch.running import uncompiled
from jaxval.frontends.pytorch.stepping.tensors import oddity, values
from jaxval.frontends.pytorch.stepping.watching import Watcher, unseen
from jaxval.frontends.steps import Visitor
from jaxval.targets.device import Device, find_device
from jaxval.targets.guards import in_torch

_PLAIN = (
    Tensor,
    torch.nn.Module,
    numbers.Number,
    str,
    bytes,
    torch.dtype,
    torch.device,
    np.ndarray,
    slice,
)
_ADVICE = "Hold the whole model to its eager form with check_function."
_OTHER_KERNELS = Gap(
    "the untouched model gives another output, so not all of its kernels were judged", _ADVICE
)
_COMPILED = Gap("the kernels that torch.compile makes were neither judged nor compared", _ADVICE)


class Outcome(NamedTuple):
    output: Any
    arrays: list[np.ndarray]
    """The numbers in `output`."""
    departure: str
    """How the untouched model's output compares, in a sentence."""
    gap: Gap | None = None


class TorchModel:
    """A function with its arguments, on the device of their tensors or on the `wanted` kind."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        wanted: str | None,
    ) -> None:
        held = Holdings(function).device
        given = [str(x.device) for x in _tensors((args, kwargs))]
        handle = torch.device(max([*given, held or "cpu"]))
        kind = {"cpu": "cpu", "cuda": "gpu"}.get(handle.type)
        require(kind, f"audit runs on the CPU and on CUDA, but a tensor is on {handle}")
        require(wanted in (None, "cpu", "gpu"), f"device must be 'cpu' or 'gpu', got {wanted!r}")
        found, is_moved = find_device(wanted or kind, "torch"), wanted not in (None, kind)
        handle = found.handle if is_moved else handle
        self.device = Device(found.platform, found.name, found.library, handle)
        if is_moved and held:
            is_module = isinstance(function, torch.nn.Module)
            require(is_module, f"the function holds tensors on {held}: move them to {handle}")
            function = copy.deepcopy(function).to(handle)  # type: ignore[attr-defined]

        def converted(x: object) -> object:
            if isinstance(x, np.ndarray):
                return in_torch(np.array(x, order="C")).to(handle)
            return x.to(handle) if is_moved and isinstance(x, Tensor) else x

        self._arguments = _mapped(converted, (args, kwargs))
        self._call = functools.partial(function, *self._arguments[0], **self._arguments[1])
        self._holdings = Holdings(function, *self._leaves())

    def run(self, visitor: Visitor) -> Outcome:
        leaves, attributes = self._leaves(), self._holdings.attributes()
        held = [*self._holdings.tensors.values(), *_tensors(self._arguments)]
        watcher = Watcher(visitor, self._holdings.module_names, held)
        with uncompiled():
            output = watcher.call(self._call)

        effects, is_same = watcher.effects, [*map(id, leaves)] == [*map(id, self._leaves())]
        if watcher.provenance.has_updated or attributes.changed() or not is_same:
            effects["updates what it holds or is given"] = None
        if odd := [x for x in leaves if not isinstance(x, _PLAIN)]:
            effects[f"may update its argument, a {type(odd[0]).__name__}"] = None
        with unseen():
            watcher.provenance.finish(_tensors(output), has_state=bool(effects))
        audited = _numbers(output)
        if effects or not audited:
            why = listing(effects) or "returns no numbers"
            departure = f"The model was not also run untouched, since it {why}."
            gap = _COMPILED if watcher.is_compiled else None
            return Outcome(output, list(audited.values()), departure, gap)
        untouched = _numbers(self._call())
        return Outcome(output, list(audited.values()), *_compared(audited, untouched, watcher))

    def _leaves(self) -> list[object]:
        return [leaf for _, leaf in placed(self._arguments)]


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for _, leaf in placed(tree) if isinstance(leaf, Tensor)]


def _mapped(function: Callable[[object], object], tree: Any) -> Any:
    """A container stays the user's own unless something in it changes, as the model may fill it."""
    new = jax.tree.map(function, tree)
    return tree if all(map(operator.is_, *map(jax.tree.leaves, (tree, new)))) else new


def _numbers(output: object) -> dict[str, np.ndarray]:
    """Copies, by their names."""
    found = {}
    with unseen():
        for place, y in placed(output):
            name = f"output {place}".strip()
            if isinstance(y, Tensor) and not oddity(y):
                found[name] = np.array(values(y))
            elif isinstance(y, int | float | np.ndarray):
                found[name] = np.array(y)
    return found


def _compared(
    audited: dict[str, np.ndarray], untouched: dict[str, np.ndarray], watcher: Watcher
) -> tuple[str, Gap | None]:
    found = {
        name: departure_of(audited.get(name), untouched.get(name)) for name in audited | untouched
    }
    departures = [(departure, name) for name, departure in found.items() if departure]
    if not departures:
        return "The untouched model gives the same output.", None
    worst, name = max(departures)
    why = ", as torch.compile has kernels of its own" if watcher.is_compiled else ""
    is_other = watcher.is_compiled or worst.is_gross(watcher.coarsest)
    return f"The untouched model's {name} {worst.words}{why}.", _OTHER_KERNELS if is_other else None
