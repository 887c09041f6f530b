"""The likely causes. One is named only if a kernel with that trait would give this very output."""

import functools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from jaxval import catalog
from jaxval.bounds.grid import ulp
from jaxval.bounds.model import ALGORITHMS, OPERAND_FORMATS, Model
from jaxval.catalog import Operator
from jaxval.core.call import Call
from jaxval.core.dtypes import FLOAT16, FLOAT32, FloatFormat, element_type
from jaxval.core.errors import KERNEL_ERRORS
from jaxval.core.quantized import dtype_of
from jaxval.verdict import comparison, misrounding
from jaxval.verdict.comparison import Rounding
from jaxval.verdict.contract import Arrays, checked_arrays

Suspect = tuple[str, Callable[[], bool]]
"""A cause in words, and the test of whether it explains the outputs."""

FLUSHED = "subnormals are flushed to zero, which subnormals='any' accepts"
_OPERANDS = {
    "tf32": "the operands are rounded to TF32; operands='tf32' declares that",
    "bfloat16": "the operands are rounded to bfloat16; operands='bfloat16' declares that",
}
_CLAMPED = "infinities are clamped to the largest finite value"
_WRAPPED = "codes wrap around instead of saturating"
_TRUNCATED = "truncation: the result is rounded down or toward zero, not to nearest"
_HALF_ACCUMULATOR = (
    "a half accumulator: sums are kept or rounded in the input's precision, "
    "as mixed_precision=False allows"
)
_CANCELLATION = "cancellation when the mean is large, as in a variance taken as E[x²] - E[x]²"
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
_FEWEST_TRUNCATED = 16
# To see which way errors go, a probe draws so many output elements, in at most so many calls.
_ELEMENTS_DRAWN, _MOST_DRAWS = 256, 24
# Relative errors, in units of rounding: narrowed operands cause at least the first, rounding of
# any kind at most the second, and a float32 transform at most the third.
_LEAST_OPERAND_ERROR, _MOST_ROUNDING_ERROR, _MOST_TRANSFORM_ERROR = 1 / 32, 16, 2**10


@dataclass
class Probes:
    """What the failures of one program share. A probe runs the kernel on inputs of our own."""

    rerun: Callable[[Call], object] | None
    causes_shown: Collection[str]
    """The causes that other programs have shown this kernel to have."""
    is_one_of_many: bool
    on_signs: "Evidence | None" = None
    has_tried_signs: bool = False
    errs_both_ways: bool | None = None


@dataclass(frozen=True)
class Evidence:
    """A call and the outputs that it gave, to hold each suspect against."""

    operator: Operator
    call: Call
    outputs: Arrays
    model: Model
    wrong: int
    """How many elements are out of bounds."""
    share: float
    """The worst error over its bound. A finite one rules some suspects out at no cost."""
    probes: Probes

    @np.errstate(all="ignore")
    def cause(self, among: Collection[str] | None = None) -> str:
        """The first suspect that explains the outputs, of all or of those named in `among`."""
        suspects = (*self._exact_traits(), *self._wrong_attributes(), *self._loose_traits())
        for cause, explains in suspects:
            if (among is None or cause in among) and explains():
                return cause
        return ""

    def _exact_traits(self) -> Iterator[Suspect]:
        """Traits that can be emulated exactly."""
        call, model = self.call, self.model
        element = element_type(self.operator.output_dtype(call.dtype, call.attrs))
        if model.subnormals == "keep":
            yield FLUSHED, partial(self._fits, model=replace(model, subnormals="any"))
        if not catalog.is_builtin(self.operator):  # only a spec has casts of its own
            yield _SKIPPED_CAST, partial(self._fits, model=replace(model, skips_stored_casts=True))
        if element.format == FLOAT16 and self.wrong > 1:  # one zero may have any cause
            yield "float16 subnormals are flushed to zero", self._flushes_float16
        if element.format and (np.abs(self.outputs[0]) == element.format.max).any():
            yield _CLAMPED, partial(self._fits, rounding=misrounding.clamped)
        if element.is_quantized:
            yield _WRAPPED, partial(self._fits, rounding=misrounding.wrapped)
        is_rounded = element.format != FLOAT32 and not call.attrs.get("arithmetic")
        is_telling = self.probes.is_one_of_many or self.wrong >= _FEWEST_TRUNCATED
        if is_rounded and is_telling and not _MOST_SHARE_OF_TRUNCATION < self.share < math.inf:
            ways = misrounding.CODE_TRUNCATIONS if element.is_quantized else [misrounding.truncated]
            yield _TRUNCATED, lambda: any(self._fits(rounding=way) for way in ways)
        if "epsilon" in call.attrs and element.is_float:
            yield _CANCELLATION, self._is_right_without_a_mean
        for name, format in self._narrower_operands():
            yield _OPERANDS[name], partial(self._rounds_operands, format)

    def _wrong_attributes(self) -> Iterator[Suspect]:
        """Attributes that are ignored, flipped or taken in the wrong order."""
        call, defaults = self.call, self.operator.defaults
        is_subtle = self._input_format == FLOAT32 and self.share < _LEAST_SHARE_OF_AN_ATTRIBUTE
        if is_subtle and self.probes.is_one_of_many:
            return

        def as_if(**changes: object) -> Callable[[], bool]:
            return lambda: self._fits(call.with_attrs(**changes))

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
        if self.operator.is_optional(last):
            fewer = call.with_inputs(*call.inputs[:last])
            yield f"{self.operator.input_name(last)} is ignored", partial(self._fits, fewer)

    def _loose_traits(self) -> Iterator[Suspect]:
        """Traits that are known only by a wider bound, in which a coarser fault could hide."""
        call, format = self.call, self._input_format
        if format is None:
            return
        if format != FLOAT32 and call.attrs.get("mixed_precision"):
            yield _HALF_ACCUMULATOR, partial(self._accumulates_in, format)
        if "dilation" in call.attrs and len(call.inputs) > 1 and not self.model.algorithm:
            for name in reversed(ALGORITHMS):
                cause = f"errors are as small as algorithm='{name}' allows"
                yield cause, partial(self._is_transform, name)
        for name, narrower in self._narrower_operands():
            yield _OPERANDS[name], partial(self._rounds_some_operands, name, narrower)

    def _flushes_float16(self) -> bool:
        tiny, or_zero = FLOAT16.tiny, misrounding.flushed_float16
        flushed = self._with_floats(lambda x: np.where(np.abs(x) < tiny, 0 * x, x))
        if any(((y != 0) & (np.abs(y) < tiny)).any() for y in self.outputs):
            return self._fits(flushed)  # it writes subnormals, so it can only have read zeros
        return self._fits(rounding=or_zero) or self._fits(flushed, rounding=or_zero)

    def _rounds_operands(self, format: FloatFormat) -> bool:
        """Whether the first two inputs are rounded: to even, toward zero, or with ties away."""

        def rounded(whole: Callable[[np.ndarray], np.ndarray]) -> Call:
            return self._with_floats(lambda x: whole(x / ulp(x, format)) * ulp(x, format), first=2)

        declared = replace(self.model, operands=format.name)
        ways = (np.rint, np.trunc, lambda x: np.trunc(x + np.copysign(0.5, x)))
        return self._fits(model=declared) and any(self._fits(rounded(way)) for way in ways)

    def _rounds_some_operands(self, name: str, format: FloatFormat) -> bool:
        """Whether only some operands, or intermediate ones, are rounded."""
        return (
            len(self.call.inputs) > 1
            and self.operator.terms(self.call.shapes, self.call.attrs) > 1
            and self._fits(model=replace(self.model, operands=name))
            and self._relative_error() > _LEAST_OPERAND_ERROR * format.unit
            and self._is_rounding_noise(_OPERANDS[name], format)
        )

    def _accumulates_in(self, format: FloatFormat) -> bool:
        narrow = self.call.with_attrs(mixed_precision=False)
        return self._fits(narrow) and self._is_rounding_noise(_HALF_ACCUMULATOR, format)

    def _is_right_without_a_mean(self) -> bool:
        """Whether the errors go once the signs of the first input alternate along every axis."""
        signs = (-1.0) ** sum(np.indices(self.call.shapes[0], sparse=True))
        alternating = self._rerun(self._with_floats(lambda x: np.abs(x) * signs, first=1))
        return bool(alternating and alternating._is_right)

    def _is_transform(self, name: str) -> bool:
        # A transform is inexact even on signs, which narrow operands or accumulators are not.
        on_signs = self._on_signs()
        return (
            not (on_signs and on_signs._is_right)
            and self._fits(model=replace(self.model, algorithm=name))
            and (on_signs or self)._relative_error() < _MOST_TRANSFORM_ERROR * FLOAT32.unit
        )

    def _is_rounding_noise(self, cause: str, format: FloatFormat) -> bool:
        """Whether the errors come from rounding to `format`, and not from a slightly wrong formula.

        Rounding never touches a sum of signs, and on ordinary values it errs both ways.
        """
        on_signs = self._on_signs()
        if not on_signs:
            is_small = self._relative_error() < _MOST_ROUNDING_ERROR * format.unit
            return is_small and _go_both_ways(self._error_directions())
        return on_signs._is_right and (cause in self.probes.causes_shown or self._errs_both_ways())

    def _errs_both_ways(self) -> bool:
        """On normal inputs. A small output takes several draws to show it."""
        if self.probes.errs_both_ways is None:
            rng, directions = np.random.default_rng(0), np.zeros(2, int)
            for _ in range(min(_ELEMENTS_DRAWN // self.outputs[0].size + 1, _MOST_DRAWS)):
                drawn = self._with_floats(lambda x: 4 * rng.standard_normal(x.shape))
                # A bias would turn a result that is too small into one that is too large.
                inputs = [
                    np.zeros_like(x) if i > 1 and self.operator.is_optional(i) else x
                    for i, x in enumerate(drawn.inputs)
                ]
                if probe := self._rerun(drawn.with_inputs(*inputs)):
                    directions += probe._error_directions()
                if _go_both_ways(directions):
                    break
            self.probes.errs_both_ways = _go_both_ways(directions)
        return self.probes.errs_both_ways

    def _error_directions(self) -> np.ndarray:
        """How many wrong elements are too small in magnitude, and how many too large."""
        found = comparison.compare_outputs(self.operator, self.call, self.outputs, self.model)
        if found.wrong is None:
            return np.zeros(2, int)
        specs = self.operator.output_specs(self.call)
        exact = comparison.enclosures(self.operator, self.call, specs, self.model)[found.output]
        excess = np.abs(self.outputs[found.output].astype(np.float64)) - np.abs(exact.value)
        return np.array([np.sum(found.wrong & (excess < 0)), np.sum(found.wrong & (excess > 0))])

    def _on_signs(self) -> "Evidence | None":
        """What the kernel makes of inputs that are all ±1, if it can be run."""
        if not self.probes.has_tried_signs:
            rng = np.random.default_rng(0)
            signs = self._with_floats(lambda x: rng.choice([-1.0, 1.0], x.shape))
            self.probes.on_signs, self.probes.has_tried_signs = self._rerun(signs), True
        return self.probes.on_signs

    def _rerun(self, call: Call) -> "Evidence | None":
        if self.probes.rerun is None:
            return None
        try:
            outputs = checked_arrays(self.probes.rerun(call), self.operator.output_specs(call))
        except KERNEL_ERRORS:
            return None
        return replace(self, call=call, outputs=outputs)

    def _fits(
        self, call: Call | None = None, model: Model | None = None, rounding: Rounding | None = None
    ) -> bool:
        """Whether the outputs are right for another call, model or way of rounding."""
        operator, call, model = self.operator, call or self.call, model or self.model
        if not comparison.is_valid(operator, call):
            return False
        specs = operator.output_specs(call)
        if [(s.shape, s.storage) for s in specs] != [(y.shape, y.dtype) for y in self.outputs]:
            return False
        found = comparison.compare_outputs(operator, call, self.outputs, model, rounding)
        return found.wrong is None

    @functools.cached_property
    def _is_right(self) -> bool:
        return self._fits()

    @property
    def _input_format(self) -> FloatFormat | None:
        return element_type(self.call.dtype).format

    def _relative_error(self) -> float:
        return comparison.relative_error(self.operator, self.call, self.outputs[0], self.model)

    def _narrower_operands(self) -> Iterator[tuple[str, FloatFormat]]:
        current = OPERAND_FORMATS.get(self.model.operands or "") or self._input_format
        for name, format in OPERAND_FORMATS.items():
            if current and format.precision < current.precision:
                yield name, format

    def _with_floats(
        self, change: Callable[[np.ndarray], np.ndarray], first: int | None = None
    ) -> Call:
        """The call with `change` made to the floats among its inputs, or among the `first` few."""
        inputs = list(self.call.inputs)
        for i, x in enumerate(inputs[:first]):
            if element_type(dtype_of(x)).is_float:
                inputs[i] = change(x.astype(np.float64)).astype(x.dtype)
        return self.call.with_inputs(*inputs)


def _go_both_ways(directions: np.ndarray) -> bool:
    """Whether the rarer direction has at least two of the errors, and an eighth of them."""
    return bool(directions.min() >= max(2, directions.sum() / 8))
