"""Chains of operators that are compiled as one program, and judged as a whole.

A float chain is bounded as one graph. In a quantized one, each stage after the sum of products is
an activation or never falls as its input rises, so it is bounded at the two ends of that input.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxval import catalog
from jaxval.bounds.codes import in_codes
from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.grid import grid_of, nearest_above, nearest_below
from jaxval.bounds.model import Model
from jaxval.cases.code_fills import codes
from jaxval.cases.generate import Request, tensor
from jaxval.cases.space import ABSENT, Point, Space, among, one
from jaxval.catalog import formulas, windows
from jaxval.catalog.activation import activate, activated
from jaxval.catalog.record import QUANTIZATION, Attrs, FillsByType, Operator, Shapes
from jaxval.core.activations import DEFAULT_PARAMETERS
from jaxval.core.attributes import AttrValue, Choice, spatial_axes, weight_layout
from jaxval.core.call import Call, Shape
from jaxval.core.dtypes import FLOAT32
from jaxval.core.errors import require
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.graph.formula import Symbol
from jaxval.graph.vocabulary import Window
from jaxval.reference.quantization import real_values

_CHAINS = (
    *("conv2d+add+activation+pool2d", "conv2d+add+activation", "conv2d+pool2d+activation"),
    *("conv3d+add+activation+pool3d", "fully_connected+add+activation"),
)
# These are finite, and stay so along a chain.
_FLOAT_FILLS = ("normal", "integers", "sparse", "positive", "sparse_weights")
_CODE_FILLS = ("uniform", "centered", "ties", "narrow", "saturating")
_ACTIVATIONS = ("relu6", *(name for name in DEFAULT_PARAMETERS if name != "sqrt"))


def _passed_on(attrs: Mapping[str, AttrValue]) -> Attrs:
    """The attributes of its first stage that a chain has too."""
    dropped = ("activation", "mixed_precision", *QUANTIZATION)
    return {name: value for name, value in attrs.items() if name not in dropped}


class Chain:
    """The operators that `name` joins. The first is a sum of products."""

    def __init__(self, name: str) -> None:
        self.name, self.stages = name, [catalog.lookup(each) for each in name.split("+")]
        self.head, self.adds = self.stages[0], "+add" in name
        self.pool = next((stage for stage in self.stages if stage.name.startswith("pool")), None)
        self.defaults = _passed_on(self.head.defaults)
        if self.pool:
            self.defaults |= {"kind": "max", "window": (2,) * len(self.defaults["stride"])}
        self.defaults |= {"activation": "relu", "out_qinfo": None}

    def calls(self, others: tuple[Any, ...], attrs: Attrs) -> Iterator[tuple[Operator, Call]]:
        """Each stage, with its attributes and the inputs after its first."""
        for stage in self.stages:
            if stage is self.head:
                inputs, own = others[:1], {name: attrs[name] for name in _passed_on(stage.defaults)}
            elif stage is self.pool:
                inputs, own = (), {name: attrs[name] for name in ("kind", "window", "layout")}
                own["stride"] = attrs["window"]
            elif stage.name == "add":
                inputs, own = others[1:], {}
            else:
                inputs, own = (), {"activation": attrs["activation"]}
            if stage is self.stages[-1]:
                own["out_qinfo"] = attrs.get("out_qinfo")
            yield stage, Call(inputs, stage.defaults | own)

    def composed(self, function_of: Callable[[Operator], Any]) -> Callable[..., Any]:
        def chain(x: Any, *others: Any, **attrs: Any) -> Any:
            for stage, call in self.calls(others, self.defaults | attrs):
                x = function_of(stage)(x, *call.inputs, **call.attrs)
            return x

        kinds, names = inspect.Parameter, ["x", "w", "addend"] if self.adds else ["x", "w"]
        parameters = [kinds(name, kinds.POSITIONAL_OR_KEYWORD) for name in names]
        parameters += [kinds(n, kinds.KEYWORD_ONLY, default=v) for n, v in self.defaults.items()]
        vars(chain)["__signature__"] = inspect.Signature(parameters)
        return chain

    def shapes(self, shapes: Shapes, attrs: Attrs) -> Iterator[Shape]:
        """What each stage gives, if it accepts what it gets."""
        shape = shapes[0]
        for stage, call in self.calls(shapes[1:], attrs):
            stage.check((shape, *call.inputs), call.attrs)
            shape = tuple(stage.output_shape(shape, *call.inputs, **call.attrs))
            yield shape

    def check(self, shapes: Shapes, attrs: Attrs) -> None:
        sums, following, *_ = self.shapes(shapes, attrs)
        require(not self.adds or sums == following, f"addend does not broadcast to {sums}")

    def bound(self, call: Call, model: Model) -> Enclosure:
        if not isinstance(call.lead, QArray):
            return formulas.formula_bound(self._formula, call, model, has_products=True)
        low = exact = high = call.inputs[0]
        for stage, rest in self.calls(call.inputs[1:], call.attrs):
            result = _image(stage, rest, low, high, model)
            exact = stage.reference(exact, *rest.inputs, **rest.attrs)
            if stage is not self.stages[-1]:
                low, high = _stored(result, call.lead)
        return replace(result, value=real_values(exact))

    def _formula(self, x: Symbol, *others: Symbol, stored: np.dtype, **attrs: AttrValue) -> Symbol:
        """Each stage may hand on its result rounded to the tensors' dtype, or unrounded."""
        for stage, call in self.calls(others, attrs):
            shape = tuple(stage.output_shape(x.shape, *call.shapes, **call.attrs))
            if stage is self.head:
                x = _product(x, call.inputs[0], shape, call.attrs)
            elif stage is self.pool:
                x = _pooled(x.rounded_to(stored), shape, call.attrs)
            elif stage.name == "add":
                x = x.rounded_to(stored) + call.inputs[0]
            else:
                x = activate(x.rounded_to(stored), activation=attrs["activation"], stored=stored)
        return x

    def space(self) -> Space:
        head = self.head.space
        dropped = ("bias", "scales", "mixed_precision")
        factors: dict[str, tuple[object, ...]] = {
            name: tuple(each for each in classes if not each.needs)
            for name, classes in head.factors.items()
            if name not in dropped
        }
        factors |= {"bias": (ABSENT,), "activation": ("relu", among("another", *_ACTIVATIONS))}
        if self.adds:
            factors["addend"] = ("a bias", "a residual")
        if self.pool:
            sizes = (one(functools.partial(self._window, size), str(size)) for size in (2, 3))
            factors |= {"kind": ("max", "avg"), "window": tuple(sizes)}
        return Space(self._input_shapes, factors)

    def _sums(self, point: Point) -> Shape:
        attrs = {name: point[name] for name in _passed_on(self.head.defaults)}
        return tuple(self.head.output_shape(*self.head.space.shapes(point), **attrs))

    def _window(self, size: int, point: Point) -> Shape:
        return tuple(min(size, cells) for cells in windows.cells(self._sums(point), point))

    def _input_shapes(self, point: Point) -> Shapes:
        shapes, sums = self.head.space.shapes(point), self._sums(point)
        if not self.adds:
            return shapes
        channels = point["layout"].index("C") if "layout" in self.defaults else len(sums) - 1
        bias = (sums[channels], *[1] * (len(sums) - 1 - channels))
        return *shapes, bias if point["addend"] == "a bias" else sums

    def inputs(self, request: Request) -> tuple[Any, ...]:
        head = replace(request, shapes=request.shapes[:2], attrs=self._head_attrs(request.attrs))
        x, w = self.head.inputs(head)
        if not self.adds:
            return x, w
        draw = replace(request.draw, shape=request.shapes[2])
        if not isinstance(x, QArray):
            return x, w, tensor("integers" if request.fill == "integers" else "normal", draw)
        # A smaller scale, and no power of two apart, so that the addend must really be rescaled.
        addend = codes("centered", draw)
        return x, w, QArray(addend.values, QuantInfo(x.qinfo.scale / 3, addend.qinfo.zero_point))

    def record(self) -> Operator:
        parsers = {n: p for stage in self.stages[::-1] for n, p in stage.attributes.items()}
        return Operator(
            name=self.name,
            reference=self.composed(lambda stage: stage.reference),
            bound=self.bound,
            output_shape=lambda *shapes, **attrs: list(self.shapes(shapes, attrs))[-1],
            attributes=parsers | {"kind": Choice("max", "avg")},
            check=self.check,
            space=self.space(),
            fills=FillsByType(_FLOAT_FILLS, _CODE_FILLS),
            inputs=self.inputs,
            more_work=lambda shapes, attrs: self.head.more_work(
                shapes[:2], self._head_attrs(attrs)
            ),
            has_convolution=self.head.has_convolution,
            terms=lambda shapes, attrs: self.head.terms(shapes[:2], self._head_attrs(attrs)),
        )

    def _head_attrs(self, attrs: Attrs) -> Attrs:
        return next(self.calls((), attrs))[1].attrs


def _product(x: Symbol, w: Symbol, shape: Shape, attrs: Attrs) -> Symbol:
    if "layout" not in attrs:
        return x.dot(w, -1)
    layout, taps = attrs["layout"], weight_layout(attrs["layout"])
    of_images = (layout.index("N"), layout.index("C"), *spatial_axes(layout))
    of_weights = (taps.index("O"), taps.index("I"), *spatial_axes(taps))
    sizes = tuple(w.shape[axis] for axis in spatial_axes(taps))
    window = Window(sizes, attrs["stride"], attrs["padding"], (1,) * len(sizes), attrs["dilation"])
    groups = attrs.get("groups", 1) or x.shape[layout.index("C")]
    orders = of_images, of_weights, of_images
    return x.step(
        "conv", w, shape=shape, orders=orders, window=window, feature_groups=groups, batch_groups=1
    )


def _pooled(x: Symbol, shape: Shape, attrs: Attrs) -> Symbol:
    by_axis = dict(zip(spatial_axes(attrs["layout"]), attrs["window"]))
    sizes, ones = tuple(by_axis.get(axis, 1) for axis in range(len(shape))), (1,) * len(shape)
    window = Window(sizes, sizes, ((0, 0),) * len(shape), ones, ones)
    if attrs["kind"] == "max":
        return x.step("reduce_window_max", shape=shape, window=window)
    return x.step("reduce_window_sum", shape=shape, window=window) / math.prod(sizes)


def _image(stage: Operator, rest: Call, low: QArray, high: QArray, model: Model) -> Enclosure:
    """What `stage` may give, if its first input lies anywhere from `low` to `high`."""
    call = rest.with_inputs(low, *rest.inputs)
    if stage.name == "activation":
        least, most = real_values(low), real_values(high)
        ends = Enclosure((least + most) / 2, least, most)
        # Codes are dequantized in float32.
        return activated(ends.widened(lambda x: FLOAT32.unit * np.abs(x)), call, model)
    bottom: Any = stage.bound(call, model)
    if low is high:
        return bottom
    top: Any = stage.bound(rest.with_inputs(high, *rest.inputs), model)
    return Enclosure(bottom.value, bottom.low, top.high)


def _stored(result: Enclosure, like: QArray) -> tuple[QArray, QArray]:
    """The least and the most codes that a stage may hand on."""
    storage, codes = like.values.dtype, in_codes(result, like.qinfo)
    grid = grid_of(storage)
    low, high = nearest_below(codes.low, grid), nearest_above(codes.high, grid)
    return QArray(low.astype(storage), like.qinfo), QArray(high.astype(storage), like.qinfo)


@functools.cache
def chains() -> dict[str, Operator]:
    return {name: Chain(name).record() for name in _CHAINS}
