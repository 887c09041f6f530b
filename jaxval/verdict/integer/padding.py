"""Padding that holds code 0, where the zero point belongs or nothing at all."""

import math
from collections.abc import Iterator

import numpy as np

from jaxval.core.attributes import spatial_axes, weight_layout
from jaxval.core.call import Call
from jaxval.core.quantized import QArray
from jaxval.reference import pooling
from jaxval.reference.arrays import padded
from jaxval.reference.windows import slides_over
from jaxval.verdict.integer.sums import Sums


def calls_padded_with_code_0(call: Call) -> Iterator[Call]:
    """Calls for which a right kernel gives what one with this trait gives for `call`."""
    attrs = call.attrs
    if "value" in attrs:
        yield call.with_attrs(value=-call.lead.qinfo.zero_point * call.lead.qinfo.scale)
    elif "output_padding" in attrs:
        yield _spread_out(call)
    elif "layout" in attrs:
        declared = attrs["padding"]
        for padding in dict.fromkeys([declared, _with_overhang(call)]):
            if any(map(any, padding)):
                x = padded(call.lead.values, dict(zip(spatial_axes(attrs["layout"]), padding)))
                yield _with_codes(call, x).with_attrs(padding=((0, 0),) * len(padding))


def average_adds_code_0(sums: Sums) -> bool:
    """For a kernel that adds such cells up, and yet divides by the right count."""
    call = sums.attempt.call
    if call.attrs.get("kind") != "avg" or not call.attrs["window"]:
        return False
    inside, declared = (
        pooling.divisor(call.shapes[0], **call.attrs | {"exclude_padding": is_excluded})
        for is_excluded in (True, False)
    )
    for cells in (declared, math.prod(call.attrs["window"])):
        outside = np.broadcast_to(cells - inside, sums.spec.shape).ravel()
        if sums.plus(-call.lead.qinfo.zero_point * outside).fit():
            return True
    return False


def _with_overhang(call: Call) -> tuple[tuple[int, int], ...]:
    """The padding up to the end of the last window, which `ceil_mode` may put further out."""
    if not (call.attrs.get("ceil_mode") and call.attrs["window"]):
        return call.attrs["padding"]
    return tuple(
        (slide.padding[0], max(slide.start(slide.outputs - 1) + slide.span - slide.size, 0))
        for slide in slides_over(call.shapes[0], **call.attrs)
    )


def _spread_out(call: Call) -> Call:
    """A transposed convolution as kernels do it: with code 0 between the cells and around them."""
    attrs, (x, w, *_) = call.attrs, call.inputs
    taps = [w.shape[axis] for axis in spatial_axes(weight_layout(attrs["layout"], True))]
    shape, cells, crops = list(x.shape), [slice(None)] * x.ndim, []
    for i, axis in enumerate(spatial_axes(attrs["layout"])):
        margin, stride = (taps[i] - 1) * attrs["dilation"][i], attrs["stride"][i]
        end = margin + (shape[axis] - 1) * stride + 1
        cells[axis] = slice(margin, end, stride)
        shape[axis] = end + margin + attrs["output_padding"][i]
        crops.append(tuple(crop + margin for crop in attrs["padding"][i]))
    codes = np.zeros(shape, x.values.dtype)
    codes[tuple(cells)] = x.values
    plain = {"stride": (1,) * len(taps), "output_padding": (0,) * len(taps)}
    return _with_codes(call, codes).with_attrs(padding=tuple(crops), **plain)


def _with_codes(call: Call, codes: np.ndarray) -> Call:
    return call.with_inputs(QArray(codes, call.lead.qinfo), *call.inputs[1:])
