"""docs/api.md, which docs/api_page.py makes from the docstrings."""

from unittest import mock

from absl.testing import absltest

import jaxval
from docs import api_page


class ApiPageTest(absltest.TestCase):
    def test_the_page_is_current(self):
        page = api_page.PAGE.read_text("utf-8")
        self.assertEqual(page, api_page.page(), "run: python -m docs.api_page")

    def test_everything_public_has_a_docstring(self):
        self.assertEmpty(api_page.undocumented())

    def test_a_missing_docstring_is_noticed(self):
        with mock.patch.object(jaxval.probe, "__doc__", None):
            self.assertIn("jaxval.probe", api_page.undocumented())

    def test_it_covers_inherited_members_and_the_guides_bounds(self):
        members = [member.name for member in api_page.entry("jaxval.Report").members]
        self.assertContainsSubset(["ok", "save", "shrunk"], members)
        self.assertIn("jaxval.bounds.balls.rounded", api_page.bounds_names())

    def test_arguments_become_a_list(self):
        doc = (
            "Does it.\n\nArgs:\n    x: the first,\n        as in: this.\n    y: the other.\n\nEnd."
        )
        self.assertEqual(
            api_page.markdown(doc),
            "Does it.\n\n- `x`: the first,\n    as in: this.\n- `y`: the other.\n\nEnd.",
        )


if __name__ == "__main__":
    absltest.main()
