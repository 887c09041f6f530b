"""Likely causes. One is named only if a kernel with that trait would give this very output."""

import functools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.grid import ulp
from jaxval.bounds.model import ALGORITHMS, OPERAND_FORMATS, Model
from jaxval.catalog import Operator
from jaxval.core.call import Call, OutputSpec
from jaxval.core.dtypes import FLOAT32, FORMATS, QUANTIZED, FloatFormat
from jaxval.core.errors import UsageError
from jaxval.verdict import misrounding
from jaxval.verdict.examine import Arrays, Rounding, enclosures, examine
from jaxval.verdict.judge import FLUSHED

Rerun = Callable[[Call], Arrays | None]
"""Runs the same program on other inputs."""
Suspect = tuple[str, Callable[[], bool]]

_OPERANDS = {
    "tf32": "the operands are rounded to TF32; operands='tf32' declares that",
    "bfloat16": "the operands are rounded to bfloat16; operands='bfloat16' declares that",
}
_CLAMPED = "infinities are clamped to the largest finite value"
_HALF_ACCUMULATOR = (
    "a half accumulator: sums are kept or rounded in the input's precision, "
    "as mixed_precision=False allows"
)
_CANCELLATION = "cancellation when the mean is large, as in a variance taken as E[x²] - E[x]²"
_OF_PRECISION = ("mixed_precision", "arithmetic")
# A float32 error of so few bounds does not come from a wrong attribute.
_SUBTLE = 2**10
# A few elements that are off by one may look truncated by chance.
_EVIDENCE_OF_TRUNCATION = 16
_ELEMENTS_DRAWN, _MOST_DRAWS = 256, 24


@dataclass(frozen=True)
class Evidence:
    operator: Operator
    call: Call
    outputs: Arrays
    model: Model
    wrong: int
    rerun: Rerun | None = None
    share: float = math.inf
    """The worst error over its bound. A finite one rules some suspects out at no cost."""
    probes: dict[str, Any] = field(default_factory=dict)
    """Shared by the fills of one program, which all get the same answer to a probe."""
    shown: Collection[str] = ()
    """The causes that other programs have shown this kernel to have."""
    is_one_of_many: bool = False
    """In a run, the other cases confirm or refute what a small output suggests."""

    def cause(self, among: frozenset[str] | None = None) -> str:
        """The first suspect that explains the outputs, if need be only `among` some."""
        is_subtle = self.share < _SUBTLE and self.call.dtype == "float32"
        suspects = (*self._precise(), *(() if is_subtle else self._attributes()), *self._loose())
        with np.errstate(all="ignore"):
            tried = (pair for pair in suspects if among is None or pair[0] in among)
            return next((cause for cause, explains in tried if explains()), "")

    def _is_within(self, share: float) -> bool:
        return not share < self.share < math.inf

    def _fits(
        self, call: Call | None = None, model: Model | None = None, rounding: Rounding | None = None
    ) -> bool:
        call = call or self.call
        try:
            self.operator.check(call.shapes, call.attrs)
            self.operator.check_values(call)
        except UsageError:
            return False
        specs = self.operator.output_specs(call)
        if [(s.shape, s.storage) for s in specs] != [(y.shape, y.dtype) for y in self.outputs]:
            return False
        return (
            examine(self.operator, call, self.outputs, model or self.model, rounding).wrong is None
        )

    def _precise(self) -> Iterator[Suspect]:
        """Traits that can be emulated exactly."""
        dtype = self.operator.output_dtype(self.call.dtype, self.call.attrs)
        if self.model.subnormals == "keep":
            yield FLUSHED, lambda: self._fits(model=replace(self.model, subnormals="any"))
        if dtype == "float16" and self.wrong > 1:  # one zero may have any cause
            yield "float16 subnormals are flushed to zero", self._flushes_halves
        if dtype in FORMATS and (np.abs(self.outputs[0]) == FORMATS[dtype].max).any():
            yield _CLAMPED, lambda: self._fits(rounding=misrounding.clamped)
        if dtype in QUANTIZED:
            yield (
                "codes wrap around instead of saturating",
                lambda: self._fits(rounding=misrounding.wrapped),
            )
        is_telling = self.is_one_of_many or self.wrong >= _EVIDENCE_OF_TRUNCATION
        is_rounded = dtype != "float32" and not self.call.attrs.get("arithmetic")
        if is_telling and is_rounded and self._is_within(4):
            truncations = (
                misrounding.CODE_TRUNCATIONS if dtype in QUANTIZED else (misrounding.truncated,)
            )
            cause = "truncation: the result is rounded down or toward zero, not to nearest"
            yield cause, lambda: any(self._fits(rounding=each) for each in truncations)
        if "epsilon" in self.call.attrs and dtype in FORMATS:
            yield _CANCELLATION, self._needs_an_offset
        for name, format in self._narrower_operands():
            yield _OPERANDS[name], functools.partial(self._narrows_operands, format)

    def _attributes(self) -> Iterator[Suspect]:
        """Attributes that are ignored, flipped or taken in the wrong order."""
        call, defaults = self.call, self.operator.defaults

        def as_if(**changes: Any) -> Callable[[], bool]:
            return lambda: self._fits(call.with_attrs(**changes))

        if "exclude_padding" in call.attrs and any(map(any, call.attrs["padding"])):
            excluded = call.attrs["exclude_padding"]
            cause = (
                "padding is counted in the divisor"
                if excluded
                else "the divisor leaves out the padding"
            )
            yield cause, as_if(exclude_padding=not excluded)
        for name, value in call.attrs.items():
            if name in defaults and value != defaults[name] and name not in _OF_PRECISION:
                yield f"{name} is ignored", as_if(**{name: defaults[name]})
            if (
                isinstance(value, tuple)
                and value != value[::-1]
                and name not in ("activation", "axes")
            ):
                yield f"the axes of {name} are swapped", as_if(**{name: value[::-1]})
        padding = call.attrs.get("padding")
        if isinstance(padding, tuple) and any(before != after for before, after in padding):
            yield "padding is on the wrong side", as_if(padding=tuple(p[::-1] for p in padding))
        last = len(call.inputs) - 1
        if self.operator.is_optional(last):
            fewer = call.with_inputs(*call.inputs[:last])
            yield f"{self.operator.input_name(last)} is ignored", lambda: self._fits(fewer)

    def _loose(self) -> Iterator[Suspect]:
        """Traits known only by a wider bound, which a coarser fault could hide in."""
        call, model = self.call, self.model
        if call.dtype not in FORMATS:
            return
        if call.dtype != "float32" and call.attrs.get("mixed_precision"):
            narrow = call.with_attrs(mixed_precision=False)
            yield (
                _HALF_ACCUMULATOR,
                lambda: (
                    self._fits(narrow) and self._is_noise(_HALF_ACCUMULATOR, FORMATS[call.dtype])
                ),
            )
        if "dilation" in call.attrs and len(call.inputs) > 1 and not model.algorithm:
            for name in reversed(ALGORITHMS):
                cause = f"errors are as small as algorithm='{name}' allows"
                yield cause, functools.partial(self._is_transform, name)
        for name, format in self._narrower_operands():
            yield _OPERANDS[name], functools.partial(self._loses_operand_bits, name, format)

    def _narrower_operands(self) -> Iterator[tuple[str, FloatFormat]]:
        current = OPERAND_FORMATS.get(self.model.operands or "") or FORMATS.get(self.call.dtype)
        for name, format in OPERAND_FORMATS.items():
            if current and format.precision < current.precision:
                yield name, format

    def _with_floats(self, change: Callable[[np.ndarray], np.ndarray], count: int = -1) -> Call:
        """The call with `change` made to its float inputs, or to the first `count` inputs."""
        inputs = [
            change(x.astype(np.float64)).astype(x.dtype)
            if x.dtype.name in FORMATS and not 0 <= count <= i
            else x
            for i, x in enumerate(self.call.inputs)
        ]
        return self.call.with_inputs(*inputs)

    def _flushes_halves(self) -> bool:
        tiny = FORMATS["float16"].tiny

        def or_zero(enclosure: Enclosure, spec: OutputSpec) -> Enclosure:
            return enclosure.also(0.0, 0.0, (enclosure.low < tiny) & (enclosure.high > -tiny))

        flushed = self._with_floats(lambda x: np.where(np.abs(x) < tiny, 0 * x, x))
        if any(((y != 0) & (np.abs(y) < tiny)).any() for y in self.outputs):
            return self._fits(flushed)
        return self._fits(rounding=or_zero) or self._fits(flushed, rounding=or_zero)

    def _narrows_operands(self, format: FloatFormat) -> bool:
        def rounded(whole: Any) -> Call:
            return self._with_floats(lambda x: whole(x / ulp(x, format)) * ulp(x, format), count=2)

        declared = replace(self.model, operands=format.name)
        roundings = (np.rint, np.trunc, lambda x: np.trunc(x + np.copysign(0.5, x)))
        return self._fits(model=declared) and any(self._fits(rounded(each)) for each in roundings)

    def _loses_operand_bits(self, name: str, format: FloatFormat) -> bool:
        """Some operands only, or intermediate ones, are narrowed."""
        return (
            len(self.call.inputs) > 1
            and self.operator.terms(self.call.shapes, self.call.attrs) > 1
            and self._fits(model=replace(self.model, operands=name))
            and self.relative_error() > format.unit / 32
            and self._is_noise(_OPERANDS[name], format)
        )

    def _needs_an_offset(self) -> bool:
        """Whether the errors go once the signs of the first input alternate along every axis."""
        signs = (-1.0) ** sum(np.indices(self.call.shapes[0], sparse=True))
        alternating = self._on(self._with_floats(lambda x: np.abs(x) * signs, count=1))
        return bool(alternating and alternating._is_right)

    def _is_transform(self, name: str) -> bool:
        # A transform is inexact even on signs, which narrow operands or accumulators are not.
        on_signs = self._on_signs()
        return (
            not (on_signs and on_signs._is_right)
            and self._fits(model=replace(self.model, algorithm=name))
            and (on_signs or self).relative_error() < 2**10 * FLOAT32.unit
        )

    def _is_noise(self, cause: str, format: FloatFormat) -> bool:
        """Whether the errors come from rounding to `format`, and not from a slightly wrong formula.

        Rounding never touches a sum of signs, and on ordinary values it errs both ways.
        """
        on_signs = self._on_signs()
        if not on_signs:
            return self.relative_error() < 16 * format.unit and _go_both_ways(self._directions())
        return on_signs._is_right and (cause in self.shown or self._scatters())

    def _scatters(self) -> bool:
        """A small output takes several draws to show it."""
        if "scatters" not in self.probes:
            rng, directions = np.random.default_rng(0), np.zeros(2, int)
            for _ in range(min(_ELEMENTS_DRAWN // self.outputs[0].size + 1, _MOST_DRAWS)):
                drawn = self._with_floats(lambda x: 4 * rng.standard_normal(x.shape))
                # A bias would turn a result that is too small into one that is too large.
                inputs = [
                    np.zeros_like(x) if i > 1 and self.operator.is_optional(i) else x
                    for i, x in enumerate(drawn.inputs)
                ]
                if probe := self._on(drawn.with_inputs(*inputs)):
                    directions += probe._directions()
                if _go_both_ways(directions):
                    break
            self.probes["scatters"] = _go_both_ways(directions)
        return self.probes["scatters"]

    def _directions(self) -> np.ndarray:
        """How many wrong elements are too small in magnitude, and how many too large."""
        finding = examine(self.operator, self.call, self.outputs, self.model)
        if finding.wrong is None:
            return np.zeros(2, int)
        specs = self.operator.output_specs(self.call)
        exact = enclosures(self.operator, self.call, specs, self.model)[finding.output].value
        excess = np.abs(self.outputs[finding.output].astype(np.float64)) - np.abs(exact)
        return np.array(
            [np.sum(finding.wrong & (excess < 0)), np.sum(finding.wrong & (excess > 0))]
        )

    def _on_signs(self) -> "Evidence | None":
        """What the kernel makes of inputs that are all ±1, if it can be run."""
        if "signs" not in self.probes:
            rng = np.random.default_rng(0)
            self.probes["signs"] = self._on(
                self._with_floats(lambda x: rng.choice([-1.0, 1.0], x.shape))
            )
        return self.probes["signs"]

    def _on(self, call: Call) -> "Evidence | None":
        outputs = self.rerun(call) if self.rerun else None
        return replace(self, call=call, outputs=outputs) if outputs else None

    @functools.cached_property
    def _is_right(self) -> bool:
        return self._fits()

    def relative_error(self) -> float:
        specs = self.operator.output_specs(self.call)
        value = enclosures(self.operator, self.call, specs, self.model)[0].value
        return float(
            np.linalg.norm(self.outputs[0].astype(np.float64) - value) / np.linalg.norm(value)
        )


def _go_both_ways(directions: np.ndarray) -> bool:
    return bool(directions.min() >= max(2, directions.sum() / 8))
