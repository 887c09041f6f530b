"""Cases as data: a program says what is compiled, and a fill what it is fed."""

import functools
import hashlib
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxval.core.call import Shape
from jaxval.core.encoding import attribute_from_json, attributes_from_json, compact, to_json

FITTED = "fitted"
"""Stands for `out_qinfo` in a program whose fills each choose their own."""

CALL, JIT, IN_PLACE, DYNAMIC, RUNTIME = "call", "jit", "in_place", "dynamic", "runtime"


@dataclass(frozen=True)
class Program:
    """`attrs` holds the attributes that differ from their defaults.

    A dynamic program is exported with the `symbolic` shapes, then run at `shapes`.
    """

    op: str
    dtype: str
    shapes: tuple[Shape, ...]
    attrs: tuple[tuple[str, Any], ...] = ()
    mode: str = CALL
    per_channel: bool = False
    symbolic: tuple[str, ...] = ()

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    @functools.cached_property
    def id(self) -> str:
        words = [f"{name}={compact(value)}" for name, value in self.attrs]
        words += ["per_channel"] * self.per_channel + [self.mode] * (self.mode not in (CALL, JIT))
        parts = [self.op, self.dtype, compact(self.shapes), ",".join(words)]
        return "/".join(filter(None, parts))


class Fill(NamedTuple):
    """One of the operator's named fills, or one that `recipe` spells out."""

    name: str
    recipe: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class Case:
    program: Program
    fill: Fill
    seed: int

    @property
    def id(self) -> str:
        return f"{self.program.id}/{self.fill.name}"

    def generator(self) -> np.random.Generator:
        """A stream that depends on the seed and the id alone."""
        digest = hashlib.blake2b(f"{self.seed}/{self.id}".encode(), digest_size=16).digest()
        return np.random.default_rng(int.from_bytes(digest))

    def to_json(self) -> dict[str, Any]:
        program = self.program
        return to_json(
            {
                "op": program.op,
                "dtype": program.dtype,
                "shapes": program.shapes,
                "attrs": dict(program.attrs),
                "mode": program.mode,
                "per_channel": program.per_channel,
                "symbolic": program.symbolic,
                "fill": self.fill.name,
                "recipe": dict(self.fill.recipe),
                "seed": self.seed,
            }
        )

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Case":
        program = Program(
            data["op"],
            data["dtype"],
            attribute_from_json(data["shapes"]),
            tuple(attributes_from_json(data["attrs"]).items()),
            data["mode"],
            data["per_channel"],
            tuple(data["symbolic"]),
        )
        fill = Fill(data["fill"], tuple(attributes_from_json(data["recipe"]).items()))
        return cls(program, fill, data["seed"])


class Series(NamedTuple):
    """A program with the fills that it gets."""

    program: Program
    fills: tuple[Fill, ...]

    def cases(self, seed: int) -> list[Case]:
        return [Case(self.program, fill, seed) for fill in self.fills]
