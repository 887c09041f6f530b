"""Cases as data: a program says what is compiled, and a fill what it is fed."""

import functools
import hashlib
import math
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from jaxval.core.attributes import AttrValue
from jaxval.core.call import Shapes
from jaxval.core.encoding import JsonObject, attribute_from_json, compact, to_json
from jaxval.core.handovers import Handover

FITTED = "fitted"
"""Stands for `out_qinfo` in a program whose fills each choose their own."""

FINITE = "finite"
"""The variant of a program that has finite values in place of NaN and infinities."""

# How a kernel is called: plainly, under `jax.jit`, with its first input's buffer for the output,
# after an export with symbolic shapes, or with some attributes as tensors.
CALL, JIT, IN_PLACE, DYNAMIC, RUNTIME = "call", "jit", "in_place", "dynamic", "runtime"


@dataclass(frozen=True)
class Program:
    """An operator with its dtype, shapes and attributes: all of a case but its values.

    `attrs` holds only the attributes that differ from their defaults.
    A dynamic program is exported with the `symbolic` shapes, then run at `shapes`.
    """

    op: str
    dtype: str
    shapes: Shapes
    attrs: tuple[tuple[str, AttrValue], ...] = ()
    mode: str = CALL
    per_channel: bool = False
    symbolic: tuple[str, ...] = ()
    variants: tuple[str, ...] = ()
    """What else sets its inputs apart, such as `float_mask`."""

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    @functools.cached_property
    def id(self) -> str:
        words = [f"{name}={compact(value)}" for name, value in self.attrs]
        if self.per_channel:
            words.append("per_channel")
        words += self.variants
        if self.mode not in (CALL, JIT):
            words.append(self.mode)
        parts = [self.op, self.dtype, compact(self.shapes), ",".join(words)]
        return "/".join(filter(None, parts))


class Fill(NamedTuple):
    """One of the operator's named fills, or one that `recipe` spells out."""

    name: str
    recipe: tuple[tuple[str, AttrValue], ...] = ()
    handovers: tuple[Handover, ...] = ()
    """The other ways in which the kernel is handed the same values."""


@dataclass(frozen=True)
class Case:
    """One call of a kernel, from which the same inputs can always be drawn again."""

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

    def to_json(self) -> JsonObject:
        program = {each.name: getattr(self.program, each.name) for each in fields(Program)}
        rest: JsonObject = {
            "fill": self.fill.name,
            "recipe": dict(self.fill.recipe),
            "seed": self.seed,
        }
        rest["handovers"] = self.fill.handovers
        return to_json(program | {"attrs": dict(self.program.attrs)} | rest)

    @classmethod
    def from_json(cls, data: JsonObject) -> "Case":
        attrs, recipe = (
            tuple((name, attribute_from_json(value)) for name, value in data[key].items())
            for key in ("attrs", "recipe")
        )
        shapes = attribute_from_json(data["shapes"])
        calling = data["mode"], data["per_channel"], tuple(data["symbolic"])
        variants = tuple(data.get("variants", ()))  # formats before 4 have neither of these
        handovers = tuple(Handover(*each) for each in data.get("handovers", ()))
        program = Program(data["op"], data["dtype"], shapes, attrs, *calling, variants)
        return cls(program, Fill(data["fill"], recipe, handovers), data["seed"])


class Series(NamedTuple):
    """A program with the fills that it gets."""

    program: Program
    fills: tuple[Fill, ...]

    def cases(self, seed: int) -> list[Case]:
        return [Case(self.program, fill, seed) for fill in self.fills]
