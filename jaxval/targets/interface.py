"""What a kernel takes, as read from its signature and its code."""

import difflib
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from jaxval.catalog import Operator
from jaxval.catalog.record import QUANTIZATION
from jaxval.core.attributes import AttrValue
from jaxval.core.call import Call
from jaxval.core.errors import UsageError, require, unknown
from jaxval.core.quantized import HostTensor, values_of
from jaxval.targets.libraries import library_used_by
from jaxval.targets.naming import Kernel

Parameter = inspect.Parameter
# What other libraries call an attribute, where the spelling does not show it.
_SYNONYMS = {"dim": "axis", "dims": "axes", "kernelsize": "window", "ksize": "window"}


@dataclass(frozen=True)
class Interface:
    """Which inputs and attributes a kernel gets, and how. Only such cases are listed for it."""

    attributes: frozenset[str]
    """The attributes that the kernel names."""
    arrays: str = "jax"
    own: bool = False
    """Whether it is the operator's own implementation."""
    required_inputs: int = 0
    most_inputs: int = sys.maxsize
    keyword_inputs: tuple[str, ...] = ()
    """The last inputs, if the kernel cannot take them by position."""
    unnamed_extras: frozenset[str] = frozenset()
    """The operator's `extras` that the kernel takes through `**attrs` alone."""
    int64_inputs: frozenset[int] = frozenset()
    """The positions of the int32 inputs that the kernel is handed as int64."""
    near_misses: tuple[tuple[str, str], ...] = ()
    """The kernel's parameters that are never set, each with the attribute that it resembles."""
    numeric_inputs: tuple[str, ...] = ()
    """Its parameters that have an input's name, but get no array since they default to a number."""
    bound: frozenset[str] = frozenset()
    """The attributes that a `functools.partial` has bound, and that stay so."""
    is_jitted: bool = False
    """Whether it is under `jax.jit` already, so that tracing it shows it nothing new."""

    def widened(self, inputs: Iterable[HostTensor]) -> tuple[HostTensor, ...]:
        """NumPy inputs, with the indices as wide as the kernel takes them."""
        wide = self.int64_inputs
        return tuple(values_of(x).astype("int64") if i in wide else x for i, x in enumerate(inputs))

    def invoke(self, kernel: Kernel, operator: Operator, call: Call, **replaced: AttrValue) -> Any:
        """Calls `kernel` with the attributes that it names, or the `replaced` ones."""
        attrs = {name: value for name, value in call.attrs.items() if name in self.attributes}
        for name in self.unnamed_extras:
            if attrs[name] == operator.defaults[name]:
                del attrs[name]
        qinfo = operator.output_qinfo(call)
        if not self.own:  # a user's kernel is told the output's quantization, or keeps its default
            attrs = {n: v for n, v in attrs.items() if v is not None or n not in QUANTIZATION}
            if qinfo and "out_qinfo" in self.attributes:
                attrs["out_qinfo"] = qinfo
        positional = self.most_inputs - len(self.keyword_inputs)
        attrs |= dict(zip(self.keyword_inputs, call.inputs[positional:]))
        returned = kernel(*call.inputs[:positional], **attrs | replaced)
        return operator.as_outputs(returned, call) if operator.as_outputs else returned


def own_interface(operator: Operator) -> Interface:
    return Interface(frozenset(operator.attribute_names), own=True)


def inspect_kernel(kernel: Kernel, operator: Operator, arrays: str | None) -> Interface:
    """Sorts the kernel's parameters into attributes, inputs, and idle ones that get nothing."""
    require(callable(kernel), f"kernel must be callable, got {type(kernel).__name__}")
    arrays = arrays or library_used_by(kernel)
    bound = frozenset(_bound_keywords(kernel))
    taken = operator.input_parameters
    needed = sum(p.default is p.empty and p.kind != p.VAR_POSITIONAL for p in taken)
    plain = Interface(
        frozenset(),
        arrays,
        most_inputs=max(needed, 1),
        int64_inputs=frozenset(operator.int64_inputs(arrays)),
        bound=bound.intersection(operator.attribute_names),
        is_jitted=is_jitted(kernel),
    )
    try:
        parameters = [p for p in _parameters(kernel) if p.name not in bound]
    except ValueError:  # a built-in that has no signature
        return plain
    kinds = {p.kind for p in parameters}
    named = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_all = Parameter.VAR_KEYWORD in kinds
    attributes = {n for n in operator.attribute_names if takes_all or n in named} - bound
    singles = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    others = [p for p in singles if p.name not in attributes]
    unset = [name for name in operator.attribute_names if name not in named | bound]
    inputs = _array_parameters(others, operator, needed, unset)
    idle = [p for p in others if p not in inputs]
    input_names = [p.name for p in taken]
    for p in idle:
        if p.default is p.empty:
            valid = [*input_names, *operator.attribute_names]
            raise unknown(f"{operator.name} argument", p.name, valid, _resembled(p.name, unset))
    # Once a parameter has been passed over, the arrays after it go by keyword.
    in_order = [p for p in singles if p.kind != p.KEYWORD_ONLY]
    positional = next((i for i, p in enumerate(in_order) if p not in inputs), len(in_order))
    takes_any_number = Parameter.VAR_POSITIONAL in kinds and positional == len(in_order)
    if not takes_any_number and len(inputs) < needed:
        hint = f". {idle[0].name} gets none, as its default is {idle[0].default!r}" if idle else ""
        has = f"{operator.name} has {', '.join(input_names)}"
        raise UsageError(f"the kernel takes {len(inputs)} arrays, but {has}{hint}")
    return replace(
        plain,
        attributes=frozenset(attributes),
        required_inputs=sum(p.default is p.empty for p in inputs),
        most_inputs=sys.maxsize if takes_any_number else len(inputs),
        keyword_inputs=() if takes_any_number else tuple(p.name for p in inputs[positional:]),
        unnamed_extras=frozenset(attributes.intersection(operator.extras) - named),
        near_misses=tuple((p.name, name) for p in idle if (name := _resembled(p.name, unset))),
        numeric_inputs=tuple(p.name for p in idle if p.name in input_names),
    )


def is_jitted(kernel: object) -> bool:
    if isinstance(kernel, functools.partial):
        return is_jitted(kernel.func)
    return getattr(kernel, "is_jitted", hasattr(kernel, "lower") and hasattr(kernel, "trace"))


def _parameters(kernel: Kernel) -> Iterable[Parameter]:
    """A PyTorch module takes what its `forward` does."""
    if isinstance(kernel, functools.partial) and hasattr(kernel.func, "forward"):
        kernel = functools.partial(kernel.func.forward, *kernel.args, **kernel.keywords)
    return inspect.signature(getattr(kernel, "forward", kernel)).parameters.values()


def _bound_keywords(kernel: Kernel) -> Iterator[str]:
    """Those of a partial, even under `jax.jit` or another wrapper."""
    kernel = inspect.unwrap(kernel, stop=lambda each: isinstance(each, functools.partial))
    if isinstance(kernel, functools.partial):
        yield from (*kernel.keywords, *_bound_keywords(kernel.func))


def _array_parameters(
    others: list[Parameter], operator: Operator, needed: int, unset: list[str]
) -> list[Parameter]:
    """Of the parameters that are no attributes, those that stand for the operator's inputs."""
    names = [p.name for p in operator.input_parameters]
    is_variadic = operator.input_parameters[-1].kind == Parameter.VAR_POSITIONAL
    # The arguments of `check_function` go by position to the kernel, just as to the spec.
    is_callers_choice = operator.input_parameters[0].kind == Parameter.POSITIONAL_ONLY
    inputs: list[Parameter] = []
    for p in others:
        is_setting = isinstance(p.default, int | float | complex | str | tuple | list)
        if is_callers_choice:
            is_input = p.kind != p.KEYWORD_ONLY
        elif p.name in names:
            is_input = not is_setting
        else:
            is_misspelt = len(inputs) >= max(needed, 1) and _resembled(p.name, unset)
            is_input = p.kind != p.KEYWORD_ONLY and not (is_setting or is_misspelt)
        if is_input and (is_variadic or len(inputs) < len(names)):
            inputs.append(p)
        elif p.kind == p.POSITIONAL_ONLY:
            break
    return inputs


def _resembled(name: str, attributes: Iterable[str]) -> str:
    """The attribute that `eps`, `keep_dims` or `dim` is likely to mean, if there is one."""
    plain = {each.replace("_", ""): each for each in attributes if each not in QUANTIZATION}
    word = name.lower().replace("_", "").removeprefix("is")
    word = _SYNONYMS.get(word, word)
    starting = [each for each in plain if len(word) > 2 and each.startswith(word)]
    near = difflib.get_close_matches(word, plain, n=1, cutoff=0.75) or starting
    return plain[near[0]] if near else ""
