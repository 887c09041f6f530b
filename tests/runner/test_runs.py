"""The folder of a run: breaking off and resuming, shards, known failures and diff."""

import json
import os
import shutil
import signal
from dataclasses import replace
from xml.etree import ElementTree

import psutil
from absl.testing import absltest, parameterized

import jaxval
from jaxval.runner.journal import Journal
from tests import runs, support, troubled_kernels

RUN = (*runs.RUN, "--workers", 1)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class ResumeTest(support.TestCase):
    @parameterized.parameters(signal.SIGINT, signal.SIGKILL)
    def test_a_stopped_run_leaves_no_worker_and_resumes_to_the_same_results(self, stop):
        out, gate = self.folder() / "out", self.folder() / "gate"
        gate.touch()
        _, trouble = troubled_kernels.victims("gate")
        with runs.started(
            "-m", "jaxval", *RUN, "--out", out, TROUBLE=trouble, GATE=str(gate)
        ) as run:
            runs.wait_until(gate.with_suffix(".reached").exists)
            runs.wait_until(lambda: (out / "results.jsonl").stat().st_size)
            status, output = runs.in_process(*RUN, "--out", out, "--resume")
            self.assertEqual((status, "another run is writing" in output), (2, True))
            children = psutil.Process(run.pid).children(recursive=True)
            self.assertNotEmpty(children)
            (os.killpg if stop == signal.SIGINT else os.kill)(run.pid, stop)
            runs.wait_until(lambda: all(map(runs.is_gone, children)))
            output = run.communicate()[0]
        if stop == signal.SIGINT:
            self.assertEqual(run.returncode, 130)
            self.assertEndsWith(output, "add --resume to finish\n")
        with (out / "results.jsonl").open("a") as journal:
            journal.write('{"id": "abs/float32/torn')
        partial = jaxval.Report.load(out)
        self.assertBetween(len(partial.results), 1, len(runs.untroubled().results) - 1)
        self.assertIn("INCOMPLETE", runs.in_process("show", out)[1])

        status, output = runs.in_process(*RUN, "--out", out, "--resume")
        self.assertEqual(status, 1)
        self.assertEqual(runs.journal(out), runs.by_id(runs.untroubled().results))
        self.assertIn(runs.untroubled().summary.last_line, output)

    def test_another_run_is_refused_and_changes_nothing(self):
        folder = self.folder()
        source, out = folder / "mine.py", folder / "out"
        source.write_text("from numpy import fabs\ndef kernel(x): return fabs(x)\n")
        run = ("run", *troubled_kernels.SELECTION, "--kernel", f"{source}:kernel", "--out", out)
        self.assertEqual(runs.in_process(*run, "--resume", "--workers", 1)[0], 0)
        before = contents(out)
        self.assertIn("--resume", runs.in_process(*run)[1])
        source.write_text(source.read_text() + "# edited\n")
        status, output = runs.in_process(
            *run, "--resume", "--seed", 1, "--workers", 1, XLA_FLAGS=" "
        )
        self.assertEqual(status, 2)
        for words in ("seed: 0 -> 1", "kernel_source: ", "flags.XLA_FLAGS: "):
            self.assertIn(words, output)
        self.assertEqual(contents(out), before)

    def test_a_folder_of_other_files_is_never_written_to(self):
        out = self.folder()
        (out / "thesis.tex").write_text("mine")
        for resume in ((), ("--resume",)):
            self.assertEqual(runs.in_process(*RUN, "--out", out, *resume)[0], 2)
        self.assertEqual(os.listdir(out), ["thesis.tex"])

    def test_a_write_that_fails_midway_is_told_and_can_be_resumed(self):
        out = self.folder() / "out"
        limited = (
            "import resource, jaxval.cli\n"
            "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))\njaxval.cli.main()"
        )
        done = support.python("-B", "-c", limited, *RUN, "--out", out)
        self.assertEqual(done.returncode, 2)
        self.assertRegex(
            done.stderr, r"^jaxval: error: cannot write .*results.jsonl: File too large"
        )
        runs.in_process(*RUN, "--out", out, "--resume")
        self.assertEqual(runs.journal(out), runs.by_id(runs.untroubled().results))

    @absltest.skipUnless(os.path.exists("/dev/full"), "needs /dev/full")
    def test_a_full_disk_is_named(self):
        report = runs.untroubled()
        with (
            self.assertRaisesRegex(jaxval.UsageError, "results.jsonl.*The disk is full"),
            Journal(self.folder(), report.header) as journal,
            open("/dev/full", "wb") as full,
        ):
            os.dup2(full.fileno(), journal._file.fileno())
            journal.add(report.results[0])


class ShardTest(support.TestCase):
    def test_shards_merge_into_the_whole_run_and_nothing_less_does(self):
        folder = self.folder()
        shards = [folder / name for name in "123"]
        for shard in shards:
            runs.in_process(*RUN, "--shard", f"{shard.name}/3", "--out", shard)
            self.assertNotEmpty(runs.journal(shard))
        reseeded, short = (shutil.copytree(shards[2], folder / name) for name in ("seed", "short"))
        header = json.loads((reseeded / "run.json").read_text())
        (reseeded / "run.json").write_text(json.dumps(header | {"seed": 5}))
        os.truncate(short / "results.jsonl", 1000)
        for last, words in (
            ([], "shards 1 to 3"),
            ([shards[1]], "1/3, 2/3, 2/3"),
            ([reseeded], "seed: 0 -> 5"),
            ([short], "--resume"),
        ):
            status, output = runs.in_process("merge", *shards[:2], *last, "--out", folder / "all")
            self.assertEqual(status, 2)
            self.assertIn(words, output)

        status, output = runs.in_process("merge", *shards, "--out", folder / "all")
        self.assertEqual(status, 1)
        self.assertEqual(runs.journal(folder / "all"), runs.by_id(runs.untroubled().results))
        for kept in ("failures", "reproducers"):
            self.assertLen(os.listdir(folder / "all" / kept), len(runs.untroubled().groups))
        self.assertIn(f"jaxval replay {folder / 'all'}", output)

    @parameterized.parameters("0/2", "3/2", "1/0", "2", "a/b")
    def test_a_bad_shard_is_refused(self, shard):
        status, output = runs.in_process(*RUN, "--shard", shard)
        self.assertEqual(status, 2)
        self.assertIn("shard", output)


class KnownFailureTest(support.TestCase):
    def test_listed_failures_keep_a_run_green_and_stale_entries_are_flagged(self):
        folder = self.folder()
        failures = runs.untroubled().failures
        lines = {f"{r.case.program.id}  long vectors" for r in failures}
        lines |= {"abs/float32/1 fixed long ago", "conv3d/* another run's"}
        (folder / "known.txt").write_text("\n".join(lines))
        status, output = runs.in_process(
            *RUN, "--known", folder / "known.txt", "--out", folder / "out"
        )
        self.assertEqual(status, 0)
        known = [r["id"] for r in runs.journal(folder / "out") if r["status"] == "known"]
        self.assertCountEqual(known, [result.id for result in failures])
        self.assertEqual(
            [line for line in output.splitlines() if "no longer" in line],
            ["known failure no longer fails: abs/float32/1 (fixed long ago)"],
        )
        self.assertIn("matches the known failure conv3d/*", output)
        self.assertEmpty(ElementTree.parse(folder / "out" / "junit.xml").findall(".//failure"))

    def test_an_unlisted_failure_still_fails(self):
        first, *others = runs.untroubled().failures
        report = jaxval.check(
            "abs",
            troubled_kernels.wrong,
            dtypes="float32",
            shapes=troubled_kernels.SHAPES,
            known={first.id: "why"},
        )
        self.assertEqual(report.failures, others)

    def test_listing_everything_does_not_make_a_report_ok(self):
        report = jaxval.check(
            "abs", lambda x: 1 / 0, dtypes="float32", arrays="numpy", known={"*": "all"}
        )
        self.assertEmpty(report.failures)
        self.assertFalse(report.ok)


class DiffTest(support.TestCase):
    def saved(self, results, **header):
        folder = self.folder()
        jaxval.Report(runs.untroubled().header | header, results, lambda failure: None).save(folder)
        return folder

    def test_a_run_equals_itself(self):
        folder = self.saved(runs.untroubled().results)
        status, output = runs.in_process("diff", folder, folder)
        self.assertEqual(status, 0)
        self.assertIn("0 new failures, 0 fixed, 0 bits changed", output)

    def test_each_kind_of_change_is_listed(self):
        report = runs.untroubled()
        broken, moved, dropped, lost = [r for r in report.results if r.status == "pass"][:4]
        fixed = report.failures[0]
        changes = {
            broken.id: replace(broken, status="error", reason="crash"),
            moved.id: replace(moved, digest="0"),
            dropped.id: replace(dropped, status="unsupported"),
            fixed.id: replace(fixed, status="pass", digest="0"),
        }
        later = [changes.get(r.id, r) for r in report.results if r is not lost]
        versions = report.header["versions"] | {"numpy": "9"}
        status, output = runs.in_process(
            "diff", self.saved(report.results), self.saved(later, versions=versions)
        )
        self.assertEqual(status, 1)
        for words in (
            f"new failures (1):\n  {broken.id}\n    pass -> error: crash",
            f"fixed (1):\n  {fixed.id}\n",
            "no longer judged (2):",
            f"  {dropped.id}\n    pass -> unsupported\n",
            f"  {lost.id}\n    pass -> missing\n",
            f"bits changed within bounds (1):\n  {moved.id}\n",
            "only in A: 1 case",
            "B is incomplete",
            " -> 9\n",
        ):
            self.assertIn(words, output)

    def test_a_case_that_is_no_longer_judged_or_that_only_b_fails_is_a_regression(self):
        results = runs.untroubled().results
        first = next(result for result in results if result.ok)
        others = [result for result in results if result is not first]
        for before, after in (
            (results, others),
            (results, [*others, replace(first, status="unsupported")]),
            (others, [*others, replace(first, status="fail")]),
        ):
            folders = (self.saved(each, cases=len(each)) for each in (before, after))
            self.assertEqual(runs.in_process("diff", *folders)[0], 1)

    def test_two_runs_that_judged_nothing_do_not_agree(self):
        folder = self.saved([replace(r, status="unsupported") for r in runs.untroubled().results])
        self.assertEqual(runs.in_process("diff", folder, folder)[0], 2)

    def test_bits_are_not_compared_across_seeds(self):
        other = jaxval.check(
            "abs", troubled_kernels.wrong, dtypes="float32", shapes=troubled_kernels.SHAPES, seed=1
        )
        _, output = runs.in_process(
            "diff", *map(self.saved, (runs.untroubled().results, other.results))
        )
        self.assertIn("the seeds differ", output)
        self.assertIn(" 0 bits changed", output)

    def test_runs_with_nothing_in_common_are_refused(self):
        results = runs.untroubled().results
        status, output = runs.in_process("diff", self.saved(results[:3]), self.saved(results[3:]))
        self.assertEqual(status, 2)
        self.assertIn("no case in common", output)


if __name__ == "__main__":
    absltest.main()
