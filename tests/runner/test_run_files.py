"""Known failures and saved runs, as people save them and as accidents leave them."""

import contextlib
import copy
import json
import os
from dataclasses import replace

import hypothesis
from absl.testing import absltest, parameterized
from hypothesis import strategies as st

import jaxval
from jaxval.report.diff import Diff
from jaxval.runner.known import KnownFailure, KnownIndex, load_known
from jaxval.runner.stored import MergedRun, StoredRun
from tests import runs, support

CLEAN = "# format: 1\npool2d/*/*kind=max*  NaN is dropped\nexp/float16  # overflows é\n"
ENTRIES = (("pool2d/*/*kind=max*", "NaN is dropped"), ("exp/float16", "overflows é"))
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2)
    ),
    max_leaves=4,
)
fuzz = hypothesis.settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 150)),
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)


def places(value):
    """Every (container, key) in a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


class KnownFileTest(support.TestCase):
    def load(self, content):
        path = self.folder() / "known.txt"
        path.write_bytes(content)
        return load_known(path)

    @parameterized.parameters(
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \n\n\t"),
        CLEAN.replace("  ", "\t").rstrip(),
        CLEAN.replace("  ", ": "),
        CLEAN * 2,
    )
    def test_the_way_it_is_saved_does_not_matter(self, content):
        self.assertEqual(self.load(content.encode()), ENTRIES)

    @parameterized.named_parameters(
        ("no_reason", b"\nexp/float16 #\n", "line 2: exp/float16 needs a reason"),
        ("quoted", b'"exp/float16" slow', "line 1: .* can match no case id"),
        ("utf16", CLEAN.encode("utf-16"), "not UTF-8"),
        ("newer", b"# format: 2\n", "format version 2"),
        ("huge", b"a b\n" * 300_000, "over 1 MiB"),
    )
    def test_a_bad_file_is_refused_with_its_cause(self, content, words):
        with self.assertRaisesRegex(jaxval.UsageError, words):
            self.load(content)

    @parameterized.parameters(
        ("exp", True),
        ("EXP/Float16/", True),
        ("exp/float16/2x3/normal", True),
        ("*/normal", True),
        ("exp/float1?", True),
        ("ex", False),
        ("exp/float16/2", False),
        ("float16", False),
        ("[e]xp", False),
    )
    def test_a_pattern_covers_whole_parts_from_the_start(self, pattern, expected):
        index = KnownIndex([KnownFailure(pattern, "")])
        self.assertLen(index.matching("exp/float16/2x3/normal"), expected)

    @fuzz
    @hypothesis.given(st.binary() | st.text("ab*?[]!/\\ #:\n\0-").map(str.encode))
    def test_any_content_is_read_or_refused(self, content):
        with contextlib.suppress(jaxval.UsageError):
            for entry in self.load(content):
                self.assertNotEmpty(entry.reason)
                self.assertEqual(KnownIndex([entry]).matching(entry.pattern), [entry])


class SavedRunTest(support.TestCase):
    def setUp(self):
        super().setUp()
        report = runs.untroubled()
        self.results = [report.results[0], *report.failures[:2]]
        settings = report.header["settings"] | {"shard": [1, 1], "known": [["abs", "why"]]}
        self.header = report.header | {"format": 1, "cases": 3, "settings": settings}
        self.lines = "".join(json.dumps(result.to_json()) + "\n" for result in self.results)
        self.root = self.folder()

    def load(self, header, lines):
        (self.root / "run.json").write_bytes(header.encode())
        (self.root / "results.jsonl").write_bytes(lines.encode())
        return jaxval.Report.load(self.root)

    def test_an_editors_changes_do_not_matter(self):
        edited = "\ufeff" + self.lines.replace("\n", "\r\n\r\n").rstrip()
        self.assertEqual(
            self.load("\ufeff" + json.dumps(self.header), edited).results, self.results
        )

    def test_cut_anywhere_it_gives_the_whole_lines_and_is_not_ok(self):
        for end in range(0, len(self.lines) - 1, 7):
            report = self.load(json.dumps(self.header), self.lines[:end])
            self.assertEqual(report.results, self.results[: self.lines[: end + 1].count("\n")])
            self.assertStartsWith(report.summary.last_line, "INCOMPLETE")

    def test_damage_is_refused_with_its_cause(self):
        header = json.dumps(self.header)
        odd = json.dumps(replace(self.results[0], status="passed").to_json())
        for stored, words in (
            ((header[:50], self.lines), "run.json is damaged"),
            ((json.dumps(self.header | {"format": 5}), self.lines), "format version 5"),
            ((header, self.lines[:40] + "\n" + self.lines), "line 1 is damaged"),
            ((header, self.lines.replace("\n", "\r")), "line 1 is damaged"),
            ((header, odd + "\n"), "line 1 is damaged: unknown status"),
            ((header, self.lines * 2), "two results for"),
            ((header, "x" * 2**24), "over 16 MiB"),
            ((header, "[" * 10**5 + "\n"), "line 1 is damaged"),
        ):
            with self.subTest(words), self.assertRaisesRegex(jaxval.UsageError, words):
                self.load(*stored)

    @fuzz
    @hypothesis.given(st.randoms(use_true_random=True), JSON)
    def test_any_one_wrong_field_is_read_or_refused(self, random, value):
        header, records = copy.deepcopy(self.header), list(map(json.loads, self.lines.splitlines()))
        container, key = random.choice([*places(header), *places(records[1])])
        container[key] = value
        if random.random() < 0.2:
            del container[key]
        with contextlib.suppress(jaxval.UsageError):
            report = self.load(json.dumps(header), "".join(json.dumps(r) + "\n" for r in records))
            self.assertIn(report.summary.last_line, str(report))
            report.save(self.folder())
            stored = StoredRun(self.root)
            self.assertEqual(Diff(stored, stored).exit_status, 0)
            self.assertEqual(MergedRun([self.root]).header["cases"], 3)


if __name__ == "__main__":
    absltest.main()
