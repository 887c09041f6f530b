"""The terminal text, the page and the JUnit file."""

import contextlib
import functools
import io
import itertools
import re
import tracemalloc
from dataclasses import replace
from html.parser import HTMLParser
from unittest import mock
from xml.etree import ElementTree

import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import Result, catalog, reference
from jaxval.cli.output import with_progress
from jaxval.report import text
from jaxval.report.report import Overview
from jaxval.report.summary import Summary
from jaxval.verdict.location import picture_of
from tests import runs, support

HOSTILE = "</pre><script>alert('&amp;\")</script> ]]> \x1b[2J \0 \ud800"
DTYPES = ("float32", "float16", "bfloat16", "qasymm8", "qasymm8_signed", "int32")


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def report_of(results, **settings):
    header = runs.untroubled().header
    header = header | {"cases": len(results), "settings": header["settings"] | settings}
    return jaxval.Report(header, results, lambda failure: None)


def many(count):
    """Over 80 operators and six dtypes. Every third fails."""
    failure = runs.untroubled().failures[0]
    for i in range(count):
        names = {"id": f"case/{i}", "op": f"operator_number_{i % 80}", "dtype": DTYPES[i // 80 % 6]}
        yield replace(failure, **names) if i % 3 == 0 else Result(**names, status="pass", share=0.5)


class SavedReportTest(support.TestCase):
    def saved(self, report):
        folder = self.folder()
        report.save(folder)
        page = Page((folder / "report.html").read_text())
        return folder, page, ElementTree.parse(folder / "junit.xml").find("testsuite")

    def test_a_failure_is_told_pictured_and_replayable(self):
        report = runs.untroubled()
        folder, page, suite = self.saved(report)
        (saved,) = (folder / "failures").glob("*.npz")
        self.assertIn(
            f"jaxval replay failures/{saved.name} --kernel tests.troubled_kernels:wrong", page.text
        )
        self.assertIn(report.groups[0].leader.id, page.text)
        self.assertNotEmpty(page.all("path"))
        anchors = {f"#{attributes.get('id')}" for _, attributes in page.tags}
        self.assertNotEmpty(page.all("a"))
        self.assertContainsSubset([link["href"] for link in page.all("a")], anchors)
        self.assertEqual(
            [c.get("name") for c in suite.iter("testcase")], [r.id for r in report.results]
        )
        self.assertEqual(runs.by_id(jaxval.Report.load(folder).results), runs.by_id(report.results))

    def test_the_grid_has_a_cell_for_each_layout_and_dtype(self):
        cell = functools.partial(Result, op="pool2d", status="pass", ordinary=True)
        report = report_of(
            [
                cell("a", dtype="float32", layout="NHWC", share=0.25),
                cell("b", dtype="float32", layout="NHWC", share=0.5),
                cell("c", dtype="float16", layout="NCHW", share=0.75),
            ]
        )
        cells = Page(report._repr_html_()).all("td")[:4]
        self.assertEqual(
            [c.get("style") for c in cells], [None, "--share:75%", "--share:50%", None]
        )

    def test_junit_counts_agree_with_its_cases(self):
        statuses = ("pass", "fail", "fail", "error", "known", "unsupported", "inconclusive")
        results = [Result(str(i), "abs", "float32", status) for i, status in enumerate(statuses)]
        _, _, suite = self.saved(report_of(results))
        for total, tag, count in (
            ("tests", "testcase", 7),
            ("failures", "failure", 2),
            ("errors", "error", 1),
            ("skipped", "skipped", 3),
        ):
            self.assertEqual((int(suite.get(total)), len(list(suite.iter(tag)))), (count, count))

    def test_junit_is_not_green_when_nothing_was_judged(self):
        _, _, suite = self.saved(report_of([Result("a", "abs", "float32", "unsupported")]))
        self.assertIn("nothing passed", suite.find("testcase/error").get("message"))

    def test_a_users_text_stays_text(self):
        fields = dict.fromkeys(
            ("id", "op", "dtype", "reason", "detail", "cause", "layout"), HOSTILE
        )
        results = [
            Result(**fields, status="error"),
            Result("b", "abs", "", "pass", notes=(HOSTILE,)),
        ]
        report = report_of(results, kernel=HOSTILE)
        _, page, suite = self.saved(report)
        shown = text.printable(HOSTILE)
        self.assertEndsWith(shown, r"]]> \x1b[2J \x00 \ud800")
        self.assertEmpty(page.all("script"))
        self.assertIn(f"{shown} on ", page.text)
        self.assertEqual(suite.find("testcase").get("name"), shown)
        self.assertStartsWith(suite.find("testcase/error").text, shown)
        self.assertNotIn("\x1b", str(report))

    def test_memory_and_the_page_do_not_grow_with_the_results(self):
        def cost(count):
            folder = self.folder()
            tracemalloc.start()
            summary = Summary.of(many(count), runs.untroubled().header)
            Overview(summary, lambda _: None).write_reports(folder, many(count))
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            return np.array([peak, (folder / "report.html").stat().st_size])

        small = cost(2400)
        np.testing.assert_array_less(cost(12_000), 1.2 * small)


class TerminalTest(parameterized.TestCase):
    def test_a_whole_catalogue_takes_a_line_a_dtype(self):
        self.assertLen(text.table(Summary.of(many(1440))).splitlines(), 1 + len(DTYPES))

    def test_the_grid_of_every_dtype_is_one_table_within_80_columns(self):
        keys = {
            (op, dtype) for op, record in catalog.operators().items() for dtype in record.dtypes
        }
        lines = text.grid(keys, lambda key: "1.00").splitlines()
        self.assertLessEqual(max(map(len, lines)), 80)
        self.assertLen(lines, 1 + len(catalog.operators()))

    def test_a_log_shows_progress_but_not_on_every_case(self):
        clock = itertools.count(step=0.1)
        with (
            mock.patch("time.monotonic", lambda: next(clock)),
            contextlib.redirect_stderr(io.StringIO()) as log,
        ):
            self.assertLen(list(with_progress(range(1000), 1000)), 1000)
        self.assertBetween(len(log.getvalue().splitlines()), 5, 10)
        self.assertIn("of 1,000 cases", log.getvalue())

    def test_a_long_id_breaks_between_its_parts(self):
        name = "conv3d/float16/2x6x5x9x3/" + ",".join(f"attribute{i}=1x2x3" for i in range(9))
        lines = text.fitted(f"  {name}", 80).splitlines()
        self.assertLessEqual(max(map(len, lines)), 80)
        self.assertEqual("".join(map(str.strip, lines)), name)
        self.assertTrue(all(line.endswith(",") for line in lines[:-1]))

    @parameterized.parameters("  replay: jaxval replay {}", '    File "a.py", line 1\n      {}')
    def test_commands_and_tracebacks_are_never_broken(self, template):
        whole = template.format("word " * 30)
        self.assertEqual(text.fitted(whole, 80), whole)


class GroupsTest(parameterized.TestCase):
    def test_unrelated_faults_are_apart(self):
        def kernel(x, *, out_qinfo=None):
            if out_qinfo:
                return reference.abs(x, out_qinfo=out_qinfo).values ^ np.uint8(4)
            if x.shape == (1,):
                raise ValueError("one")
            if x.shape == (2,):
                raise ValueError("two")
            if x.ndim == 5:
                return -np.abs(x)
            if x.shape == (513, 2):
                return np.where(np.arange(2), np.abs(x), 0)
            if x.shape == (4099,):
                return np.abs(x) + 1
            return np.where(np.isnan(x), 1, np.abs(x))

        shapes = [(1,), (2,), (2, 1, 3, 2, 3), (513, 2), (4099,), (5, 7)]
        options = {"arrays": "numpy", "shapes": shapes}
        report = jaxval.check("abs", kernel, dtypes=["float32", "qasymm8"], **options)
        titles = sorted(re.sub(r" in \d+ cases?|:\d+", "", group.title) for group in report.groups)
        self.assertEqual(
            titles,
            [
                *["abs (float32): ValueError, at test_reports.py"] * 2,
                "abs (float32): wrong values",
                "abs (float32): wrong values, as zeros",
                "abs (float32): wrong values, at NaN, infinity or the sign of zero",
                "abs (float32): wrong values, with the wrong sign",
                "abs (qasymm8): wrong values",
            ],
        )

    def test_a_frequent_cause_hides_no_other_failure(self):
        failure = runs.untroubled().failures[0]
        noisy = [replace(failure, id=f"{i}", op=f"op{i}", cause="clamped") for i in range(30)]
        report = report_of([*noisy, replace(failure, id="rare", dtype="qasymm8")])
        self.assertEqual(report.groups[1].leader.id, "rare")


class PictureTest(parameterized.TestCase):
    @parameterized.parameters("NHWC", "NCHW")
    def test_a_border_looks_like_one(self, layout):
        wrong = np.ones((2, 3, 4, 5), bool)
        wrong[:, 1:-1, 1:-1] = False
        picture = picture_of(wrong.transpose(["NHWC".index(name) for name in layout]), layout)
        self.assertEqual((picture.plane, picture.rows), ("H by W", ("9999", "9009", "9999")))

    def test_one_element_in_millions_shows(self):
        wrong = np.zeros((1500, 2001), bool)
        wrong[-1, 0] = True
        picture = picture_of(wrong, None)
        self.assertEqual(picture.rows, ("0" * 32,) * 15 + ("1" + "0" * 31,))

    @parameterized.parameters(((),), ((1,),), ((45,),), ((1, 1, 3),), ((19, 70, 2),))
    def test_all_wrong_is_solid_at_any_shape(self, shape):
        picture = picture_of(np.ones(shape, bool), None)
        self.assertEqual(tuple(size for _, size, _ in picture.axes), shape)
        digits = "".join([*picture.rows, *(strip for _, _, strip in picture.axes)])
        self.assertEqual(digits.strip("9"), "")


if __name__ == "__main__":
    absltest.main()
