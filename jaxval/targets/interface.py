"""What a kernel takes, as read from its signature and its code."""

import inspect
import sys
from dataclasses import dataclass
from typing import Any

from jaxval.catalog import Operator
from jaxval.catalog.record import QUANTIZATION
from jaxval.core.call import Call
from jaxval.core.errors import require, unknown
from jaxval.targets.libraries import library_used_by
from jaxval.targets.naming import Kernel


@dataclass(frozen=True)
class Interface:
    attributes: frozenset[str]
    """The attributes that the kernel names."""
    arrays: str = "jax"
    own: bool = False
    """Whether it is the operator's own implementation."""
    required_inputs: int = 0
    most_inputs: int = sys.maxsize
    keyword_inputs: tuple[str, ...] = ()
    """The last inputs, if the kernel takes them by keyword only."""
    unnamed_extras: frozenset[str] = frozenset()
    """The operator's `extras` that the kernel takes through `**attrs` alone."""
    int64_inputs: frozenset[int] = frozenset()
    """The positions of the int32 inputs that the kernel is handed as int64."""

    def invoke(self, kernel: Kernel, operator: Operator, call: Call, **replaced: Any) -> Any:
        """Calls `kernel` with the attributes that it names, or the `replaced` ones."""
        attrs = {name: value for name, value in call.attrs.items() if name in self.attributes}
        for name in self.unnamed_extras:
            if attrs[name] == operator.defaults[name]:
                del attrs[name]
        qinfo = operator.output_qinfo(call)
        if not self.own:
            attrs = {n: v for n, v in attrs.items() if v is not None or n not in QUANTIZATION}
            attrs |= {"out_qinfo": qinfo} if qinfo and "out_qinfo" in self.attributes else {}
        positional = self.most_inputs - len(self.keyword_inputs)
        attrs |= dict(zip(self.keyword_inputs, call.inputs[positional:]))
        return kernel(*call.inputs[:positional], **attrs | replaced)


def own_interface(operator: Operator) -> Interface:
    return Interface(frozenset(operator.attribute_names), own=True)


def inspect_kernel(kernel: Kernel, operator: Operator, arrays: str | None) -> Interface:
    require(callable(kernel), f"kernel must be callable, got {type(kernel).__name__}")
    arrays = arrays or library_used_by(kernel)
    needed = sum(
        p.default is p.empty and p.kind != p.VAR_POSITIONAL for p in operator.input_parameters
    )
    try:
        parameters = inspect.signature(getattr(kernel, "forward", kernel)).parameters
    except ValueError:  # a built-in that does not tell
        return Interface(frozenset(), arrays, most_inputs=max(needed, 1))
    kinds = {p.kind for p in parameters.values()}
    named = {
        n for n, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    }
    takes_all = inspect.Parameter.VAR_KEYWORD in kinds
    attributes = frozenset(n for n in operator.attribute_names if takes_all or n in named)
    extras = attributes.intersection(operator.extras) - named
    input_names = [p.name for p in operator.input_parameters]
    others = [p for p in parameters.values() if p.name not in attributes]
    positional = [p for p in others if p.kind <= p.POSITIONAL_OR_KEYWORD]
    by_keyword = [p for p in others if p.kind == p.KEYWORD_ONLY and p.name in input_names]
    is_variadic = operator.input_parameters[-1].kind == inspect.Parameter.VAR_POSITIONAL
    inputs = positional[: None if is_variadic else len(input_names)] + by_keyword
    for p in others:
        if (
            p not in inputs
            and p.default is p.empty
            and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ):
            raise unknown(
                f"{operator.name} argument", p.name, [*input_names, *operator.attribute_names]
            )
    required = sum(p.default is p.empty for p in inputs)
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return Interface(attributes, arrays, required_inputs=required, unnamed_extras=extras)
    require(
        len(inputs) >= needed,
        f"the kernel takes {len(inputs)} arrays, but {operator.name} has {', '.join(input_names)}",
    )
    return Interface(
        attributes, arrays, False, required, len(inputs), tuple(p.name for p in by_keyword), extras
    )
