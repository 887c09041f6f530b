"""What each invocation computes. Equal ones, as in the layers of a model, share one trace."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model
from jaxval.core.call import Call, OutputSpec
from jaxval.core.dtypes import is_float
from jaxval.frontends.flat import flat_record
from jaxval.frontends.holdings import Holdings
from jaxval.frontends.primitives import Untranslatable
from jaxval.frontends.pytorch.front import TorchFront
from jaxval.frontends.pytorch.memory import dtype_of
from jaxval.frontends.pytorch.refusals import VALUES_DECIDE, Unsupported
from jaxval.frontends.pytorch.stepping.by_value import BY_VALUE, LOOKUPS
from jaxval.frontends.pytorch.stepping.fused import FUSED
from jaxval.frontends.pytorch.stepping.invocation import Invocation, Operand, Output, named
from jaxval.frontends.steps import Meaning
from jaxval.graph.context import Context
from jaxval.graph.evaluate import enclosure
from jaxval.graph.values import Value

type Found = tuple[Invocation, Meaning]
"""The invocation has only the outputs that are judged."""


class Meanings:
    def __init__(self) -> None:
        self._front = TorchFront(Holdings(), None, False, (), False, trusts_constants=False)
        self._found: dict[str, Found | str] = {}

    def of(self, invocation: Invocation, operands: Sequence[np.ndarray]) -> Found:
        """Raises `Untranslatable` if there is no error model."""
        if invocation.key not in self._found:
            try:
                self._found[invocation.key] = self._read(invocation, operands)
            except Untranslatable as why:
                self._found[invocation.key] = str(why)
        if isinstance(found := self._found[invocation.key], str):
            raise Untranslatable(found)
        return found

    def _read(self, invocation: Invocation, operands: Sequence[np.ndarray]) -> Found:
        if invocation.name in LOOKUPS:
            return _by_value(invocation, operands)
        try:
            return self._traced(invocation, operands)
        except Unsupported as refusal:
            if refusal.why == VALUES_DECIDE and invocation.name.removesuffix("_") in BY_VALUE:
                return _by_value(invocation, operands)
            inner = refusal.operator.rpartition(" ")[2]
            is_own = inner == str(invocation.op.overloadpacket)
            raise Untranslatable(f"{'' if is_own else f', through {inner}'}{refusal.why}") from None
        except Untranslatable:
            raise
        except Exception as error:  # PyTorch's formulas may raise anything
            raise Untranslatable(f", whose formula raises {type(error).__name__}") from error

    def _traced(self, invocation: Invocation, operands: Sequence[np.ndarray]) -> Found:
        op, judged = invocation.op, list[Output]()

        def formula(*args: Any, **kwargs: Any) -> Any:
            fused = FUSED.get(invocation.name)
            return fused(**named(op, (args, kwargs))) if fused else op(*args, **kwargs)

        def flat(*inputs: Tensor) -> list[Tensor]:
            results = invocation.results(inputs, formula, is_real=False)
            first, *others = invocation.outputs
            judged.extend([first, *(y for y in others if _is_like(results.get(y.position), y))])
            # Devices differ in the type and the shape in which a norm keeps its statistics.
            fitted = (results[y.position].to(y.dtype).reshape(y.shape) for y in judged[1:])
            found = (results[first.position], *fitted)
            return [torch.view_as_real(y) if y.is_complex() else y for y in found]

        given = (x for x in tree_leaves(invocation.arguments) if isinstance(x, Operand))
        self._front.device = max((str(x.device) for x in given), default=None)
        graph = self._front.trace(flat, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands])
        if why := next((s.params["why"] for s in graph.all_steps() if s.name == "opaque"), ""):
            raise Untranslatable(f", through {why}")
        return replace(invocation, outputs=tuple(judged)), Meaning.of(invocation.name, graph)


def _is_like(traced: Tensor | None, real: Output) -> bool:
    return traced is not None and traced.numel() == math.prod(real.shape) > 0


def _by_value(invocation: Invocation, operands: Sequence[np.ndarray]) -> Found:
    function = BY_VALUE[invocation.name.removesuffix("_")]
    given = [x for x in tree_leaves(invocation.arguments) if isinstance(x, Operand)]
    if any(x.dtype.is_complex or x.position is None for x in given):
        raise Untranslatable(" on complex numbers or with out=")
    dtypes = [dtype_of(y.dtype) for y in invocation.outputs]

    def exact(inputs: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
        args, kwargs = tree_map_only(Operand, lambda x: inputs[x.position], invocation.arguments)
        pairs = enumerate(zip(tree_leaves(function(*args, **kwargs)), dtypes))
        return {i: np.asarray(y).astype(dtype) for i, (y, dtype) in pairs if y is not None}

    def specs(call: Call) -> tuple[OutputSpec, ...]:
        return tuple(OutputSpec(y.shape, y.dtype.name) for y in exact(call.inputs).values())

    def bound(call: Call, model: Model) -> tuple[Enclosure, ...]:
        return tuple(map(functools.partial(_exactly, model), exact(call.inputs).values()))

    judged = tuple(invocation.outputs[i] for i in exact(operands))
    record = flat_record(invocation.name, [x.dtype for x in operands], specs, bound)
    return replace(invocation, outputs=judged), Meaning(record)


def _exactly(model: Model, y: np.ndarray) -> Enclosure:
    value = Value(y.astype(np.float64) if is_float(y.dtype) else y)
    return enclosure(value, y.dtype, Context(model))
