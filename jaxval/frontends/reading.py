"""Finds out which library a spec is written in, and reads it with that library's front end."""

import contextlib
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxval.bounds.model import Model
from jaxval.core.errors import UsageError, require
from jaxval.frontends.arguments import (
    Leaf,
    array_leaves,
    described,
    has_torch_dtype,
    is_array,
    is_int64,
    is_tensor,
    strides_of,
)
from jaxval.frontends.calling import Convention
from jaxval.frontends.holdings import Holdings
from jaxval.frontends.spec import Spec
from jaxval.graph.integers import is_unbounded_index
from jaxval.targets.libraries import imported_beside, is_module, libraries_in, library_used_by
from jaxval.targets.naming import Kernel

_NO_GRADIENTS = "gradients need a JAX or a PyTorch kernel"


@dataclass(frozen=True)
class Reading:
    """A function and its inputs, as `check_function` has received them."""

    function: Kernel
    arguments: Sequence[object]
    keywords: tuple[str, ...]
    """The names of the last arguments."""
    refilled: Collection[int]
    gradients: bool
    kernel: Kernel
    arrays: str | None
    device: str | None
    keeps_views: bool
    model: Model
    suite: str
    extras: Sequence[str]

    @property
    def leaves(self) -> list[Leaf]:
        return array_leaves(self.arguments)

    @property
    def given_device(self) -> str | None:
        """A GPU if any tensor among the inputs lies on one."""
        return max((str(x.device) for x in self.leaves if is_tensor(x)), default=None)  # type: ignore[union-attr]

    def spec(self) -> tuple[Spec, str]:
        """With the library whose arrays the kernel gets."""
        first, *others = self._libraries()
        try:
            spec, arrays = self._read(first)
        except UsageError as refusal:
            # Code that does run in a library means what it means there.
            if not (others and _lacks_a_method(refusal)):
                raise
            try:
                return self._read(others[0])
            except UsageError as later:
                raise refusal if _lacks_a_method(later) else later from None
        # Beside JAX, a bare `x.max(1)` is likelier to mean the maxima than PyTorch's pair.
        places = spec.kernel_convention.outputs or ()
        has_pairs = any(place.path[-1:] == ("indices",) for place in places)
        if has_pairs and others == ["jax"] and "jax" in imported_beside(self.function):
            with contextlib.suppress(UsageError):
                return self._read("jax")
        return spec, arrays

    def _read(self, library: str) -> tuple[Spec, str]:
        given = "torch" if self.given_device else None
        arrays = self.arrays or library_used_by(self.kernel, given, otherwise=library)
        require(not self.gradients or arrays != "numpy", _NO_GRADIENTS)
        spec = self._spec(arrays, narrows=True) if library == "jax" else self._in_torch(arrays)
        return spec.traced(), arrays

    def _libraries(self) -> list[str]:
        """The likeliest first. Code such as `x.sum(1)` names none, so what is around it decides."""
        named = libraries_in(self.function)
        if "torch" not in sys.modules and "torch" not in named:
            return ["jax"]
        if len(shown := named - {"numpy"}) == 1:
            return list(shown)
        is_imported = imported_beside(self.function) & {"jax", "torch"} == {"torch"}
        is_torch = is_module(self.function) or is_imported or any(map(has_torch_dtype, self.leaves))
        return ["torch", "jax"] if is_torch else ["jax", "torch"]

    def _spec(self, arrays: str, narrows: bool) -> Spec:
        leaves = self.leaves
        inputs, given = described(leaves, narrows)
        convention = replace(
            Convention.of(tuple(self.arguments), is_array, self.gradients),
            mutable=tuple(i for i, each in enumerate(inputs) if each.mutable),
            keywords=self.keywords,
        )
        keeps_views = self.keeps_views and arrays != "jax"
        return Spec(
            self.function,
            convention,
            inputs,
            {i: x for i, x in given.items() if i not in self.refilled},
            self.model,
            self.suite,
            self.extras,
            [i for i, x in enumerate(leaves) if is_int64(x) and not is_int64(inputs[i])],
            strides={i: s for i in given if keeps_views and (s := strides_of(leaves[i], arrays))},
            examples={i: given[i] for i in self.refilled},
        )

    def _in_torch(self, arrays: str) -> Spec:
        from jaxval.frontends.pytorch.front import TorchFront

        # PyTorch takes a NumPy scalar for a Python number.
        arguments = jax.tree.map(
            lambda x: x.item() if isinstance(x, np.generic) else x, self.arguments
        )
        spec = replace(self, arguments=arguments)._spec(arrays, narrows=arrays == "jax")
        holdings = Holdings(self.function, *spec.convention.leaves)
        device = (
            holdings.device
            or self.given_device
            or {"gpu": "cuda"}.get(self.device or "", self.device)
        )
        front = TorchFront(holdings, device, arrays == "jax", spec.int64_inputs, self.gradients)
        spec = replace(spec, front=front)
        # Only a trace shows what the spec updates. Until then, it may seem to return nothing.
        with contextlib.suppress(UsageError):
            spec.traced()
        front.is_settled = True
        convention = replace(
            spec.convention,
            mutable=tuple(sorted({*spec.convention.mutable, *front.written_inputs})),
            parameters=front.parameters,
            has_state=bool(front.written_state),
        )
        if convention != spec.convention or front.written_inputs:
            spec = replace(spec, convention=convention, updates_in_place=bool(front.written_inputs))
        _require_confined_indices(spec.traced())
        return spec


def _require_confined_indices(spec: Spec) -> None:
    """JAX defines what an index out of range reads. PyTorch raises, or loses the GPU."""
    for i, (x, name) in enumerate(zip(spec.inputs, spec.input_names)):
        is_free = x.dtype.kind in "iu" and not x.is_confined and i not in spec.given
        advice = f"{name} is an index: give its Input `below=` or `draw=`"
        require(not (is_free and is_unbounded_index(spec.first, i)), advice)


def _lacks_a_method(refusal: UsageError) -> bool:
    return isinstance(refusal.__cause__, AttributeError | TypeError)
