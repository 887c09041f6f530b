"""The registry of fills, and the table of docs/fills.md. `--update` rewrites that."""

import functools
import sys

import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import catalog
from jaxval.cases import registry
from jaxval.cases.draw import Draw
from jaxval.cases.generate import BALANCED, GIVEN, ORDINARY_FILLS, tensor
from jaxval.cases.registry import FILLS, FillRule, find, meaning
from jaxval.cases.spec_inputs import LARGE_INTEGERS, OPTIONAL_FILLS, SCORE_FILLS, SPEC_FILLS
from jaxval.core.case import Case, Fill
from jaxval.core.dtypes import DTYPES, element_type
from jaxval.core.quantized import dtype_of, values_of
from jaxval.suites.generated import list_series
from jaxval.suites.scope import Scope
from jaxval.targets.interface import own_interface
from tests import support

PAGE = support.ROOT / "docs" / "fills.md"
KINDS = {"floats": "float32", "codes": "qasymm8", "integers": "int32"}
OF_SPECS = (BALANCED, LARGE_INTEGERS, *SPEC_FILLS, *SCORE_FILLS)
OF_SPECS += tuple(name for names in OPTIONAL_FILLS.values() for name in names)
OPERATORS = [op for op in catalog.operators().values() if catalog.is_builtin(op)]
OPERATORS += catalog.chains().values()


def updated(page):
    lines = ["| Fill | For | Meaning | Mix |", "|---|---|---|---|"]
    for name, rule in sorted(FILLS.items()):
        kinds = ", ".join(kind for kind, dtype in KINDS.items() if rule.suits(dtype))
        parts = list(rule.mix or ())
        while parts[-1:] == ["normal"] or parts == [name]:
            parts.pop()
        lines.append(f"| `{name}` | {kinds} | {rule.description} | {', '.join(parts)} |")
    before, rest = page.split("<!-- fills -->")
    return "\n".join([before + "<!-- fills -->", "", *lines, "", rest[rest.index("<!-- end") :]])


@functools.cache
def used_by_suites():
    """Each fill of a suite, with the dtypes that it is used for."""
    used = {}
    for operator in OPERATORS:
        for suite in ("full", "acl", "acl-nightly"):
            scope = Scope(suite, operator.dtypes)
            for program, fills in list_series(operator, own_interface(operator), scope):
                for fill in fills:
                    used.setdefault(fill.name, set()).add(program.dtype)
    return used


class RegistryTest(parameterized.TestCase):
    def test_every_fill_that_is_used_is_registered_for_its_dtype(self):
        pairs = [(name, dtype) for name, dtypes in used_by_suites().items() for dtype in dtypes]
        pairs += [(name, "float32") for name in OF_SPECS]
        self.assertEmpty([p for p in pairs if p[1] != "bool" and not meaning(*p)])

    def test_every_name_that_selects_among_fills_is_registered(self):
        parts = {part for rule in FILLS.values() for part in rule.parts}
        self.assertContainsSubset({*parts, *ORDINARY_FILLS}, FILLS)

    def test_no_fill_is_unused(self):
        used = {*used_by_suites(), *OF_SPECS, GIVEN}
        self.assertSameElements(used.union(*(find(name).parts for name in used)), FILLS)

    def test_each_description_is_one_line_of_its_own(self):
        descriptions = [rule.description for rule in FILLS.values()]
        self.assertCountEqual(set(descriptions), descriptions)
        self.assertEmpty([each for each in descriptions if "\n" in each or len(each) > 100])

    def test_a_name_cannot_be_declared_twice(self):
        with self.assertRaisesRegex(ValueError, "there is a fill 'large': values as large"):
            registry.declare(FillRule("large", "something else"))

    @parameterized.product(dtype=DTYPES, shape=[(), (0, 3), (1,), (4, 5)])
    def test_every_form_gives_the_shape_and_dtype_that_is_asked_for(self, dtype, shape):
        for name, rule in FILLS.items():
            if rule.floats or not element_type(dtype).is_float:
                x = tensor(name, Draw(np.random.default_rng(0), shape, dtype))
                self.assertIsInstance(values_of(x), np.ndarray, name)
                self.assertEqual((x.shape, dtype_of(x)), (shape, dtype), name)

    def test_the_page_is_current(self):
        page = PAGE.read_text("utf-8")
        self.assertEqual(page, updated(page), "run: python -m tests.cases.test_fills --update")


class OwnOperatorTest(parameterized.TestCase):
    def check(self, dtype="float32", **fields):
        fields = {"reference": lambda x: np.abs(x.astype(float))} | fields
        operator = jaxval.Operator(name="mine", bound=catalog.lookup("abs").bound, **fields)
        return jaxval.check(operator, np.abs, dtypes=dtype, arrays="numpy")

    def test_a_misspelt_fill_is_refused(self):
        with self.assertRaisesRegex(jaxval.UsageError, "fill 'spares'. Did you mean 'sparse'"):
            self.check(fills=lambda dtype, attrs: ("normal", "spares"))

    def test_a_fill_that_is_not_for_floats_is_refused(self):
        with self.assertRaisesRegex(jaxval.UsageError, "'high' is not for float32. Valid: "):
            self.check(fills=lambda dtype, attrs: ("high",))

    def test_integers_are_uniform_under_a_fill_of_floats(self):
        report = self.check("int32", dtypes=("int32",), fills=lambda dtype, attrs: ("normal",))
        self.assertTrue(report.ok)

    def test_own_inputs_may_have_fills_of_their_own(self):
        report = self.check(
            fills=lambda dtype, attrs: ("normal", "all_sevens"),
            inputs=lambda request: (np.full(request.shapes[0], -7, np.float32),),
        )
        self.assertIn("all_sevens", [r.case.fill.name for r in report.results])
        self.assertTrue(report.ok)


class EarlierNamesTest(parameterized.TestCase):
    @parameterized.parameters(
        ("softmax", "float32", "negative"),
        ("attention", "bfloat16", "large"),
        ("attention", "float32", "offset"),
        ("layer_norm", "float16", "large"),
        ("reduce_prod", "float32", "wide"),
        ("reduce_prod", "qasymm8", "zeros"),
        ("reduce_max", "int32", "close"),
        ("reduce_max", "float32", "close"),
        ("matmul", "qasymm8", "cancelling"),
    )
    def test_a_stored_case_whose_fill_was_renamed_can_be_described(self, op, dtype, fill):
        operator = catalog.lookup(op)
        first, *_ = list_series(operator, own_interface(operator), Scope("quick", (dtype,)))
        case = Case.from_json(Case(first.program, Fill(fill), 0).to_json())
        self.assertEndsWith(case.id, f"/{fill}")
        self.assertIsInstance(operator.describe_fill(fill, case.program.shapes, dtype), str)

    def test_so_can_one_of_a_defined_operator(self):
        operator = jaxval.define(lambda x, y: x * y, ("n",), ("n",), name="times")
        shapes = ((5,), (5,))
        self.assertEqual(operator.describe_fill("large2", shapes, "float32"), "")
        self.assertIn(
            "for y, normal values times 128",
            operator.describe_fill("amplified2", shapes, "float32"),
        )


if __name__ == "__main__":
    if sys.argv[1:] == ["--update"]:
        PAGE.write_text(updated(PAGE.read_text("utf-8")), "utf-8")
    else:
        absltest.main()
