"""What a kernel has said about its own precision."""

import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxval.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FORMATS, TF32, FloatFormat
from jaxval.core.errors import choose
from jaxval.core.trades import ALLOWANCES

OPERAND_FORMATS = {"tf32": TF32, "bfloat16": BFLOAT16}
STEP_FORMATS = {"float16-steps": FLOAT16, "bfloat16-steps": BFLOAT16}
STEPS = "steps"
"""The name of a format that a `-steps` trade has coarsened."""
ALGORITHMS = ("winograd", "fft")
OPTIONS = ("subnormals", "operands", "algorithm", "allow")


@dataclass(frozen=True)
class Model:
    """The `OPTIONS` of a check."""

    subnormals: str = "any"
    operands: str | None = None
    algorithm: str | None = None
    allow: tuple[str, ...] = ()
    skips_stored_casts: bool = False
    """Only for diagnosis: the kernel computes with the unrounded value of a rounded output."""

    def __post_init__(self) -> None:
        choose("subnormals", self.subnormals, ("any", "keep"))
        if self.operands is not None:
            choose("operands", self.operands, OPERAND_FORMATS)
        if self.algorithm is not None:
            choose("algorithm", self.algorithm, ALGORITHMS)
        is_several = isinstance(self.allow, Iterable) and not isinstance(self.allow, str)
        given: Iterable[Any] = self.allow if is_several else filter(None, [self.allow])
        names = [choose("allow", name, ALLOWANCES) for name in given]
        object.__setattr__(self, "allow", tuple(name for name in ALLOWANCES if name in names))

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Model":
        """Takes the `OPTIONS` from `arguments`, and ignores anything else there."""
        return cls(**{name: arguments[name] for name in OPTIONS if name in arguments})

    def declared(self) -> dict[str, Any]:
        """The options that a user gives, as keywords."""
        return {name: value for name in OPTIONS if (value := getattr(self, name)) != ()}

    def for_dtype(self, dtype: str, among: Collection[str]) -> "Model":
        """Where a check has cases of a half type, that type's `-steps` is for them alone."""
        others = [name for name, f in STEP_FORMATS.items() if f.name != dtype and f.name in among]
        return self.without(others)

    def without(self, trades: Collection[str]) -> "Model":
        return replace(self, allow=tuple(name for name in self.allow if name not in trades))

    @property
    def trades_precision(self) -> bool:
        return bool(self.operands or self.algorithm or self.allow)

    @property
    def operand_format(self) -> FloatFormat | None:
        return OPERAND_FORMATS[self.operands] if self.operands else None

    @functools.cached_property
    def steps(self) -> FloatFormat | None:
        """What a `-steps` trade lets any float32 intermediate be rounded to."""
        format = self.coarsened(FLOAT32)
        return None if format is FLOAT32 else format

    def coarsened(self, format: FloatFormat) -> FloatFormat:
        """`format` with the precision and underflow of the `-steps` trades, but its own range."""
        formats = [format, *(STEP_FORMATS[name] for name in self.allow if name in STEP_FORMATS)]
        precision = min(each.precision for each in formats)
        tiny = max(each.smallest for each in formats) * 2.0 ** (precision - 1)
        if (precision, tiny) == (format.precision, format.tiny):
            return format
        return replace(format, name=STEPS, precision=precision, tiny=tiny)

    def flushes(self, format: FloatFormat) -> bool:
        """Whether the kernel may take subnormals of `format` for zero."""
        return self.subnormals == "any" and format.flushable

    def underflow(self, format: FloatFormat = FLOAT32) -> float:
        """The most that one step in `format` can lose below its normal range."""
        return format.tiny if self.flushes(format) else format.smallest


def accumulator(dtype: str, mixed_precision: bool = True) -> FloatFormat:
    """The format in which an operator on `dtype` does its steps."""
    return FLOAT32 if mixed_precision else FORMATS.get(dtype, FLOAT32)
