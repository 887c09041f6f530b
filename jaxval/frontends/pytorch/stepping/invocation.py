"""One call of an ATen operator without its values: enough to call it again, or to spell it out."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from jaxval.core.call import Shape
from jaxval.targets.guards import laid_out

type Arguments = tuple[Sequence[Any], Mapping[str, Any]]

# A kernel may be chosen by how an operand is aligned, up to so many elements.
_ALIGNMENT = 256
# A norm in training updates these, though its schema may not say so.
_STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True)
class Operand:
    """Stands for a tensor among the arguments."""

    position: int | None
    """Among the operands. One that is only written, as `out=` is, has none."""
    shape: Shape
    strides: Shape
    offset: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, position: int | None, x: Tensor) -> Self:
        offset = int(x.storage_offset()) % _ALIGNMENT
        return cls(position, tuple(x.shape), x.stride(), offset, x.dtype, x.device)

    def tensor(self, inputs: Sequence[Tensor], is_real: bool) -> Tensor:
        """Only the real kernel cares about strides."""
        if self.position is None:
            return torch.empty_strided(
                self.shape, self.strides, dtype=self.dtype, device=self.device
            )
        x = inputs[self.position]
        x = torch.view_as_complex(x) if self.dtype.is_complex else x
        return laid_out(x.to(self.device), self.strides, self.offset) if is_real else x

    def spelled(self) -> str:
        device = repr(self.device.type)
        if self.position is None:
            layout = f"{self.shape}, {self.strides}"
            return f"torch.empty_strided({layout}, dtype={self.dtype}, device={device})"
        x = f"inputs[{self.position}]"
        x = f"torch.view_as_complex({x})" if self.dtype.is_complex else x
        return f"laid_out({x}.to({device}, {self.dtype}), {self.strides}, {self.offset})"


class Output(NamedTuple):
    """Where one of an operator's outputs is found, and what it was in the real call."""

    position: int
    """Among the leaves of its result, which the tensors that it writes follow."""
    shape: Shape
    dtype: torch.dtype


@dataclass(frozen=True)
class Invocation:
    op: OpOverload
    arguments: Arguments
    """With an `Operand` for each tensor."""
    outputs: tuple[Output, ...]

    @classmethod
    def of(cls, op: OpOverload, arguments: Arguments, outputs: Mapping[int, Tensor]) -> Self:
        """Once it has run, as `out=` may have been resized."""
        read = {id(x): i for i, x in enumerate(read_by(op, arguments))}
        described = tree_map_only(Tensor, lambda x: Operand.of(read.get(id(x)), x), arguments)
        return cls(
            op, described, tuple(Output(i, tuple(y.shape), y.dtype) for i, y in outputs.items())
        )

    @property
    def name(self) -> str:
        return self.op.overloadpacket.__name__

    @functools.cached_property
    def key(self) -> str:
        return repr(self)

    def results(
        self, inputs: Sequence[Tensor], kernel: Callable[..., Any], is_real: bool
    ) -> dict[int, Tensor]:
        """By position, for other operands. The `kernel` is the real one, or a formula."""
        made = functools.cache(lambda operand: operand.tensor(inputs, is_real))
        args, kwargs = tree_map_only(Operand, made, self.arguments)
        return outputs_of(self.op, (args, kwargs), kernel(*args, **kwargs))

    def spelled(self) -> str:
        """The source of `operator(*inputs)`, which does what `results` does."""
        operands = dict.fromkeys(x for x in tree_leaves(self.arguments) if isinstance(x, Operand))
        names = {operand: f"x{i}" for i, operand in enumerate(operands)}

        def spell(value: object) -> str:
            if isinstance(value, list | tuple):
                return f"[{', '.join(map(spell, value))}]"
            return names[value] if isinstance(value, Operand) else _literal(value)

        args, kwargs = self.arguments
        words = [*map(spell, args), *(f"{name}={spell(x)}" for name, x in kwargs.items())]
        written = [names[x] for x in written_by(self.op, self.arguments, Operand)]
        chosen = (f"found[{y.position}]" for y in self.outputs)
        pairs = zip(chosen, self.outputs)
        outputs = (f"torch.view_as_real({x})" if y.dtype.is_complex else x for x, y in pairs)
        lines = [
            "def operator(*inputs):",
            *(f"{name} = {operand.spelled()}" for operand, name in names.items()),
            f"result = torch.ops.{self.op}({', '.join(words)})",
            f"found = [*torch.utils._pytree.tree_leaves(result), {', '.join(written)}]",
            f"return [{', '.join(outputs)}]",
        ]
        return "\n    ".join(lines)


def named(op: OpOverload, arguments: Arguments) -> dict[str, Any]:
    """Those that were given, in the schema's order."""
    args, kwargs = arguments
    names = [each.name for each in op._schema.arguments]
    given = dict(zip(names, args)) | dict(kwargs)
    return {name: given[name] for name in names if name in given}


def tensors_in(tree: object, kind: type = Tensor) -> list[Any]:
    """Each just once."""
    return list({id(x): x for x in tree_leaves(tree) if isinstance(x, kind)}.values())


def read_by(op: OpOverload, arguments: Arguments) -> list[Tensor]:
    outs = {each.name for each in op._schema.arguments if each.is_out}
    return tensors_in([x for name, x in named(op, arguments).items() if name not in outs])


def written_by(op: OpOverload, arguments: Arguments, kind: type = Tensor) -> list[Any]:
    given, schema = named(op, arguments), op._schema
    names = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    names += _STATISTICS if given.get("training") else ()
    return tensors_in([given.get(name) for name in names], kind)


def outputs_of(op: OpOverload, arguments: Arguments, result: object) -> dict[int, Tensor]:
    """By position. A number is a tensor of no axes, and a tensor that is written counts once."""
    returns, leaves = op._schema.returns, tree_leaves(result)
    are_written = any(each.alias_info and each.alias_info.is_write for each in returns)
    leaves += [None] * (len(returns) - len(leaves))
    found = [*([None] * len(leaves) if are_written else leaves), *written_by(op, arguments)]
    return {i: _as_tensor(y) for i, y in enumerate(found) if y is not None}


def _as_tensor(y: Any) -> Tensor:
    wide = {float: torch.float64, complex: torch.complex128}.get(type(y))
    return y if isinstance(y, Tensor) else torch.tensor(y, dtype=wide, device="cpu")


def _literal(value: object) -> str:
    if isinstance(value, torch.device):
        return f"torch.device({value.type!r})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    return repr(value)
