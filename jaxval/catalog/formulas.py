"""Softmax, the norms and attention as graphs, which the same rules bound as any spec.

Each is written as the textbook has it. docs/bounds-reductions.md says what that lets a kernel do.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxval.bounds.enclosure import Drawn, Enclosure
from jaxval.bounds.model import Model, accumulator
from jaxval.bounds.operands import operand
from jaxval.core.attributes import Attrs
from jaxval.core.call import Call, Shape
from jaxval.core.dtypes import FLOAT32, FloatFormat, element_type
from jaxval.core.quantized import QArray, dtype_of
from jaxval.graph.analysis import Prepared
from jaxval.graph.context import Context
from jaxval.graph.drawing import Draws, with_draws
from jaxval.graph.evaluate import enclosure, evaluate
from jaxval.graph.formula import Symbol, prepared_formula
from jaxval.graph.tiling import Part
from jaxval.graph.values import Value, combined, unknown
from jaxval.reference import weighting
from jaxval.reference.normalization import channel_axis, grouped, trailing_axes

Formula = Callable[..., Symbol]
"""Takes inputs of the dtype that a kernel works in, the tensors' dtype as `stored`, and attrs."""
_NOT_IN_FORMULAS = ("mixed_precision", "out_qinfo", "arithmetic")


def formula_bound(
    formula: Formula, call: Call, model: Model, has_products: bool = False
) -> Enclosure:
    """Bind `formula` with `partial` to get an operator's `bound`."""
    inputs = [_known(x, model, has_products) for x in call.inputs]
    working = _working_format(call)
    for position, x in enumerate(call.inputs):
        if dtype_of(x) != call.dtype and working != FLOAT32:  # a float32 parameter is narrowed
            inputs[position] = inputs[position]._replace(pending=working)
    attrs = {name: value for name, value in call.attrs.items() if name not in _NOT_IN_FORMULAS}
    prepared, context = _prepared(formula, inputs, call, model, attrs), Context(model)
    result = enclosure(evaluate(prepared, inputs, context)[0], stored_dtype(call), context)
    # The draws start from exact inputs, and narrow only the operands of products.
    if isinstance(call.lead, QArray) or (model.operands and not has_products):
        return result
    return with_draws([result], prepared, [x.value for x in inputs], context)[0]


def formula_value(
    formula: Formula, inputs: Sequence[Value], call: Call, model: Model, **attrs: Hashable
) -> Value:
    """What is known of `formula(*inputs, **attrs)`, at the precision that `call` asks for."""
    return evaluate(_prepared(formula, inputs, call, model, attrs), inputs, Context(model))[0]


def _prepared(
    formula: Formula, inputs: Sequence[Value], call: Call, model: Model, attrs: Attrs
) -> Prepared:
    working = _working_format(call).name
    described = tuple(
        (x.value.shape, element_type("bool" if x.value.dtype == bool else working).storage)
        for x in inputs
    )
    attrs = attrs | {"inner": formula, "stored": stored_dtype(call)}
    return prepared_formula(_rounded_at_the_end, described, model.allow, **attrs)


def stored_dtype(call: Call) -> np.dtype:
    """Codes are dequantized to float32."""
    element = element_type(call.dtype)
    return np.dtype(np.float32) if element.is_quantized else element.storage


def _working_format(call: Call) -> FloatFormat:
    return accumulator(call.dtype, call.attrs.get("mixed_precision", True))


def _rounded_at_the_end(*inputs: Symbol, inner: Formula, stored: np.dtype, **attrs: Any) -> Symbol:
    return inner(*inputs, stored=stored, **attrs).astype(stored)


def _known(x: np.ndarray | QArray, model: Model, has_products: bool = True) -> Value:
    """Declared `operands` narrow what goes into the products, or the inputs if there are none."""
    return Value(*operand(x, replace(model, operands=None) if has_products else model))


def _shifted(scores: Symbol, axis: int) -> Symbol:
    return scores - scores.reduce("max", (axis,))


def softmax(x: Symbol, *, axis: int, scale: float, stored: np.dtype) -> Symbol:
    weights = _shifted(x * scale, axis).apply("exp")
    return weights / weights.reduce("sum", (axis,))


def log_softmax(x: Symbol, *, axis: int, scale: float, stored: np.dtype) -> Symbol:
    shifted = _shifted(x * scale, axis)
    return shifted - shifted.apply("exp").reduce("sum", (axis,)).apply("log")


def _attention(*inputs: Symbol, scale: float, softcap: float | None, stored: np.dtype) -> Symbol:
    q, k, v, is_hidden, *bias = inputs
    scores = q.dot(k, -1, batch=2) * scale
    if softcap:
        scores = (scores / softcap).apply("tanh") * softcap
    for each in bias:
        scores = scores + each
    weights = _shifted(is_hidden.where(-np.inf, scores), -1).apply("exp")
    # The weights may be narrowed for the product, and the total may add up the narrowed ones.
    shares = weights / weights.rounded_to(stored).reduce("sum", (-1,))
    return shares.rounded_to(stored).dot(v, -2, batch=2)


def attention_bound(call: Call, model: Model) -> Enclosure:
    attrs, context = call.attrs, Context(model)
    q, k, v = weighting.by_head(call.inputs[:3], attrs["layout"])
    mask, keys, values = (*call.inputs, None)[3], _known(k, model), _known(v, model)
    options = {"scale": weighting.score_scale(attrs["scale"], q.shape), "softcap": attrs["softcap"]}
    finite_k, finite_v = (np.isfinite(x).all((2, 3), keepdims=True) for x in (k, v))

    def blocks() -> Iterator[tuple[Prepared, list[Value], np.ndarray]]:
        """A few queries at a time, so that the scores are never whole."""
        for rows, bias in weighting.query_blocks(q.shape, k.shape[2], mask, attrs["causal"]):
            is_hidden = np.atleast_1d(bias == -np.inf)
            inputs = [_known(q[:, :, rows], model), keys, values, Value(is_hidden)]
            if mask is not None and mask.dtype != bool:
                inputs.append(Value(np.where(is_hidden, 0.0, bias)))
            yield _prepared(_attention, inputs, call, model, options), inputs, is_hidden

    def joined(*parts: np.ndarray) -> np.ndarray:
        return np.moveaxis(np.concatenate(parts, 2), 1, attrs["layout"].index("H"))

    def draw(seed: int) -> Drawn | None:
        """A query that sees nothing has NaN here, so the second judge leaves it out."""
        found = (Draws(each, [x.value for x in inputs], context) for each, inputs, _ in blocks())
        parts = [draws.drawn(Part(0), seed) for draws in found]
        return Drawn.combined(joined, [x for x in parts if x]) if all(parts) else None

    parts = []
    for prepared, inputs, is_hidden in blocks():
        (part,) = evaluate(prepared, inputs, context)
        if is_hidden.any() or not k.shape[2]:
            part = _with_hidden_keys(part, is_hidden.all(-1, keepdims=True), finite_k & finite_v)
        parts.append(part)
    return replace(enclosure(combined(joined, parts), stored_dtype(call), context), drawn=draw)


def _with_hidden_keys(x: Value, sees_nothing: ArrayLike, is_finite: np.ndarray) -> Value:
    """A query that sees nothing gives zero. A hidden NaN may be skipped, or may spread."""
    x = combined(lambda a, zero: np.where(sees_nothing, zero, a), [x, Value(np.zeros(()))])
    if is_finite.all():
        return x
    return combined(lambda a, b: np.where(is_finite, a, b), [x, unknown(x.value)])


def _over_deviation(x: Symbol, variance: Symbol, epsilon: float) -> Symbol:
    return x / (variance + epsilon).apply("sqrt")


def _standardized(x: Symbol, axes: Shape, epsilon: float) -> Symbol:
    centered = x - x.mean(axes)
    return _over_deviation(centered, (centered * centered).mean(axes), epsilon)


def _affine(y: Symbol, parameters: Sequence[Symbol], stored: np.dtype) -> Symbol:
    """Times a scale and plus a bias, if given. ONNX returns to the tensors' dtype before each."""
    for apply, parameter in zip((Symbol.__mul__, Symbol.__add__), parameters):
        y = apply(y.rounded_to(stored), parameter)
    return y


def layer_norm(x: Symbol, *affine: Symbol, axis: int, epsilon: float, stored: np.dtype) -> Symbol:
    return _affine(_standardized(x, trailing_axes(axis, len(x.shape)), epsilon), affine, stored)


def rms_norm(x: Symbol, *scale: Symbol, axis: int, epsilon: float, stored: np.dtype) -> Symbol:
    y = _over_deviation(x, (x * x).mean(trailing_axes(axis, len(x.shape))), epsilon)
    return _affine(y, scale, stored)


def _along_channels(x: Symbol, vectors: Sequence[Symbol], layout: str) -> list[Symbol]:
    following = len(x.shape) - 1 - channel_axis(layout, len(x.shape))
    return [each.reshape(each.shape + (1,) * following) for each in vectors]


def group_norm(
    x: Symbol, *affine: Symbol, groups: int = 0, layout: str, epsilon: float, stored: np.dtype
) -> Symbol:
    """Without `groups`, each channel is one."""
    shape, axes = grouped(x.shape, groups or None, layout)
    y = _standardized(x.reshape(shape), axes, epsilon).reshape(x.shape)
    return _affine(y, _along_channels(x, affine, layout), stored)


def batch_norm(
    x: Symbol, *vectors: Symbol, layout: str, epsilon: float, stored: np.dtype
) -> Symbol:
    mean, variance, *parameters = _along_channels(x, vectors, layout)
    return _affine(_over_deviation(x - mean, variance, epsilon), parameters, x.dtype)


def l2_normalize(x: Symbol, *, axis: int, epsilon: float, stored: np.dtype) -> Symbol:
    # The floor goes under the root, where it keeps the interval of a zero row positive.
    floor = x.like(epsilon)
    return x / (x * x).reduce("sum", (axis,)).apply("max", floor * floor).apply("sqrt")
