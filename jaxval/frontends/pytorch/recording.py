"""Sees each ATen operator that a spec runs, and records what it computes."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tag, Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from jaxval.frontends.primitives import Untranslatable
from jaxval.frontends.pytorch.complex_numbers import ON_COMPLEX, TO_COMPLEX
from jaxval.frontends.pytorch.derivatives import DERIVATIVES
from jaxval.frontends.pytorch.formulas import FORMULAS, for_each
from jaxval.frontends.pytorch.memory import Memory, dtype_of
from jaxval.frontends.pytorch.refusals import RANDOM, VALUES_DECIDE, Unsupported, spec_line
from jaxval.frontends.pytorch.splicing import Splicer
from jaxval.frontends.pytorch.translations import TRANSLATIONS
from jaxval.frontends.pytorch.translations.common import Translation
from jaxval.graph.program import Slot

Keywords = dict[str, Any]
# The result shows its dtype, and the others change no value.
_HARMLESS = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
_FORMULAS = FORMULAS | DERIVATIVES | TO_COMPLEX
_DEPENDENT = {Tag.data_dependent_output, Tag.dynamic_output_shape}


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise PyTorch imports its compiler, which takes seconds."""
        return False


class Recorder(Mode):
    """A tensor that depends on an input gets memory but no values. Any other is really computed."""

    def __init__(self, splicer: Splicer, memory: Memory, trusts_constants: bool) -> None:
        super().__init__()
        self._splicer, self._memory, self._trusts_constants = splicer, memory, trusts_constants
        self._open: list[OpOverload] = []
        """The operator that the spec has called, and those that it is being broken up into."""
        self.parameters: list[Tensor] = []
        """The older tensors that it has read and that require a gradient."""

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Keywords | None = None,
    ) -> Any:
        leaves = (x for x in _tensors(args) if x.requires_grad and x.is_leaf)
        self.parameters += (x for x in leaves if not self._memory.is_new(x))
        with self._within(op):
            return self._run(op, args, kwargs or {})

    @contextlib.contextmanager
    def _within(self, op: OpOverload) -> Iterator[None]:
        if not self._open:
            self._splicer.builder.source = spec_line()
        self._open.append(op)
        try:
            yield
        except Untranslatable as why:
            names = dict.fromkeys(str(each.overloadpacket) for each in (self._open[0], op))
            raise Unsupported(", through ".join(names), str(why)) from None
        finally:
            self._open.pop()

    def _run(self, op: OpOverload, args: Sequence[Any], kwargs: Keywords) -> Any:
        name = op.overloadpacket.__name__
        if name == "lift_fresh":  # `torch.tensor` has just made it
            self._memory.note_new(args[0])
        if Tag.inplace_view in op.tags or not (op._schema.returns or op._schema.is_mutable):
            return None if name.startswith("_assert") else op(*args, **kwargs)
        if name.startswith("_foreach_"):
            return self._again(for_each, name, *args, **kwargs)
        if op._schema.is_mutable and (name.endswith("_") or _outs(op)):
            return self._update(op, args, kwargs)
        if name in ON_COMPLEX and any(x.is_complex() for x in _tensors(args)):
            return self._again(ON_COMPLEX[name], *args, **kwargs)
        if translation := _listed(TRANSLATIONS, op):
            return self._translate(translation, op, args, kwargs)
        if formula := _listed(_FORMULAS, op):
            return self._again(formula, *args, **kwargs)
        if (result := self._again(op.decompose, *args, **kwargs)) is not NotImplemented:
            return result
        if op.is_view or name == "_unsafe_view":
            return op(*args, **kwargs)
        return self._break_up(op, args, kwargs)

    def _again(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Records the operators that `function` calls."""
        with self:
            return function(*args, **kwargs)

    def _break_up(self, op: OpOverload, args: Sequence[Any], kwargs: Keywords) -> Any:
        if Tag.nondeterministic_seeded in op.tags:
            raise Untranslatable(RANDOM)
        if not self._varies(op, (args, kwargs)):
            copies = tree_map_only(Tensor, torch.clone, (args, kwargs))  # some write unannounced
            result = op(*copies[0], **copies[1])
            if self._is_taken_as_it_is(result):
                return result
        if _DEPENDENT.intersection(op.tags):
            raise Untranslatable(VALUES_DECIDE)
        # PyTorch's formulas end in its primitives, and each of those is some operator again.
        is_circular = op.namespace == "prims" and op in self._open[:-1]
        formula = getattr(op, "impl_aten", None) or decomposition_table.get(op)
        result = self._again(formula, *args, **kwargs) if formula and not is_circular else None
        if result is None or result is NotImplemented:
            raise Untranslatable("")
        return result

    def _update(self, op: OpOverload, args: Sequence[Any], kwargs: Keywords) -> Any:
        """An operator that works in place or has `out=`, by way of its plain form."""
        outs, name = _outs(op), op.overloadpacket.__name__
        targets = [kwargs[each] for each in outs] or [args[0]]
        plain = getattr(getattr(torch.ops, op.namespace), name.removesuffix("_"), None)
        if Tag.nondeterministic_seeded in op.tags or plain is None:
            raise Untranslatable(RANDOM if Tag.nondeterministic_seeded in op.tags else "")
        kwargs = {key: value for key, value in kwargs.items() if key not in outs}
        if "dtype" in kwargs and outs:
            kwargs["dtype"] = kwargs["dtype"] or targets[0].dtype
        for target, result in zip(targets, tree_leaves(self._again(plain, *args, **kwargs))):
            if target.shape != result.shape:
                target.resize_(result.shape)
            self._memory.overwrite(target, self._again(result.to, target.dtype))
        return tuple(targets) if len(targets) > 1 else targets[0]

    def _translate(
        self, translation: Translation, op: OpOverload, args: Sequence[Any], kwargs: Keywords
    ) -> Any:
        varies = self._varies(op, (args, kwargs))
        result = _without_values(op, args, kwargs) if varies else op(*args, **kwargs)
        if not varies and self._is_taken_as_it_is(result):
            return result
        outputs = _tensors(result)
        likes = [jax.ShapeDtypeStruct(y.shape, dtype_of(y.dtype)) for y in outputs]
        arguments = _completed(op, args, kwargs)
        # One slot is one operand, however often it is passed: x * x is never negative.
        operands: dict[Slot, _Operand] = {}

        def operand(x: Tensor) -> _Operand:
            return operands.setdefault(self._memory.read(x), _Operand(len(operands)))

        described, slots = tree_map_only(Tensor, operand, arguments), list(operands)

        def function(*arrays: jax.Array) -> list[jax.Array]:
            positional, keywords = tree_map_only(_Operand, lambda at: arrays[at], described)
            values = translation(likes[0], *positional, **keywords)
            pairs = zip(values, result) if isinstance(values, tuple) else [(values, result)]
            return list(map(_fitted, (value for value, y in pairs if y is not None), likes))

        key = repr((op, described, [slot[1:] for slot in slots], likes))
        for output, slot in zip(outputs, self._splicer.add(key, function, slots), strict=True):
            self._memory.create(output, slot, varies)
        return result

    def _varies(self, op: OpOverload, arguments: object) -> bool:
        name = op.overloadpacket.__name__
        takes_only_a_shape = name.endswith("_like") or name.startswith("new_")
        return not takes_only_a_shape and any(map(self._memory.varies, _tensors(arguments)))

    def _is_taken_as_it_is(self, constant: object) -> bool:
        """Masks, indices and plain numbers are. A float is computed again, so it may be rounded."""
        for tensor in _tensors(constant):
            self._memory.note_new(tensor)
        has_floats = any(x.is_floating_point() or x.is_complex() for x in _tensors(constant))
        is_trusted = self._trusts_constants or len(self._open) > 1 or not _tensors(constant)
        return is_trusted and not has_floats


class _Operand(int):
    """The position of a tensor among the operands."""

    def __repr__(self) -> str:
        return f"#{int(self)}"


def _listed[T](table: dict[str, T], op: OpOverload) -> T | None:
    """By the name of the overload, or else of the operator."""
    if op.namespace != "aten":
        return None
    return table.get(op.__name__) or table.get(op.overloadpacket.__name__)


def _outs(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _completed(op: OpOverload, args: Sequence[Any], kwargs: Keywords) -> tuple[list[Any], Keywords]:
    """With the defaults, so that a translation cannot overlook an argument."""
    positional, keywords = [], {}
    for i, argument in enumerate(op._schema.arguments):
        value = args[i] if i < len(args) else kwargs.get(argument.name, argument.default_value)
        if argument.name in _HARMLESS:
            continue
        if argument.kwarg_only:
            keywords[argument.name] = value
        else:
            positional.append(value)
    return positional, keywords


def _without_values(op: OpOverload, args: Sequence[Any], kwargs: Keywords) -> Any:
    """The results' shapes, strides and dtypes, in memory that is never written."""

    def on(device: torch.device | str) -> Callable[[Tensor], Tensor]:
        return lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    device = kwargs.get("device") or max(_tensors((args, kwargs)), key=Tensor.dim).device
    args, kwargs = tree_map_only(Tensor, on("meta"), (args, kwargs))
    result = op(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    return tree_map_only(Tensor, on(device), result)


def _fitted(value: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    """So translations need not keep dimensions, broadcast or round."""
    array = jnp.asarray(value).astype(like.dtype)
    if array.size == math.prod(like.shape):
        return array.reshape(like.shape)
    return jnp.broadcast_to(array, like.shape)
