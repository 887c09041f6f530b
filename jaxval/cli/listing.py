"""`jaxval list`"""

import inspect
import textwrap
from collections.abc import Iterable, Iterator

from jaxval import catalog
from jaxval.catalog import Operator
from jaxval.catalog.record import QUANTIZATION
from jaxval.core.attributes import Choice
from jaxval.core.dtypes import FLOAT8, FLOATS, QUANTIZED
from jaxval.core.grounds import listing
from jaxval.suites.scope import SUITES, Scope
from jaxval.suites.sketches import CALLED, COMPILED, Sketcher
from jaxval.targets.interface import Interface

_WIDTH, _INDENT, _FACTOR_INDENT = 80, 15, 21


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
        yield _paragraph(summary)
    choices = {n: p.names for n, p in operator.attributes.items() if isinstance(p, Choice)}
    rare = operator.suite_dtypes[len(operator.dtypes) :]
    facts = {
        "dtypes": operator.dtypes,
        "if asked": rare,
        **choices,
        "arithmetic": operator.arithmetics,
    }
    yield from (_labelled(f"  {label}", ", ".join(each)) for label, each in facts.items() if each)
    yield from _space(operator)


def _space(operator: Operator) -> Iterator[str]:
    """The classes of each factor, and how much of the space `quick` covers."""
    yield "\n  Its cases combine these classes:"
    for name, classes in operator.space.factors.items():
        labels = (f"{c.label} (opt-in {c.needs})" if c.needs else c.label for c in classes)
        yield _labelled(f"    {name}", "; ".join(labels), _FACTOR_INDENT)
    paths = [name for name in operator.space.paths if name in operator.space.factors]
    triples = f", and the triples of {listing(paths, len(paths))}" if len(paths) > 2 else ""
    yield ""
    yield _paragraph(f"It is to cover each class and each pair{triples}, the small ones first.")
    interface = Interface(frozenset(operator.attribute_names))
    sketcher = Sketcher(operator, interface, Scope("quick", operator.dtypes), has_channels=False)
    for kernel, effort in (("NumPy or PyTorch", CALLED), ("JAX", COMPILED)):
        cover = sketcher.cover(effort)
        largest = max((row.work for row in cover.rows), default=0)
        yield _paragraph(
            f"In quick, a {kernel} kernel that takes every attribute gets {len(cover.rows)} "
            f"programs, of up to {largest:,.0f} elements of work. They hold "
            f"{cover.wanted - len(cover.unreached):,} of the {cover.wanted:,} combinations."
        )


def _paragraph(text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent="  ", subsequent_indent="  ")


def _labelled(label: str, text: str, indent: int = _INDENT) -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=f"{label}: ".ljust(indent),
        subsequent_indent=" " * indent,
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
