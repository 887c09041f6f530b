"""Sliding windows over any number of spatial axes, for pooling and convolution alike."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxval.core.attributes import AttrValue, Padding, Sizes, spatial_axes
from jaxval.core.quantized import HostTensor
from jaxval.core.signatures import named
from jaxval.reference.arrays import padded


class Slide(NamedTuple):
    """A window of `taps` cells that slides along `axis`, which has `size` cells."""

    axis: int
    size: int
    taps: int
    stride: int
    padding: tuple[int, int]
    dilation: int = 1
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        """The number of windows."""
        whole_steps, leftover = divmod(self.size + sum(self.padding) - self.span, self.stride)
        count = whole_steps + 1
        if self.ceil_mode and leftover and self.start(count) < self.size:
            count += 1
        return max(count, 0)

    def start(self, output: int) -> int:
        """The input cell under a window's first tap, negative in the padding."""
        return output * self.stride - self.padding[0]

    def reach(self) -> Iterator[tuple[int, slice, slice]]:
        """Each tap that ever meets the input, the outputs where it does, and the cells it reads."""
        outputs = self.outputs
        for tap in range(self.taps):
            offset = self.start(0) + tap * self.dilation
            first = max(0, -(offset // self.stride))
            last = min(outputs - 1, (self.size - 1 - offset) // self.stride)
            if first <= last:
                cells = slice(
                    offset + first * self.stride, offset + last * self.stride + 1, self.stride
                )
                yield tap, slice(first, last + 1), cells


def slides_over(
    shape: Sizes,
    window: Sizes | None,
    stride: Sizes = (1, 1),
    padding: Padding = ((0, 0), (0, 0)),
    ceil_mode: bool = False,
    layout: str = "NHWC",
    dilation: Sizes | None = None,
    **unused: object,
) -> list[Slide]:
    """A slide for each spatial axis. `window=None` is one window over everything."""
    axes = spatial_axes(layout)
    if window is None:
        return [Slide(axis, shape[axis], shape[axis], 1, (0, 0)) for axis in axes]
    return [
        Slide(axis, shape[axis], taps, step, widths, spacing, ceil_mode)
        for axis, taps, step, widths, spacing in zip(
            axes, window, stride, padding, dilation or [1] * len(axes), strict=True
        )
    ]


def slid_shape(shape: Sequence[int], slides: Sequence[Slide]) -> tuple[int, ...]:
    """`shape`, with the number of windows on each axis that has a slide."""
    outputs = {slide.axis: slide.outputs for slide in slides}
    return tuple(outputs.get(axis, size) for axis, size in enumerate(shape))


def window_view(x: np.ndarray, slides: Sequence[Slide]) -> np.ndarray:
    """Every window of `x`, zero outside it: the output's axes, then an axis of taps per slide."""
    shape = slid_shape(x.shape, slides)
    widths = {
        slide.axis: (
            slide.padding[0],
            max(slide.start(shape[slide.axis] - 1) + slide.span - slide.size, 0),
        )
        for slide in slides
    }
    if any(map(any, widths.values())):
        x = padded(x, widths)
    steps = {slide.axis: slide.stride for slide in slides}
    return np.lib.stride_tricks.as_strided(
        x,
        [*shape, *(slide.taps for slide in slides)],
        [step * steps.get(axis, 1) for axis, step in enumerate(x.strides)]
        + [x.strides[slide.axis] * slide.dilation for slide in slides],
        writeable=False,
    )


def with_depth(planar: Callable[..., HostTensor], name: str, doc: str) -> Callable[..., HostTensor]:
    """An operator on images, as one on volumes: with defaults for three axes, and no `groups`."""
    volumetric = functools.partial(
        planar, stride=(1, 1, 1), padding=((0, 0),) * 3, dilation=(1, 1, 1), layout="NDHWC"
    )

    def operator(*inputs: HostTensor, **attrs: AttrValue) -> HostTensor:
        return volumetric(*inputs, **attrs)

    signature = inspect.signature(volumetric)
    parameters = [each for each in signature.parameters.values() if each.name != "groups"]
    operator.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    operator.__module__ = planar.__module__
    return named(operator, name, doc)
