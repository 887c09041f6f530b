"""Quantized operands as model files have them, and the catalogue's calls on such operands."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxval import catalog
from jaxval.core.dtypes import FLOAT32
from jaxval.core.quantized import HostTensor, QArray, QuantInfo, values_of
from jaxval.frontends.models.meaning import Lacking, Meaning, Request, needs

# A converter may round the product of two scales once more than we do, or once less.
_BIAS_SCALE_ERROR = 4 * FLOAT32.unit


class Coded(NamedTuple):
    """Codes of any type. The scale and the zero point broadcast against them."""

    values: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray

    @classmethod
    def along(
        cls, values: np.ndarray, scale: np.ndarray, zero_point: np.ndarray | None, axis: int = -1
    ) -> "Coded":
        """From one scale and zero point, or from a vector of them for `axis`."""

        def spread(vector: np.ndarray) -> np.ndarray:
            if vector.size == 1 or vector.ndim > 1:
                return vector.reshape(()) if vector.size == 1 else vector
            return vector.reshape(-1, *[1] * (values.ndim - 1 - axis % values.ndim))

        return cls(
            values, spread(scale), spread(np.zeros(()) if zero_point is None else zero_point)
        )

    @property
    def steps(self) -> np.ndarray:
        return self.values.astype(np.float64) - self.zero_point.astype(np.float64)

    @property
    def real(self) -> np.ndarray:
        """What a runtime that dequantizes them goes on with."""
        return np.asarray(self.steps * self.scale.astype(np.float64)).astype(self.scale.dtype)


type Operand = np.ndarray | Coded | None


def as_bias(codes: np.ndarray | None, x: Coded, w: Coded) -> Coded | None:
    """A bias that counts steps of the product of the two scales."""
    return None if codes is None else Coded.along(codes, np.ravel(x.scale * w.scale), None)


def on_codes(translate: Callable[..., Meaning], operands: Sequence[Operand]) -> Meaning:
    """What `translate` makes of the operands, with those that hold codes as QArrays.

    A translator may rearrange its inputs. So it is also given their scales, and then their zero
    points, in place of the codes, which shows where those end up.
    """

    def translated(part: Callable[[Coded], np.ndarray]) -> Request:
        found = translate(*(part(x) if isinstance(x, Coded) else x for x in operands))
        needs(not isinstance(found, Request), "codes")
        assert isinstance(found, Request)
        return found

    if not any(isinstance(x, Coded) for x in operands):
        return translate(*operands)
    scales = translated(lambda x: np.broadcast_to(x.scale.astype(np.float64), x.values.shape))
    zeros = translated(lambda x: np.broadcast_to(x.zero_point.astype(np.float64), x.values.shape))
    request = translated(lambda x: x.values)
    needs(repr(request.attrs) != repr(scales.attrs), "an attribute that is quantized")
    operator, inputs = catalog.lookup(request.op), list(request.inputs)
    channels = operator.channel_axis and operator.channel_axis(operator.defaults | request.attrs)
    for position, (scale, zero) in enumerate(zip(scales.inputs, zeros.inputs)):
        is_coded = scale.dtype == np.float64
        if operator.channel_axis and position == 2:
            units, bias = _product_units(*inputs[:2]), inputs[2]
            is_in_units = np.allclose(scale, units, rtol=_BIAS_SCALE_ERROR, atol=0)
            needs(is_coded and (zero.any() or not is_in_units), "a bias in other units")
            # An integer kernel has to round a float bias.
            inputs[2] = bias if is_coded else np.rint(bias / units).astype(np.int32)
        elif is_coded:
            axis = channels if position == 1 else None
            qinfo = QuantInfo(_vector(scale, axis), _vector(zero, axis, like=scale))
            inputs[position] = QArray(values_of(inputs[position]), qinfo)
    return request._replace(inputs=tuple(inputs))


def _vector(spread: np.ndarray, axis: int | None, like: np.ndarray | None = None) -> np.ndarray:
    """The one value that is spread over a tensor, or those that run along `axis`."""
    values = spread[tuple(slice(None) if step else slice(1) for step in spread.strides)]
    if axis is None or values.shape[axis] == 1 or (like is not None and np.ptp(values) == 0):
        needs(values.size == 0 or np.ptp(values), "scales along this axis")
        return values.flat[0]
    rows = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
    needs(np.ptp(rows, axis=1).any(), "scales along this axis")
    return rows[:, 0]


def _product_units(x: HostTensor, w: HostTensor) -> np.ndarray:
    if not (isinstance(x, QArray) and isinstance(w, QArray)):
        raise Lacking("a product of codes with floats")
    return np.float32(x.qinfo.scale) * np.asarray(w.qinfo.scale, np.float32)
