"""The verdict on one case."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxval.core.case import Case
from jaxval.core.encoding import attribute_from_json, to_json

PASS, FAIL, ERROR = "pass", "fail", "error"
UNSUPPORTED, INCONCLUSIVE, KNOWN = "unsupported", "inconclusive", "known"
STATUSES = (PASS, FAIL, ERROR, UNSUPPORTED, INCONCLUSIVE, KNOWN)

# docs/verdicts.md defines these.
SHARP, TIGHT, FLAT, CLOSE, WIDE, SHOWN = "sharp", "tight", "flat", "close", "wide", "shown"
THE_OUTPUT = "the output"


class Grade(NamedTuple):
    """How well the bound of one case judges an output, or a branch of a spec."""

    part: str
    mark: str
    allowed: tuple[float, float] | None = None
    """Unless it is sharp or wide, the constants that would pass. The ends cross if none would."""


class Picture(NamedTuple):
    """How dense the wrong elements are, a digit for each bin: 0 is none of it and 9 all."""

    axes: tuple[tuple[str, int, str], ...]
    """The name, the size and the digits of each."""
    plane: str
    """Which two axes `rows` shows."""
    rows: tuple[str, ...]


@dataclass(frozen=True)
class Mismatch:
    """How many elements are wrong, where they lie, and the worst of them."""

    wrong: int
    size: int
    index: tuple[int, ...]
    actual: float
    expected: float
    bound: float
    where: str = ""
    picture: Picture | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return (
            f"{self.wrong} of {self.size} elements are wrong{self.where and ', '}{self.where}\n"
            f"worst at index {list(self.index)}: got {self.actual:.9g}, "
            f"expected {self.expected:.9g}, bound {self.bound:.3g}"
        )

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Mismatch":
        numbers: dict[str, Any] = {
            name: float(data[name]) for name in ("actual", "expected", "bound")
        }
        picture = data.get("picture") and Picture(*attribute_from_json(data["picture"]))
        return cls(**{**data, **numbers, "index": tuple(data["index"]), "picture": picture})


@dataclass(frozen=True)
class Result:
    id: str
    op: str
    dtype: str
    status: str
    reason: str = ""
    """For a failure, its kind in a few words: `wrong values`, `wrong shape`, `ValueError`."""
    detail: str = ""
    """The particulars: the two shapes, a traceback, why the case is inconclusive."""
    mismatch: Mismatch | None = None
    cause: str = ""
    """The alternative model that explains a wrong output, if one does."""
    notes: tuple[str, ...] = ()
    share: float = 0.0
    """The worst error as a share of its bound."""
    ordinary: bool = False
    """Whether the inputs were ordinary dense ones, or the user's own."""
    layout: str = ""
    digest: str = ""
    """A checksum of the output's bits."""
    arithmetics: tuple[str, ...] = field(default=(), compare=False)
    """The named arithmetics that give these very codes, of those not `refuted`."""
    refuted: tuple[str, ...] = field(default=(), compare=False)
    """Those that give other codes, here or in an earlier case, after which they are not tried."""
    case: Case | None = field(default=None, repr=False)
    grades: tuple[Grade, ...] = field(default=(), repr=False)
    """Left empty for a pass with one sharp output, as in every pass of format 1."""
    symptom: str = ""
    """What sets a failure apart from others with its reason: `in the gradient of x`."""
    inputs: str = field(default="", repr=False)
    """For a failure, what the inputs were, in words."""

    @property
    def ok(self) -> bool:
        return self.status == PASS

    def __bool__(self) -> bool:
        return self.ok

    def assert_ok(self) -> None:
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    @property
    def all_grades(self) -> tuple[Grade, ...]:
        return self.grades or (Grade(THE_OUTPUT, SHARP),) * self.ok

    @property
    def failed(self) -> bool:
        return self.status in (FAIL, ERROR)

    @property
    def message(self) -> str:
        """Everything known about the outcome, a fact a line."""
        lines = [
            self.inputs,
            self.detail,
            str(self.mismatch or ""),
            self.cause and f"likely cause: {self.cause}",
            f"matches arithmetic {', '.join(self.arithmetics)} exactly" * bool(self.arithmetics),
        ]
        return "\n".join(filter(None, [*lines, *self.notes]))

    def __str__(self) -> str:
        return "\n".join(filter(None, [f"{self.status}: {self.id}", self.message]))

    def to_json(self) -> dict[str, Any]:
        data = to_json(vars(self) | {"mismatch": self.mismatch and vars(self.mismatch)})
        return data | {"case": self.case and self.case.to_json()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Result":
        parsed: dict[str, Any] = {
            "mismatch": data["mismatch"] and Mismatch.from_json(data["mismatch"]),
            "case": data["case"] and Case.from_json(data["case"]),
            "notes": tuple(data["notes"]),
            **{name: tuple(map(str, data.get(name, ()))) for name in ("arithmetics", "refuted")},
            "share": float(data["share"]),
            "grades": tuple(Grade(*attribute_from_json(each)) for each in data.get("grades", ())),
        }
        return cls(**data | parsed)
