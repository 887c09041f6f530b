"""Finds out which library a spec is written in, and reads it with that library's front end."""

import contextlib
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from jaxval.bounds.model import Model
from jaxval.core.errors import UsageError, require
from jaxval.frontends.arguments import (
    Leaf,
    array_leaves,
    described,
    is_array,
    is_int64,
    is_tensor,
    strides_of,
)
from jaxval.frontends.calling import Convention
from jaxval.frontends.holdings import Holdings
from jaxval.frontends.spec import Spec
from jaxval.targets.libraries import imported_beside, libraries_in, library_used_by
from jaxval.targets.naming import Kernel


@dataclass(frozen=True)
class Reading:
    """A function and its inputs, as `check_function` has received them."""

    function: Kernel
    arguments: Sequence[object]
    keywords: tuple[str, ...]
    """The names of the last arguments."""
    refilled: Collection[int]
    gradients: bool
    kernel: Kernel | str
    arrays: str | None
    keeps_views: bool
    model: Model
    suite: str
    extras: Sequence[str]

    @property
    def leaves(self) -> list[Leaf]:
        return array_leaves(self.arguments)

    def spec(self) -> tuple[Spec, str]:
        """With the library whose arrays the kernel gets."""
        refusals = []
        for library in self._libraries():
            given = "torch" if any(map(is_tensor, self.leaves)) else None
            arrays = self.arrays or library_used_by(self.kernel, given, otherwise=library)
            require(not self.gradients or arrays != "numpy", _NO_GRADIENTS)
            try:
                spec = self._in_jax(arrays) if library == "jax" else self._in_torch(arrays)
                return spec.traced(), arrays
            except UsageError as refusal:
                refusals.append(refusal)
                # Code that does run in a library means what it means there.
                if not isinstance(refusal.__cause__, AttributeError | TypeError):
                    break
        raise refusals[0]

    def _libraries(self) -> list[str]:
        """The likeliest first. Code such as `x.sum(1)` names none, so what is around it decides."""
        named = libraries_in(self.function)
        if "torch" not in sys.modules and "torch" not in named:
            return ["jax"]
        if len(shown := named - {"numpy"}) == 1:
            return list(shown)
        is_module = hasattr(self.function, "named_parameters")
        is_imported = imported_beside(self.function) & {"jax", "torch"} == {"torch"}
        is_torch = is_module or is_imported or any(map(is_tensor, self.leaves))
        return ["torch", "jax"] if is_torch else ["jax", "torch"]

    def _in_jax(self, arrays: str, narrows: bool = True) -> Spec:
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

        spec = self._in_jax(arrays, narrows=arrays == "jax")
        holdings = Holdings(self.function, *spec.convention.leaves)
        devices = (str(x.device) for x in self.leaves if is_tensor(x) and hasattr(x, "device"))
        device = holdings.device or max(devices, default="cpu")
        front = TorchFront(holdings, device, arrays == "jax", spec.int64_inputs, self.gradients)
        spec = replace(spec, front=front)
        # Only a trace shows what it updates. If it does nothing else, that trace is refused.
        with contextlib.suppress(UsageError):
            spec.sizing  # noqa: B018
        mutable = tuple(sorted({*spec.convention.mutable, *front.written_inputs}))
        convention = replace(spec.convention, mutable=mutable, parameters=front.parameters)
        convention = replace(convention, has_state=bool(front.written_state))
        if convention == spec.convention and not front.written_inputs:
            return spec
        return replace(spec, convention=convention, updates_in_place=bool(front.written_inputs))


_NO_GRADIENTS = "gradients need a JAX or a PyTorch kernel"
