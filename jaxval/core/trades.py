"""The ways in which a kernel may round more than its spec, and the keywords that declare each."""

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from jaxval.core.encoding import Json, attribute_from_json
from jaxval.core.errors import choose


class Trade(NamedTuple):
    option: str
    value: str | bool
    """For `allow`, one of its entries."""
    words: str
    """What such a kernel does."""
    is_noise: bool = True
    """Its bound has room for a slightly wrong formula too, so the errors must look like noise."""


def _allow(name: str, words: str, is_noise: bool = True) -> tuple[str, Trade]:
    return name, Trade("allow", name, words, is_noise)


def _option(option: str, value: str | bool, words: str, is_noise: bool = True) -> tuple[str, Trade]:
    return f"{option}={value}", Trade(option, value, words, is_noise)


TRADES = dict(
    [
        _option("subnormals", "any", "subnormals are flushed to zero", is_noise=False),
        _allow("any-ties", "exact ties come in another order", is_noise=False),
        _allow("fast-math", "exp2, log2 or tanh is the GPU's approximate one"),
        _allow(
            "float8-sums",
            "float8 products are summed in 14 bits, as Hopper sums them",
            is_noise=False,
        ),
        _allow("float16-steps", "intermediates or partial sums are rounded to float16"),
        _option("operands", "tf32", "the operands are rounded to TF32"),
        _allow("bfloat16-steps", "intermediates or partial sums are rounded to bfloat16"),
        _option("operands", "bfloat16", "the operands are rounded to bfloat16"),
        _option("mixed_precision", False, "sums are kept in a half accumulator"),
        _option("algorithm", "fft", "errors are as small as those of a convolution by FFT"),
        _option("algorithm", "winograd", "errors are as small as those of Winograd's convolution"),
    ]
)
"""By the name that results hold. Those that give away least come first."""
ALLOWANCES = tuple(name for name, trade in TRADES.items() if trade.option == "allow")

Way = tuple[str, ...]
"""Trades that go together, in the order of `TRADES`."""


class Imprecision(NamedTuple):
    """How rounding can account for a wrong output."""

    ways: tuple[Way, ...]
    """Under each of them the output would not fail."""
    upheld: tuple[Way, ...]
    """Those under which an ordinary case passes, and that suit the nature of the errors."""
    excess: float
    """The error over that of an ideal kernel, which rounds once. Zero if that has no error."""
    allowed: tuple[str, ...] = ()
    """What `allow` held already."""

    @classmethod
    def from_json(cls, data: Json) -> "Imprecision":
        ways, upheld, excess, allowed = attribute_from_json(data)
        for name in itertools.chain(*ways, *upheld, allowed):
            choose("trade", name, TRADES)
        return cls(ways, upheld, float(excess), allowed)


def keywords(way: Way, allowed: Iterable[str] = ()) -> dict[str, Any]:
    """The options that declare `way`, for a check in which `allowed` is declared already."""
    options: dict[str, Any] = {TRADES[name].option: TRADES[name].value for name in way}
    if "allow" in options:
        options["allow"] = [name for name in ALLOWANCES if name in {*way, *allowed}]
    return options


class Need(NamedTuple):
    """What would make an imprecise kernel ok. Its text tells that to the user."""

    way: Way
    allowed: tuple[str, ...]
    excess: float

    @property
    def keywords(self) -> dict[str, Any]:
        return keywords(self.way, self.allowed)

    def __str__(self) -> str:
        ideal = "an ideal kernel, which rounds once"
        size = f"Its error is {self.excess:g} times that of {ideal}."
        flags = " ".join(itertools.starmap(_flag, self.keywords.items()))
        return (
            f"Rounding accounts for every failure: {_words(self.way)}.\n"
            f"{size if self.excess else f'It errs where {ideal}, is exact.'}\n"
            f"To accept that, add {as_arguments(self.keywords)} (on the command line, {flags})."
        )


def as_arguments(options: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


def _flag(option: str, value: list[str] | str | bool) -> str:
    if isinstance(value, bool):
        return f"--pin {option}={value}"
    return f"--{option} {value if isinstance(value, str) else ','.join(value)}"


def as_cause(way: Way) -> str:
    return f"{_words(way)}; {as_arguments(keywords(way))} declares that"


def _words(way: Way) -> str:
    return ", and ".join(TRADES[name].words for name in way)


class Cover:
    """Finds the least trades that account for all of some failures."""

    def __init__(self) -> None:
        self._choices: set[tuple[Way, ...]] = set()
        self._upheld: set[str] = set()
        self._least: Way | None = None

    def add(self, imprecision: Imprecision) -> None:
        self._choices.add(imprecision.ways)
        self._upheld.update(*imprecision.upheld)
        self._least = None

    @property
    def least(self) -> Way:
        """Empty if the upheld trades do not suffice."""
        if self._least is None:
            names = [name for name in TRADES if name in self._upheld]
            sizes = range(1, len(names) + 1)
            ways = (way for size in sizes for way in itertools.combinations(names, size))
            self._least = next(filter(self._suffices, ways), ())
        return self._least

    def _suffices(self, names: Collection[str]) -> bool:
        return all(any({*way} <= {*names} for way in ways) for ways in self._choices)
