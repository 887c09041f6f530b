"""What jaxval 0.1.0 stored still opens whole."""

import json
import shutil

import numpy as np
from absl.testing import absltest

import jaxval
from jaxval.cases.saved import SavedCase
from jaxval.runner.replay import replay_case
from tests import runs, support

FILES = support.ROOT / "tests" / "data" / "format1"
KERNELS = FILES / "kernels.py"


class Format1Test(support.TestCase):
    def test_a_run_opens_with_every_field(self):
        stored = [
            json.loads(line) for line in (FILES / "run/results.jsonl").read_text().splitlines()
        ]
        report = jaxval.Report.load(FILES / "run")
        self.assertEqual(report.header["format"], 1)
        self.assertLen(report.results, len(stored))
        for old, result in zip(stored, report.results):
            new = result.to_json()
            new["case"] = {key: new["case"][key] for key in old["case"]}
            self.assertEqual({key: new[key] for key in old}, old)
        status, output = runs.in_process("show", FILES / "run")
        self.assertEqual(status, 1)
        self.assertIn("got -0, expected 0", output)

    def test_its_passes_are_still_grounds(self):
        report = jaxval.Report.load(FILES / "run")
        passes = [result for result in report.results if result.ok]
        self.assertTrue(jaxval.Report(report.header | {"cases": 1}, passes, lambda _: None).ok)

    def test_a_run_can_be_compared_with_a_new_one(self):
        out = self.folder() / "out"
        shapes = [each.case.program.shapes for each in jaxval.Report.load(FILES / "run").results]
        jaxval.check("abs", np.abs, dtypes="float32", shapes=shapes).save(out)
        status, output = runs.in_process("diff", FILES / "run", out)
        self.assertEqual(status, 0)
        self.assertIn("0 new failures, 2 fixed", output)

    def test_saved_cases_replay(self):
        (path,) = (FILES / "run/failures").iterdir()
        self.assertEqual(replay_case(SavedCase.load(path), f"{KERNELS}:absolute").status, "fail")
        saved = SavedCase.load(FILES / "function.npz")
        self.assertEqual(replay_case(saved, None).status, "fail")
        self.assertEqual(replay_case(saved, f"{KERNELS}:mended_extremes").status, "pass")

    def test_an_export_is_judged(self):
        folder = shutil.copytree(FILES / "export", self.folder() / "export")
        (folder / "outputs").mkdir(exist_ok=True)
        for case in json.loads((folder / "manifest.json").read_text())["cases"]:
            np.save(
                folder / case["outputs"][0]["file"], -np.load(folder / case["inputs"][0]["file"])
            )
        self.assertEqual(runs.in_process("judge", folder)[0], 0)

    def test_known_failures_apply(self):
        report = jaxval.check(
            "abs", f"{KERNELS}:absolute", dtypes="float32", known=FILES / "known.txt"
        )
        self.assertIn("known", {result.status for result in report.results})


if __name__ == "__main__":
    absltest.main()
