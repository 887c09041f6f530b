"""A suite of a model's layers: their shapes, attributes and quantization, with every fill."""

import zlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxval.cases.recoding import recipe_of
from jaxval.catalog import Operator
from jaxval.core.attributes import weight_layout
from jaxval.core.call import Call, Shape, Shapes
from jaxval.core.case import Fill, Series
from jaxval.core.encoding import to_json
from jaxval.core.quantized import QArray
from jaxval.suites.scope import ModelLayer, Scope
from jaxval.targets.interface import Interface


def layer_of(operator: Operator, call: Call) -> ModelLayer:
    """It holds none of the model's weights."""
    qinfos = [x.qinfo for x in call.inputs if isinstance(x, QArray)]
    per_channel = any(np.ndim(qinfo.scale) for qinfo in qinfos)
    recipe = recipe_of(call, weights=1 if operator.channel_axis else None)
    attrs = tuple(call.attrs.items())
    return ModelLayer(operator.name, call.dtype, call.shapes, attrs, per_channel, recipe)


def layer_series(operator: Operator, interface: Interface, scope: Scope) -> Iterator[Series]:
    """A pin overrides the model, and an attribute that the kernel lacks goes to its default."""
    fixed = scope.fixed(operator, interface)
    for layer in scope.layers:
        if layer.op != operator.name or layer.dtype not in scope.dtypes:
            continue
        attrs = dict(layer.attrs) | fixed
        shapes = _in_layout(layer, attrs.get("layout"))
        if len(shapes) < interface.required_inputs and operator.channel_axis:
            shapes += ((shapes[1][operator.channel_axis(attrs)],),)  # the kernel needs a bias
        if not operator.admits(shapes, attrs):
            continue
        program = scope.program(operator, interface, layer.dtype, shapes, attrs)
        # Two layers may differ in nothing but the quantization of their inputs.
        word = [f"q{zlib.crc32(repr(to_json(layer.recipe)).encode()):08x}"] if layer.recipe else []
        program = replace(
            program, per_channel=layer.per_channel, variants=(*word, *program.variants)
        )
        names = operator.fills_of(layer.dtype, shapes, attrs)
        yield Series(program, tuple(Fill(name, layer.recipe) for name in names))


def _in_layout(layer: ModelLayer, layout: str | None) -> Shapes:
    def moved(shape: Shape, given: str, wanted: str) -> Shape:
        return tuple(shape[given.index(axis)] for axis in wanted)

    (x, *others), own = layer.shapes, dict(layer.attrs).get("layout")
    if not (own and layout) or layout == own:
        return layer.shapes
    if len(x) != len(own):  # a norm takes any rank
        x = (x[0], *x[2:], x[1]) if layout.endswith("C") else (x[0], x[-1], *x[1:-1])
        return x, *others
    if others and len(others[0]) == len(own):
        others[0] = moved(
            others[0], *(weight_layout(each, "transpose" in layer.op) for each in (own, layout))
        )
    return moved(x, own, layout), *others
