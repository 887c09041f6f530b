"""`jaxval export`, `jaxval judge`, and the readers of the files that users bring."""

import io
import json
import random
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from absl.testing import absltest, parameterized
from typer.testing import CliRunner

import jaxval
from jaxval import UsageError, reference
from jaxval.bounds.model import Model
from jaxval.cases.saved import FORMAT, SavedCase
from jaxval.cli.app import app
from jaxval.core.dtypes import element_type
from jaxval.core.quantized import values_of
from jaxval.outside.judging import Judging
from jaxval.outside.manifest import Manifest
from jaxval.runner.replay import replay_case

EXAMPLE = Path(__file__).parents[2] / "examples" / "c" / "reduce_mean.c"
FUZZ_ROUNDS = 200
ODD_VALUES = (None, -1, 10**30, 1.5, "", "x", "\0", [], [[]], ["x"], {}, {"scale": 0}, True)


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def npy_bytes(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def damaged(data, rng):
    """`data` cut short, or with a few of its bytes changed."""
    if rng.random() < 0.2:
        return data[: rng.randrange(len(data))]
    changed = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        changed[rng.randrange(len(data))] = rng.choice([rng.randrange(256), *b"09-(),'"])
    return bytes(changed)


def mutated(value, rng):
    """JSON with one entry, at any depth, dropped or replaced."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = mutated(value[key], rng)
    return copy


class FolderTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.root = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.folder = self.root / "cases"


class RoundTripTest(FolderTest):
    @absltest.skipUnless(shutil.which("cc"), "needs a C compiler")
    def test_c_example(self):
        dtypes = "float32,bfloat16,qasymm8"
        command("export", self.folder, "--op", "reduce_mean", "--dtype", dtypes)
        # One case in seven keeps every dtype and most shapes.
        manifest, lines = self.folder / "manifest.json", self.folder / "cases.txt"
        data = json.loads(manifest.read_text())
        kept = data["cases"][::7]
        manifest.write_text(json.dumps(data | {"cases": kept, "count": len(kept)}))
        lines.write_text("".join(lines.read_text().splitlines(keepends=True)[::7]))
        for flags, words in (
            ([], "verdict: right"),
            (["-DOVERRUN"], "wrote after its output"),
            (["-DTRUNCATE"], "likely cause: truncation"),
        ):
            program, out = self.root / "kernel", self.root / "".join(["out", *flags])
            subprocess.run(["cc", "-O1", *flags, EXAMPLE, "-lm", "-o", program], check=True)
            subprocess.run([program], cwd=self.folder, check=True)
            judged = command("judge", self.folder, "--out", out)
            self.assertEqual(judged.exit_code, len(flags), judged.output)
            self.assertIn(words, judged.output)
        saved = SavedCase.load(next((out / "failures").iterdir()))
        self.assertTrue(replay_case(saved, None).failed)
        self.assertFalse(jaxval.Report.load(out).ok)

    @parameterized.parameters(
        ("max_pool_with_indices", "qasymm8_signed"), ("concatenate", "bfloat16"), ("less", "int32")
    )
    def test_the_reference_passes(self, op, dtype):
        command("export", self.folder, "--op", op, "--dtype", dtype)
        manifest = Manifest.load(self.folder)
        for entry in manifest.entries.values():
            call = manifest.call(entry)
            outputs = getattr(reference, op)(*call.inputs, **call.attrs)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            for name, y, spec in zip(entry.outputs, outputs, entry.operator.output_specs(call)):
                np.save(self.folder / name, values_of(y).astype(element_type(spec.dtype).storage))
        judged = command("judge", self.folder)
        self.assertEqual(judged.exit_code, 0, judged.output)

    def test_each_line_has_the_id_and_the_number_of_groups(self):
        selection = "--op conv2d --dtype int8 --pin groups=None --shape 1x5x5x3,3x3x1x6"
        command("export", self.folder, *selection.split(), "--attribute", "none")
        lines = (self.folder / "cases.txt").read_text().splitlines()
        cases = [dict(word.split("=", 1) for word in line.split()) for line in lines]
        self.assertEqual([case["id"] for case in cases], list(Manifest.load(self.folder).entries))
        self.assertEqual({case["groups"] for case in cases}, {"3"})

    def test_known_failures_are_excused_and_fixed_ones_flagged(self):
        command("export", self.folder, "--op", "neg", "--dtype", "float32", "--shape", "2x3x5x7")
        manifest = Manifest.load(self.folder)
        wrong, missing, fixed, *_ = list(manifest.entries)[::-1]
        for name, entry in manifest.entries.items():
            (x,) = manifest.call(entry).inputs
            if name != missing:
                np.save(self.folder / entry.outputs[0], x if name == wrong else -x)
        known, out = self.root / "known.txt", self.root / "out"
        known.write_text("".join(f"{name}  not yet\n" for name in (wrong, missing, fixed)))
        self.assertEqual(command("judge", self.folder).exit_code, 1)
        judged = command("judge", self.folder, "--known", known, "--out", out)
        self.assertEqual(judged.exit_code, 0, judged.output)
        self.assertNotIn("unusable", judged.output)
        self.assertIn("no longer fails", command("show", out).output)
        excused = [r.id for r in jaxval.Report.load(out).results if r.status == "known"]
        self.assertCountEqual(excused, [wrong, missing])

    def test_excusing_every_case_is_not_ok(self):
        command("export", self.folder, "--op", "neg", "--dtype", "float32", "--shape", "2x3")
        (self.root / "known.txt").write_text("neg  not written yet\n")
        judged = command("judge", self.folder, "--known", self.root / "known.txt")
        self.assertEqual(judged.exit_code, 2)
        self.assertNotIn("nothing but zeros", judged.output)

    def test_only_supported_attributes_vary(self):
        selection = "--op pool2d --dtype float16 --pin kind=max --attribute window,stride"
        command("export", self.folder, *selection.split())
        cases = json.loads((self.folder / "manifest.json").read_text())["cases"]
        varied = {n for n in cases[0]["attrs"] if len({str(c["attrs"][n]) for c in cases}) > 1}
        self.assertEqual(varied, {"window", "stride"})
        self.assertLen((self.folder / "cases.txt").read_text().splitlines(), len(cases))
        with self.assertRaisesRegex(UsageError, "not an empty folder"):
            command("export", self.folder, *selection.split())
        with self.assertRaisesRegex(UsageError, "Did you mean 'stride'"):
            command("export", self.root / "other", "--op", "pool2d", "--attribute", "strides")


class BroughtFilesTest(FolderTest):
    """On an export that is cut down to one case, with a right output."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.whole = Path(cls.enter_context(tempfile.TemporaryDirectory()))
        command("export", cls.whole, "--op", "neg", "--dtype", "float32", "--shape", "2x3x5x7")

    def setUp(self):
        super().setUp()
        self.data = json.loads((self.whole / "manifest.json").read_text())
        self.case = next(c for c in self.data["cases"] if c["id"].endswith("2x3x5x7/normal"))
        self.data |= {"cases": [self.case], "count": 1}
        self.input = self.folder / self.case["inputs"][0]["file"]
        self.output = self.folder / self.case["outputs"][0]["file"]
        for path in (self.input, self.output):
            path.parent.mkdir(parents=True)
        shutil.copy(self.whole / self.case["inputs"][0]["file"], self.input)
        self.right = -np.load(self.input)
        np.save(self.output, self.right)
        self.write_manifest()

    def write_manifest(self, data=None):
        (self.folder / "manifest.json").write_text(json.dumps(data or self.data))

    def result(self, outputs=None):
        (result,) = Judging(self.folder, Model(), outputs).results()
        return result

    @parameterized.parameters(
        (".bin", lambda y: y.tobytes(), "pass", ""),
        (".npy", lambda y: npy_bytes(np.asfortranarray(y.astype(">f4"))), "pass", ""),
        (".unsupported", lambda y: b"", "unsupported", ""),
        (".txt", lambda y: b"", "error", "missing output"),
        (".bin", lambda y: y.tobytes()[:-1], "fail", "truncated output"),
        (".bin", lambda y: y.tobytes() + b"\0", "fail", "oversized output"),
        (".npy", lambda y: npy_bytes(y)[:-4], "fail", "truncated output"),
        (".npy", lambda y: npy_bytes(y) + b"\0", "fail", "oversized output"),
        (".npy", lambda y: npy_bytes(y.T), "fail", "wrong shape"),
        (".npy", lambda y: npy_bytes(y.view(np.int32)), "fail", "wrong dtype"),
        (".npy", lambda y: npy_bytes(y.astype(object)), "fail", "unreadable output"),
        (".npy", lambda y: y.tobytes(), "fail", "unreadable output"),
        (".bin", lambda y: y.byteswap().tobytes(), "fail", "wrong values"),
    )
    def test_output_files(self, suffix, contents, status, reason):
        self.output.unlink()
        self.output.with_suffix(suffix).write_bytes(contents(self.right))
        result = self.result()
        self.assertEqual((result.status, result.reason), (status, reason))
        self.assertIn(self.output.stem * (status != "pass"), result.detail)

    def test_two_outputs_for_one_case(self):
        self.right.tofile(self.output.with_suffix(".bin"))
        self.assertEqual(self.result().reason, "ambiguous output")

    def test_outputs_elsewhere(self):
        self.output.rename(self.root / self.output.name)
        self.assertEqual(self.result(self.root).status, "pass")
        self.assertIn(
            self.output.name, command("judge", self.folder, "--out", self.root / "o").output
        )

    @parameterized.product(tensors=("inputs", "outputs"), way=("relative", "absolute", "link"))
    def test_no_path_leaves_the_folder(self, tensors, way):
        tensor = self.case[tensors][0]
        inside, outside = self.folder / tensor["file"], self.root / "outside.npy"
        inside.rename(outside)
        if way == "link":
            inside.symlink_to(outside)
        else:
            tensor["file"] = "../outside.npy" if way == "relative" else str(outside)
        self.write_manifest()
        with self.assertRaisesRegex(UsageError, "leads outside"):
            self.result()

    def test_an_overwritten_input_is_noticed(self):
        np.save(self.input, self.right)
        with self.assertRaisesRegex(UsageError, "have been changed"):
            self.result()

    @parameterized.parameters(({"format": 2}, "upgrade"), ({"count": 2}, "2 were exported"))
    def test_refused_manifests(self, changes, words):
        self.write_manifest(self.data | changes)
        with self.assertRaisesRegex(UsageError, words):
            self.result()

    def test_a_manifest_from_a_windows_editor(self):
        text = json.dumps(self.data, indent=2)
        (self.folder / "manifest.json").write_text(text, "utf-8-sig", newline="\r\n")
        self.assertEqual(self.result().status, "pass")

    def test_fuzzed_manifests_and_outputs(self):
        rng, refused = random.Random(0), 0
        for _ in range(FUZZ_ROUNDS):
            self.write_manifest(self.data | {"cases": [mutated(self.case, rng)]})
            try:
                self.assertIn(self.result().status, ("pass", "error"))
            except UsageError:
                refused += 1
        self.assertGreater(refused, FUZZ_ROUNDS / 3)
        self.write_manifest()
        data = npy_bytes(self.right)
        for _ in range(FUZZ_ROUNDS):
            self.output.write_bytes(damaged(data[:128], rng) + data[128:])
            if self.result().status == "pass":
                np.testing.assert_array_equal(np.load(self.output), self.right)


class SavedCaseTest(FolderTest):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        report = jaxval.check("neg", lambda x: x.values, dtypes=["qasymm8"], arrays="numpy")
        cls.saved = report.shrunk(report.groups[0].leader)

    def setUp(self):
        super().setUp()
        self.path = self.root / "case.npz"
        self.saved.save(self.path)
        with zipfile.ZipFile(self.path) as archive:
            self.members = {name: archive.read(name) for name in archive.namelist()}
        self.header = json.loads(np.load(self.path)["header"].tobytes())

    def rewrite(self, header=None, compression=zipfile.ZIP_STORED, **members):
        members["header"] = npy_bytes(
            np.frombuffer(json.dumps(header or self.header).encode(), "u1")
        )
        with zipfile.ZipFile(self.path, "w", compression, compresslevel=1) as archive:
            for name, data in (self.members | {f"{n}.npy": d for n, d in members.items()}).items():
                archive.writestr(name, data)

    def assert_refused(self, words):
        with self.assertRaisesRegex(UsageError, words):
            SavedCase.load(self.path)

    def test_refusals(self):
        self.rewrite(compression=zipfile.ZIP_DEFLATED)
        self.assertEqual(SavedCase.load(self.path).result, self.saved.result)
        self.path.write_bytes(self.path.read_bytes()[:-30])
        self.assert_refused("truncated")
        self.rewrite(self.header | {"format": FORMAT + 1})
        self.assert_refused(f"format version {FORMAT + 1}")
        self.rewrite(compression=zipfile.ZIP_DEFLATED, input0=bytes(2**26 + 2**20))
        self.assert_refused("would unpack to")
        self.rewrite(
            input0=npy_bytes(np.zeros(7, "u1")).replace(b"7,), }" + b" " * 9, b"7000000000,), }")
        )
        self.assert_refused("input0 is truncated")
        self.rewrite(input0=npy_bytes(np.array([print])))
        self.assert_refused("not plain numbers")
        with self.path.open("wb") as file:
            file.truncate(2**32 + 1)
        self.assert_refused("oversized")

    def test_fuzz(self):
        rng, data, refused = random.Random(0), self.path.read_bytes(), 0
        for turn in range(2 * FUZZ_ROUNDS):
            if turn % 2:
                self.path.write_bytes(damaged(data, rng))
            else:
                self.rewrite(mutated(self.header, rng))
            try:
                saved = SavedCase.load(self.path)
                if saved.kernel:
                    self.assertIn("\n", str(replay_case(saved, None)))
            except UsageError:
                refused += 1
        self.assertGreater(refused, FUZZ_ROUNDS / 2)


if __name__ == "__main__":
    absltest.main()
