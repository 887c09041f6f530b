"""`jaxval list`"""

import inspect
import textwrap
from collections.abc import Iterable, Iterator

from jaxval import catalog
from jaxval.catalog import Operator
from jaxval.catalog.record import QUANTIZATION
from jaxval.core.attributes import Choice
from jaxval.core.dtypes import FLOAT8, FLOATS, QUANTIZED
from jaxval.suites.scope import SUITES

_WIDTH, _INDENT = 80, 15


def lines(names: Iterable[str], markdown: bool) -> Iterable[str]:
    chosen = list(map(catalog.lookup, names))
    if markdown:
        return table(chosen or catalog.operators().values())
    return ["\n\n".join("\n".join(_details(each)) for each in chosen)] if chosen else _overview()


def table(operators: Iterable[Operator]) -> Iterator[str]:
    yield "| Operator | Computes | dtypes | Arithmetics |"
    yield "|---|---|---|---|"
    for operator in operators:
        hidden = [n for n in (*QUANTIZATION, "mixed_precision") if n in operator.defaults]
        cells = (
            f"`{_signature(operator, hidden)}`",
            _summary(operator),
            ", ".join(_grouped(operator.dtypes)),
            ", ".join(operator.arithmetics),
        )
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _overview() -> Iterator[str]:
    for family, operators in catalog.families().items():
        yield _labelled(family, " ".join(operator.name for operator in operators))
    yield ""
    yield _labelled("suites", " ".join(SUITES))
    yield f"\n{len(catalog.operators())} operators. For one in full: jaxval list --op NAME"


def _details(operator: Operator) -> Iterator[str]:
    yield textwrap.fill(_signature(operator), _WIDTH, subsequent_indent=" " * 8)
    if summary := _summary(operator):
        yield textwrap.fill(summary, _WIDTH, initial_indent="  ", subsequent_indent="  ")
    choices = {n: p.names for n, p in operator.attributes.items() if isinstance(p, Choice)}
    facts = {"dtypes": operator.dtypes, **choices, "arithmetic": operator.arithmetics}
    yield from (_labelled(f"  {label}", ", ".join(each)) for label, each in facts.items() if each)


def _labelled(label: str, text: str) -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=f"{label}: ".ljust(_INDENT),
        subsequent_indent=" " * _INDENT,
        break_on_hyphens=False,
    )


def _signature(operator: Operator, hidden: Iterable[str] = ()) -> str:
    shown = (p for p in operator.signature.parameters.values() if p.name not in hidden)
    return operator.name + str(inspect.Signature([p.replace(annotation=p.empty) for p in shown]))


def _summary(operator: Operator) -> str:
    return " ".join((inspect.getdoc(operator.reference) or "").split())


def _grouped(dtypes: tuple[str, ...]) -> list[str]:
    """The dtypes, with one word in place of each group that is complete."""
    words: dict[str, str] = {}
    for word, group in {"floats": FLOATS, "float8": FLOAT8, "codes": QUANTIZED}.items():
        if set(group) <= set(dtypes):
            words |= dict.fromkeys(group, word)
    return list(dict.fromkeys(words.get(dtype, dtype) for dtype in dtypes))
