"""What a kernel has said about its own precision."""

from dataclasses import dataclass
from typing import Any

from jaxval.core.dtypes import FLOAT32, FORMATS, TF32, FloatFormat
from jaxval.core.errors import choose

OPERAND_FORMATS = {"tf32": TF32, "bfloat16": FORMATS["bfloat16"]}
ALGORITHMS = ("winograd", "fft")


@dataclass(frozen=True)
class Model:
    """The options `subnormals`, `operands` and `algorithm` of a check."""

    subnormals: str = "any"
    operands: str | None = None
    algorithm: str | None = None
    skips_stored_casts: bool = False
    """Only for diagnosis: the kernel computes with the unrounded value of a rounded output."""

    def __post_init__(self) -> None:
        choose("subnormals", self.subnormals, ("any", "keep"))
        if self.operands is not None:
            choose("operands", self.operands, OPERAND_FORMATS)
        if self.algorithm is not None:
            choose("algorithm", self.algorithm, ALGORITHMS)

    def declared(self) -> dict[str, Any]:
        """The options that a user gives, as keywords."""
        return {name: getattr(self, name) for name in ("subnormals", "operands", "algorithm")}

    def flushes(self, format: FloatFormat) -> bool:
        """Whether the kernel may take subnormals of `format` for zero."""
        return self.subnormals == "any" and format.flushable

    def underflow(self, format: FloatFormat = FLOAT32) -> float:
        """The most that one step in `format` can lose below its normal range."""
        return format.tiny if self.flushes(format) else format.smallest


def accumulator(dtype: str, mixed_precision: bool = True) -> FloatFormat:
    """The format in which an operator on `dtype` does its steps."""
    return FLOAT32 if mixed_precision else FORMATS.get(dtype, FLOAT32)
