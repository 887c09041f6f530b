"""The call of a case as a program outside Python gets it, with a name for each tensor."""

from collections.abc import Sequence

from jaxval.cases.generate import make_call
from jaxval.catalog import Operator
from jaxval.core.attributes import Attrs
from jaxval.core.call import Call
from jaxval.core.case import Case


def call_of(operator: Operator, case: Case) -> Call:
    made = make_call(operator, case)
    return operator.bind(made.inputs, made.attrs)


def input_names(operator: Operator, call: Call) -> list[str]:
    """The operator's own names, numbered where one stands for several inputs."""
    names = [operator.input_name(i) for i in range(len(call.inputs))]
    last = operator.input_parameters[-1]
    several = last.name if last.kind == last.VAR_POSITIONAL else None
    return [f"{n}{i - names.index(n)}" if n == several else n for i, n in enumerate(names)]


def output_names(count: int) -> list[str]:
    return [f"out{i}" for i in range(count)] if count > 1 else ["out"]


def with_groups(attrs: Attrs, shape: Sequence[int]) -> Attrs:
    """Left out like any other None, a depthwise convolution's would read as a plain one's."""
    is_depthwise = "layout" in attrs and attrs.get("groups", 1) is None
    return attrs | ({"groups": shape[attrs["layout"].index("C")]} if is_depthwise else {})
