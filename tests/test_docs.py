"""Every Python block in the docs runs, and every link between pages leads somewhere."""

import re

from absl.testing import absltest, parameterized

from tests import support

PAGES = [support.ROOT / "README.md", *sorted((support.ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def text_of(page):
    return page.read_text(encoding="utf-8")


class DocsTest(support.TestCase):
    @parameterized.named_parameters((p.stem, p) for p in PAGES if BLOCK.search(text_of(p)))
    def test_python_blocks_run(self, page):
        script = self.folder() / "page.py"
        script.write_text("\n".join(BLOCK.findall(text_of(page))), encoding="utf-8")
        done = support.python(script, cwd=script.parent)
        self.assertEqual(done.returncode, 0, done.stderr)

    @parameterized.named_parameters((page.stem, page) for page in PAGES)
    def test_links_lead_somewhere(self, page):
        targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", text_of(page))
        self.assertEmpty([target for target in targets if not (page.parent / target).exists()])

    def test_the_readme_lists_every_page(self):
        self.assertEmpty([p.name for p in PAGES[1:] if f"docs/{p.name}" not in text_of(PAGES[0])])


if __name__ == "__main__":
    absltest.main()
