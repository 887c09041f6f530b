"""The verdict on one case."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from jaxval.core.case import Case
from jaxval.core.encoding import JsonObject, attribute_from_json, to_json
from jaxval.core.handovers import Handover
from jaxval.core.trades import Imprecision, Need, as_arguments, keywords

PASS, FAIL, ERROR = "pass", "fail", "error"
UNSUPPORTED, INCONCLUSIVE, KNOWN = "unsupported", "inconclusive", "known"
STATUSES = (PASS, FAIL, ERROR, UNSUPPORTED, INCONCLUSIVE, KNOWN)
JUDGED = (PASS, FAIL, ERROR, KNOWN)

# docs/verdicts.md defines these.
RIGHT, IMPRECISE, WRONG, UNJUDGED = "right", "imprecise", "wrong", "unjudged"
SHARP, TIGHT, FLAT, CLOSE, WIDE, SHOWN = "sharp", "tight", "flat", "close", "wide", "shown"
EMPTY = "empty"
"""Marks a pass whose outputs have no elements, and which so is no evidence for ok."""
MOVED = "moved"
"""Marks a step of an audit that only moves elements, and so is no evidence for ok."""
THE_OUTPUT = "the output"
RESOLUTION = "resolution, the least relative error that would have failed"


def relative(error: float) -> str:
    if not error:
        return "any"
    if error > 1:
        return "over 100%"
    return f"{float(f'{100 * error:.2g}'):g}%" if error >= 1e-4 else f"{error:.2g}"


class Judged:
    """Anything with a verdict: it is true only if it is ok, and its text tells why not."""

    @property
    def ok(self) -> bool:
        raise NotImplementedError

    def __bool__(self) -> bool:
        return self.ok

    def assert_ok(self) -> None:
        """Raises an AssertionError that tells what is wrong, unless it is ok."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))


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
        where = f", {self.where}" if self.where else ""
        return (
            f"{self.wrong} of {self.size} elements are wrong{where}\n"
            f"worst at index {list(self.index)}: got {self.actual:.9g}, "
            f"expected {self.expected:.9g}, bound {self.bound:.3g}"
        )

    @classmethod
    def from_json(cls, data: JsonObject) -> "Mismatch":
        numbers: JsonObject = {name: float(data[name]) for name in ("actual", "expected", "bound")}
        picture = data.get("picture") and Picture(*attribute_from_json(data["picture"]))
        return cls(**{**data, **numbers, "index": tuple(data["index"]), "picture": picture})


@dataclass(frozen=True)
class Result(Judged):
    """The verdict on one case. Its `status` is one of those that docs/checking.md lists."""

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
    """The likely cause of a wrong output, if one is found."""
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
    """How sharp each output's bound was. Empty for a pass with one sharp output."""
    symptom: str = ""
    """What sets a failure apart from others with its reason: `in the gradient of x`."""
    inputs: str = field(default="", repr=False)
    """For a failure, what the inputs were, in words."""
    source: str = ""
    """In an audit, where the step is in the model: its file, line and function."""
    draws: int = field(default=0, repr=False)
    """How many draws the second judge has held the output against."""
    resolution: float | None = field(default=None, repr=False)
    """For a pass on ordinary inputs, about the least relative error that would have failed."""
    imprecision: Imprecision | None = field(default=None, repr=False)
    """For a failure, the trades of precision under which it would be none."""
    handover: Handover | None = field(default=None, repr=False)
    """For a failure that depends on [memory](memory.md), how the inputs were handed over."""

    @property
    def ok(self) -> bool:
        """Whether the status is `pass`."""
        return self.status == PASS

    @property
    def is_statistical(self) -> bool:
        """Whether the second judge has spoken. If not, the status rests on the bound alone."""
        return bool(self.draws)

    @property
    def verdict(self) -> str:
        """As a report's, for this case alone."""
        if self.failed:
            return IMPRECISE if self.needs else WRONG
        return RIGHT if self.ok else UNJUDGED

    @property
    def needs(self) -> dict[str, Any]:
        """If the case is imprecise, the keywords under which it passes. Otherwise it is empty."""
        return self._need.keywords if self._need else {}

    @property
    def _need(self) -> Need | None:
        found = self.imprecision if self.failed else None
        return (
            Need(found.upheld[0], found.allowed, found.excess) if found and found.upheld else None
        )

    @property
    def all_grades(self) -> tuple[Grade, ...]:
        """`grades`, with the one that a plain pass leaves out."""
        return (Grade(THE_OUTPUT, SHARP),) if self.ok and not self.grades else self.grades

    @property
    def failed(self) -> bool:
        """Whether the status is `fail` or `error`."""
        return self.status in (FAIL, ERROR)

    @property
    def message(self) -> str:
        """Everything known about the outcome, a fact a line."""
        lines = [self.source and f"at {self.source}", self.inputs, self.detail]
        if self.mismatch:
            lines.append(str(self.mismatch))
        if self.cause:
            lines.append(f"likely cause: {self.cause}")
        elif self.imprecision and self.failed:
            trades = as_arguments(keywords(self.imprecision.ways[0], self.imprecision.allowed))
            lines.append(f"{trades} has room for this error, but little shows that it is rounding")
        if self.arithmetics:
            lines.append(f"matches arithmetic {', '.join(self.arithmetics)} exactly")
        return "\n".join(filter(None, [*lines, *self.notes]))

    def with_note(self, note: str) -> Self:
        """A copy with one more note."""
        return replace(self, notes=(*self.notes, note))

    def __str__(self) -> str:
        lines = [f"{self.status}: {self.id}", self.message]
        if self._need:
            lines.append(f"verdict: {IMPRECISE}. {self._need}")
        if self.ok and self.resolution is not None:
            judge = ", by the second judge, which is statistical" if self.is_statistical else ""
            lines.append(f"{RESOLUTION}: {relative(self.resolution)}{judge}")
        return "\n".join(filter(None, lines))

    def to_json(self) -> JsonObject:
        """The record that `results.jsonl` holds."""
        data = to_json(vars(self) | {"mismatch": self.mismatch and vars(self.mismatch)})
        return data | {"case": self.case and self.case.to_json()}

    @classmethod
    def from_json(cls, data: JsonObject) -> "Result":
        """The result that `to_json` was given."""
        parsed: JsonObject = {
            "mismatch": data["mismatch"] and Mismatch.from_json(data["mismatch"]),
            "case": data["case"] and Case.from_json(data["case"]),
            "notes": tuple(data["notes"]),
            **{name: tuple(map(str, data.get(name, ()))) for name in ("arithmetics", "refuted")},
            "share": float(data["share"]),
            "grades": tuple(Grade(*attribute_from_json(each)) for each in data.get("grades", ())),
        }
        if imprecision := data.get("imprecision"):
            parsed["imprecision"] = Imprecision.from_json(imprecision)
        if handover := data.get("handover"):
            parsed["handover"] = Handover(*handover)
        return cls(**data | parsed)
