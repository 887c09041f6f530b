"""`jaxval list`, and the generated tables of docs/operators.md. `--update` rewrites those."""

import re
import sys
from unittest import mock

from absl.testing import absltest

from jaxval import catalog
from jaxval.cli import listing
from jaxval.cli.listing import table
from jaxval.core.activations import DEFAULT_PARAMETERS
from tests import onnx_cases, runs, support

PAGE = support.ROOT / "docs" / "operators.md"
OPERATORS = [op for op in catalog.operators().values() if catalog.is_builtin(op)]


def onnx_table():
    gaps = sorted(onnx_cases.GAPS.items(), key=lambda gap: -len(gap[1]))
    yield from ("| ONNX cases | Count |", "|---|---|")
    yield f"| Translated | {onnx_cases.TRANSLATED} |"
    yield f"| Not translated, for want of: | {sum(len(names) for _, names in gaps)} |"
    yield from (f"| {need} | {len(names)} |" for need, names in gaps)


def updated(page):
    for marker, lines in (("operators", table(OPERATORS)), ("onnx", onnx_table())):
        start = f"<!-- {marker} -->"
        before, rest = page.split(start)
        page = "\n".join([before + start, "", *lines, "", rest[rest.index("<!-- end -->") :]])
    return page


class ListingTest(absltest.TestCase):
    def test_the_page_is_current(self):
        page = PAGE.read_text("utf-8")
        self.assertEqual(
            page, updated(page), "run: python -m tests.catalog.test_operators_page --update"
        )
        for name in DEFAULT_PARAMETERS:
            self.assertIn(f"`{name}`", page)

    def test_the_list_fits_a_screen_and_names_every_operator(self):
        status, output = runs.in_process("list")
        self.assertEqual(status, 0)
        self.assertContainsSubset([op.name for op in OPERATORS], output.split())
        self.assertLessEqual(max(map(len, output.splitlines())), 80)
        self.assertLess(len(output.splitlines()), 30)

    def test_details_give_each_attribute_and_its_choices(self):
        few = listing.COMPILED._replace(programs=4, alone=0)  # covering each space would be slow
        with mock.patch.multiple(listing, CALLED=few, COMPILED=few):
            output = runs.in_process("list", "--op", ",".join(op.name for op in OPERATORS))[1]
        self.assertLessEqual(max(map(len, output.splitlines())), 80)
        for operator, text in zip(OPERATORS, re.split(r"\n\n(?=\S)", output), strict=True):
            wanted = [*operator.attribute_names, *operator.dtypes, *operator.layouts]
            self.assertContainsSubset(wanted, re.findall(r"\w+", text))

    def test_a_misspelt_operator_is_refused(self):
        status, output = runs.in_process("list", "--op", "resise")
        self.assertEqual(status, 2)
        self.assertIn("Did you mean 'resize'", output)


if __name__ == "__main__":
    if sys.argv[1:] == ["--update"]:
        PAGE.write_text(updated(PAGE.read_text("utf-8")), "utf-8")
    else:
        absltest.main()
