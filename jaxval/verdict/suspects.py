"""The likely causes. One is named only if a kernel with that trait would give this very output."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from jaxval import catalog
from jaxval.core.activations import resolve_activation
from jaxval.core.attributes import Attrs
from jaxval.core.dtypes import FLOAT16, FLOAT32, element_type
from jaxval.verdict import misrounding
from jaxval.verdict.assessment import Attempt, Rerun
from jaxval.verdict.integer.suspects import IntegerSuspects

Suspect = tuple[str, Callable[[], bool]]
"""A cause in words, and the test of whether it explains the outputs."""

_CLAMPED = "infinities are clamped to the largest finite value"
_WRAPPED = "codes wrap around instead of saturating"
_TRUNCATED = "truncation: the result is rounded down or toward zero, not to nearest"
_CANCELLATION = "cancellation when the mean is large, as in a variance taken as E[x²] - E[x]²"
_APPROXIMATED = (
    "the function is approximated to a small absolute error, so small results lose digits"
)
_SIGMOIDS = ("logistic", "tanh", "erf", "swish", "gelu", "gelu_tanh")
_SKIPPED_CAST = (
    "the kernel computes with the unrounded value of an output that it returns rounded; "
    "under jax.jit on a GPU, lax.optimization_barrier keeps the rounding"
)
_ATTRIBUTES_OF_PRECISION = ("mixed_precision", "arithmetic")
_UNORDERED_ATTRIBUTES = ("activation", "axes")
# In float32, a wrong attribute makes an error of at least so many bounds in some case of a run.
_LEAST_SHARE_OF_AN_ATTRIBUTE = 2**10
# Truncation errs by one step, or two bounds. This leaves as much again for the kernel's own error.
_MOST_SHARE_OF_TRUNCATION = 4
# Fewer elements that are off by one step may all look truncated by chance.
FEWEST_TELLING = 16


@dataclass(frozen=True)
class Evidence:
    """A call and the wrong outputs that it gave, to hold each suspect against."""

    attempt: Attempt
    wrong: int
    """How many elements are out of bounds."""
    share: float
    """The worst error over its bound. A finite one rules some suspects out at no cost."""
    rerun: Rerun | None
    is_one_of_many: bool

    @np.errstate(all="ignore")
    def cause(self, among: Collection[str] | None = None) -> str:
        """The first suspect that explains the outputs, of all or of those named in `among`."""
        on_codes = IntegerSuspects(self.attempt, self.is_one_of_many, are_leads=among is not None)
        kinds = on_codes.overflows(), self._traits(), self._wrong_attributes(), on_codes.others()
        for cause, explains in itertools.chain(*kinds):
            if (among is None or cause in among) and explains():
                return cause
        return ""

    def _traits(self) -> Iterator[Suspect]:
        operator, call, model = self.attempt.operator, self.attempt.call, self.attempt.model
        element = element_type(operator.output_dtype(call.dtype, call.attrs))
        if not catalog.is_builtin(operator):  # only a spec has casts of its own
            yield (
                _SKIPPED_CAST,
                partial(self.attempt.fits, model=replace(model, skips_stored_casts=True)),
            )
        if element.format == FLOAT16 and self.wrong > 1:  # one zero may have any cause
            yield "float16 subnormals are flushed to zero", self._flushes_float16
        if element.format and (np.abs(self.attempt.outputs[0]) == element.format.max).any():
            yield _CLAMPED, partial(self.attempt.fits, rounding=misrounding.clamped)
        if element.is_quantized:
            yield _WRAPPED, partial(self.attempt.fits, rounding=misrounding.wrapped)
        is_rounded = element.format != FLOAT32 and not call.attrs.get("arithmetic")
        is_telling = self.is_one_of_many or self.wrong >= FEWEST_TELLING
        if is_rounded and is_telling and not _MOST_SHARE_OF_TRUNCATION < self.share < math.inf:
            ways = misrounding.CODE_TRUNCATIONS if element.is_quantized else [misrounding.truncated]
            yield _TRUNCATED, lambda: any(self.attempt.fits(rounding=way) for way in ways)
        if element.format == FLOAT32 and _is_sigmoid(operator.name, call.attrs):
            yield _APPROXIMATED, partial(self.attempt.fits, rounding=misrounding.approximated)
        if "epsilon" in call.attrs and element.is_float:
            yield _CANCELLATION, self._is_right_without_a_mean

    def _wrong_attributes(self) -> Iterator[Suspect]:
        """Attributes that are ignored, flipped or taken in the wrong order."""
        operator, call = self.attempt.operator, self.attempt.call
        defaults, format = operator.defaults, element_type(call.dtype).format
        if format == FLOAT32 and self.share < _LEAST_SHARE_OF_AN_ATTRIBUTE and self.is_one_of_many:
            return

        def as_if(**changes: object) -> Callable[[], bool]:
            return lambda: self.attempt.fits(call.with_attrs(**changes))

        padding = call.attrs.get("padding", ())
        if "exclude_padding" in call.attrs and any(map(any, padding)):
            if call.attrs["exclude_padding"]:
                yield "padding is counted in the divisor", as_if(exclude_padding=False)
            else:
                yield "the divisor leaves out the padding", as_if(exclude_padding=True)
        for name, value in call.attrs.items():
            if value != defaults.get(name, value) and name not in _ATTRIBUTES_OF_PRECISION:
                yield f"{name} is ignored", as_if(**{name: defaults[name]})
            is_ordered = isinstance(value, tuple) and name not in _UNORDERED_ATTRIBUTES
            if is_ordered and value != value[::-1]:
                yield f"the axes of {name} are swapped", as_if(**{name: value[::-1]})
        if isinstance(padding, tuple) and any(before != after for before, after in padding):
            yield "padding is on the wrong side", as_if(padding=tuple(p[::-1] for p in padding))
        last = len(call.inputs) - 1
        if operator.is_optional(last):
            fewer = call.with_inputs(*call.inputs[:last])
            yield f"{operator.input_name(last)} is ignored", partial(self.attempt.fits, fewer)

    def _flushes_float16(self) -> bool:
        tiny, or_zero = FLOAT16.tiny, misrounding.flushed_float16
        flushed = self.attempt.with_floats(lambda x: np.where(np.abs(x) < tiny, 0 * x, x))
        # If it writes subnormals, it can only have read zeros.
        if any(((y != 0) & (np.abs(y) < tiny)).any() for y in self.attempt.outputs):
            return self.attempt.fits(flushed)
        return self.attempt.fits(rounding=or_zero) or self.attempt.fits(flushed, rounding=or_zero)

    def _is_right_without_a_mean(self) -> bool:
        """Whether the errors go once the signs of the first input alternate along every axis."""
        signs = (-1.0) ** sum(np.indices(self.attempt.call.shapes[0], sparse=True))
        call = self.attempt.with_floats(lambda x: np.abs(x) * signs, first=1)
        alternating = replace(self.attempt, call=call).again(self.rerun)
        return bool(alternating and alternating.fits())


def _is_sigmoid(op: str, attrs: Attrs) -> bool:
    return (resolve_activation(attrs["activation"])[0] if op == "activation" else op) in _SIGMOIDS
