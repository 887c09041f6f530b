"""What the name of a fill stands for, in the words of a report."""

from jaxval.cases.registry import FILLS


def meaning(fill: str, dtype: str) -> str:
    """Empty for a fill that only a user's own operator has, or that has no form for `dtype`."""
    rule = FILLS.get(fill)
    return rule.description if rule and rule.suits(dtype) else ""
