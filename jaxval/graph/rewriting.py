"""Replaces patterns that the plain rules would judge badly by steps with rules of their own."""

from dataclasses import replace

import numpy as np

from jaxval.graph.program import Graph, Slot, Step
from jaxval.graph.vocabulary import reduced_shape

_CASTS = ("cast",)
_RESHAPES = ("reshape", "broadcast")


def rewritten(graph: Graph) -> Graph:
    steps = (replace(s, bodies=tuple(map(rewritten, s.bodies))) for s in graph.steps)
    graph = replace(graph, steps=tuple(steps))
    for rewrite in _REWRITES:
        graph = replace(graph, steps=tuple(rewrite(graph, step) or step for step in graph.steps))
    return graph


def _extreme_test(graph: Graph, step: Step) -> Step | None:
    """The derivative of a maximum asks whether x equals it, and both carry the same error."""
    orders = (step.inputs, step.inputs[::-1]) if step.name == "eq" else ()
    return next(filter(None, (_tested_extreme(graph, step, *each) for each in orders)), None)


def _tested_extreme(graph: Graph, step: Step, x: Slot, compared: Slot) -> Step | None:
    extreme = graph.maker(compared, _RESHAPES)
    if extreme is None or x not in extreme.inputs:
        return None
    if extreme.name in ("max", "min") and extreme.outputs[0] == compared:
        rival = extreme.inputs[1 - extreme.inputs.index(x)]
        return replace(step, name="ge" if extreme.name == "max" else "le", inputs=(x, rival))
    if extreme.name in ("reduce_max", "reduce_min"):
        params = {"axes": extreme.params["axes"], "sign": 1 if extreme.name == "reduce_max" else -1}
        if compared.shape in ((), reduced_shape(x.shape, extreme.params["axes"])):
            return replace(step, name="is_extreme", inputs=(x,), params=params)
    return None


def _floor_test(graph: Graph, step: Step) -> Step | None:
    """PyTorch derives relu by asking if max(x, 0) is above 0. For x < 0 that is no tie."""
    if step.name not in ("le", "gt") or step.inputs[1].shape:
        return None
    floored, level = graph.maker(step.inputs[0], _CASTS), graph.constants.get(step.inputs[1])
    if floored is None or floored.name != "max" or floored.inputs[1].shape or level != 0:
        return None
    is_rounded = not np.can_cast(floored.dtype, step.inputs[0].dtype)
    is_same = graph.constants.get(floored.inputs[1]) == 0 and not is_rounded
    return replace(step, inputs=floored.inputs) if is_same else None


def _extreme_count(graph: Graph, step: Step) -> Step | None:
    """That derivative then divides by the number of extremes, which is never zero."""
    if step.name != "reduce_sum" or not step.is_float:
        return None
    test = graph.maker(step.inputs[0], _CASTS)
    if test and test.name == "is_extreme" and test.params["axes"] == step.params["axes"]:
        return replace(step, name="count_extremes")
    return None


def _masking(graph: Graph, step: Step) -> Step | None:
    """A product with truth values, which XLA makes into a select. The mask goes second."""
    if step.name != "mul" or not step.is_float or step.params["precision"].operands:
        return None
    for x, mask in (step.inputs, step.inputs[::-1]):
        cast = graph.maker(mask, _RESHAPES)
        if cast and cast.name == "cast" and cast.inputs[0].dtype == bool:
            return replace(step, name="mask", inputs=(x, mask))
    return None


def _softmax_shift(graph: Graph, step: Step) -> Step | None:
    """x - shift, where nothing reads its exponential but a sum and the division by that sum."""
    if step.name != "sub" or not step.is_float:
        return None
    match list(graph.readers(step.outputs[0], _CASTS)):
        case [(Step(name="exp") as exp, _)]:
            uses = list(graph.readers(exp.outputs[0], _CASTS))
        case _:
            return None
    by_name = {reader.name: (reader, slot) for reader, slot in uses if reader}
    if len(uses) != 2 or by_name.keys() != {"div", "reduce_sum"}:
        return None
    (division, numerator), (total, _) = by_name["div"], by_name["reduce_sum"]
    divisor, row = division.inputs[1], reduced_shape(step.shape, total.params["axes"])
    is_softmax = (
        list(graph.readers(total.outputs[0], (*_CASTS, *_RESHAPES))) == [(division, divisor)]
        and division.inputs[0] == numerator
        and divisor.shape == step.inputs[1].shape == row
    )
    return replace(step, name="softmax_shift") if is_softmax else None


def _online_exp(graph: Graph, step: Step) -> Step | None:
    """exp(x - shift) that is summed along the rows of the shift, as a kernel may do in one pass."""
    difference = graph.maker(step.inputs[0], _CASTS) if step.name == "exp" else None
    if difference is None or difference.name not in ("sub", "softmax_shift"):
        return None
    for total, _ in graph.readers(step.outputs[0], _CASTS):
        if total and total.name == "reduce_sum":
            axes = total.params["axes"]
            if difference.inputs[1].shape in ((), reduced_shape(step.shape, axes)):
                return replace(step, name="online_exp", params={"axes": axes, "sum": total.format})
    return None


_REWRITES = (_extreme_test, _floor_test, _extreme_count, _masking, _softmax_shift, _online_exp)
