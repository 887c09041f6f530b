"""LiteRT's operators that the catalogue does not have, as JAX formulas."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from jaxval.frontends.models.meaning import Asked, Formula, Meaning, Translator, formula
from jaxval.frontends.models.tracing import computed, dynamically_quantized

# By operator, how many trailing axes of its input share a scale. In the others, each row has one.
_IMAGE_AXES = dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"), (1, 2, 3))


def hybrid(translator: Translator, kind: str) -> Translator:
    """A product of floats with 8-bit weights. A kernel may first round its input to 8 bits too."""

    def translate(node: Asked, *inputs: Any) -> Meaning:
        is_symmetric = node.either(False, True, None)
        if is_symmetric is None:
            return translator(node, *inputs)

        def product(*inputs: Any) -> jax.Array:
            request: Any = translator(node, *inputs)
            x, *others = request.inputs
            axes = _IMAGE_AXES.get(kind, (-2,) if request.attrs.get("transpose_a") else (-1,))
            rounded = dynamically_quantized(x, axes, is_symmetric)
            return computed(request._replace(inputs=(rounded, *others)))

        return Formula(product, inputs)

    return translate


TRANSLATORS: dict[str, tuple[Translator, ...]] = {
    "ADD_N": (formula(lambda node, *xs: functools.reduce(operator.add, xs)),),
    "ATAN2": (formula(lambda node, y, x: jnp.arctan2(y, x)),),
    "FLOOR_DIV": (formula(lambda node, x, y: jnp.floor(x / y)),),
    "FLOOR_MOD": (formula(lambda node, x, y: jnp.mod(x, y)),),
}
