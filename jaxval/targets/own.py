"""The kernel that is tested where the user names none: the operator's own implementation."""

import functools

from jaxval import catalog
from jaxval.catalog.record.computation import Computation
from jaxval.core.errors import UsageError
from jaxval.targets.naming import Kernel


def own_kernel(operator: Computation, suffix: str = "") -> Kernel:
    """`suffix` picks a variant in `jaxval.ops`, such as `_runtime`."""
    if operator.implementation and not suffix:
        return operator.implementation
    if catalog.is_chain(operator.name):
        return _fused(operator.name)
    from jaxval import ops  # it loads JAX

    found = getattr(ops, operator.name + suffix, None)
    if found is None:
        raise UsageError(f"{operator.name} has no implementation of its own: name a kernel")
    return found


@functools.cache
def _fused(name: str) -> Kernel:
    from jaxval.catalog.fusion import chain_named

    return chain_named(name).composed(own_kernel)
