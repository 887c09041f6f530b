"""The table of budgets, and docs/budgets.md, which `--update` rewrites from it."""

import itertools
import sys

from absl.testing import absltest

from jaxval.bounds import budgets
from jaxval.graph.rules.elementary import FUNCTIONS
from tests import support

PAGE = support.ROOT / "docs" / "budgets.md"
TEXT = """\
# Budgets

These are the budgets of every function and step, for operators and for specs alike.
Each is derived, taken from a named source, or measured.
[The bounds](bounds.md) says how they are applied.

## Functions

These are in float32 ULP, before the result is rounded. OpenCL's limits are those that its
conformance tests apply, in `math_brute_force/function_list.cpp` of KhronosGroup/OpenCL-CTS.
A measurement is the largest error found against NumPy in float64.

{}

A spec that has one of these functions in a half type gets so many more roundings to that type.

{}

## Other steps

These are in units u of the format that the step works in. One rounding to nearest costs 1.

{}

## Fast math

`allow="fast-math"` adds these, from the table of intrinsic functions in the CUDA programming
guide and from the PTX manual. logistic goes through exp, and pow through log and exp.
The approximate reciprocal is within its usual budget.

{}
"""


def table(heading, entries):
    rows = [f"| {heading} | Budget | Basis | Why |", "|---|--:|---|---|"]
    for budget, group in itertools.groupby(entries.items(), key=lambda entry: entry[1]):
        names, reason = (
            ", ".join(name for name, _ in group),
            budget.reason.replace("*", "·").replace("|", "\\|"),
        )
        rows.append(f"| {names} | {budget.amount:.3g} | {budget.basis} | {reason} |")
    return "\n".join(rows)


def page():
    return TEXT.format(
        table("Function", budgets.FUNCTIONS),
        table("Function", budgets.EXPANSIONS),
        table("Step", budgets.STEPS),
        table("Function", budgets.FAST_MATH),
    )


class BudgetsTest(absltest.TestCase):
    def test_the_page_is_current(self):
        advice = "run: python -m tests.bounds.test_budgets --update"
        self.assertEqual(PAGE.read_text("utf-8"), page(), advice)

    def test_every_function_of_a_spec_has_a_budget_and_no_budget_is_idle(self):
        self.assertEqual(set(budgets.FUNCTIONS), {*FUNCTIONS, "div", "reciprocal"})


if __name__ == "__main__":
    if "--update" in sys.argv:
        PAGE.write_text(page(), "utf-8")
    else:
        absltest.main()
