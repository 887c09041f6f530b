"""Makes QArray and QuantInfo pytrees, so that one compiled program serves every scale."""

from dataclasses import fields
from typing import Any

import jax

from jaxval.core.quantized import QArray, QuantInfo


def _register(cls: type) -> None:
    names = [field.name for field in fields(cls)]

    def flatten(node: Any) -> tuple[list[Any], None]:
        return [getattr(node, name) for name in names], None

    def unflatten(_: None, leaves: Any) -> Any:
        # JAX rebuilds trees around placeholders, which the constructor would refuse.
        node: Any = object.__new__(cls)
        node.__dict__.update(zip(names, leaves))
        return node

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)


_register(QuantInfo)
_register(QArray)
