"""`jaxval list`"""

import textwrap
from typing import TYPE_CHECKING

from jaxval.cli import options

if TYPE_CHECKING:
    from jaxval.catalog import Operator


def list_operators(op: options.Ops = None) -> None:
    """List the operators, with their signatures and dtypes, and the suites."""
    from jaxval import catalog
    from jaxval.cases.scope import SUITES

    for operator in map(catalog.lookup, options.names(op) or catalog.operators()):
        print(textwrap.fill(signature_text(operator), 80, subsequent_indent=" " * 8))
        facts = {
            "dtypes": operator.dtypes,
            "layouts": operator.layouts,
            "arithmetic": operator.arithmetics,
        }
        for label, names in facts.items():
            if names:
                print(f"    {label}: {', '.join(names)}")
    print(f"\nsuites: {', '.join(SUITES)}")


def signature_text(operator: "Operator") -> str:
    parameters = [p.replace(annotation=p.empty) for p in operator.signature.parameters.values()]
    return f"{operator.name}{type(operator.signature)(parameters)}"
