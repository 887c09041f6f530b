"""`jaxval export --header`: the checker agrees with `judge`, and the header holds what it says."""

import ctypes
import re
import shutil
import subprocess

import numpy as np
from absl.testing import absltest, parameterized

from jaxval import UsageError, catalog, compare, quant
from jaxval.bounds.enclosure import around
from jaxval.bounds.model import Model
from jaxval.cases.saved import portable
from jaxval.core.quantized import values_of
from jaxval.outside import calls
from jaxval.outside.export import export_header
from jaxval.outside.header import constants, rescaling
from jaxval.outside.header.selection import Room
from jaxval.outside.judging import Judging
from jaxval.outside.manifest import Manifest
from jaxval.runner.plan import make_plan
from jaxval.runner.settings import Settings
from jaxval.targets.interface import Interface
from tests.outside.device import RIGHT, STRICT, UNJUDGED, WRONG, Device
from tests.outside.test_outside import EXAMPLE, FolderTest, command

CONVOLUTION = EXAMPLE.with_name("conv2d_self_test.c")
# It runs the example as it is, and leaves each output for `judge`.
RECORDING = """
#define main example
#include "conv2d_self_test.c"
#undef main
static jaxval_arena recorded;
static void record(const jaxval_case *c, const jaxval_result *result) {
    char path[64];
    int is_declined = result->status == JAXVAL_DECLINED;
    sprintf(path, "%05d_out.%s", (int)(c - jaxval_cases), is_declined ? "unsupported" : "bin");
    FILE *file = fopen(path, "wb");
    fwrite(recorded.bytes + JAXVAL_GUARD, 1, c->outputs[0].size, file);
    fclose(file);
}
int main(void) {
    jaxval_summary summary;
    jaxval_self_test(kernel, record, &recorded, &summary);
    return example();
}
"""
ODD_TEXT = 'a"b\\n??/ */ /* %s \n\t@CASES@ NAME é1\\'
needs_cc = absltest.skipUnless(shutil.which("cc"), "needs a C compiler")


def times(integers, rescale):
    """LiteRT's MultiplyByQuantizedMultiplier, in Python's integers."""
    (multiplier,), (shift,) = (each.tolist() for each in rescale)
    left, right = max(shift, 0), max(-shift, 0)
    high = (np.array(integers, object) * 2**left * multiplier + 2**30) // 2**31
    return np.sign(high) * ((abs(high) + 2**right // 2) // 2**right)


class HeaderTest(FolderTest):
    def export(self, ops, dtypes, flash=2**15, **settings):
        settings = Settings(ops=ops, dtypes=dtypes, **settings)
        return export_header(self.folder, settings, Room(flash, 2**14))

    def refusal(self, *words):
        with self.assertRaises(UsageError) as caught:
            command("export", self.folder, "--op", "abs", *words)
        self.assertFalse(self.folder.exists())
        return str(caught.exception)


@needs_cc
class ExampleTest(HeaderTest):
    def run_example(self, *flags):
        """What it prints, its exit status, and a folder of its outputs."""
        outputs = self.root / "".join(["outputs", *flags])
        source, program = self.root / "main.c", self.root / "main"
        outputs.mkdir()
        source.write_text(RECORDING)
        includes = "-I", self.folder, "-I", CONVOLUTION.parent
        subprocess.run(
            ["cc", "-std=c99", *STRICT, *flags, *includes, source, "-o", program], check=True
        )
        done = subprocess.run([program], cwd=outputs, capture_output=True, text=True)
        return done.stdout, done.returncode, outputs

    def export_convolution(self, *words):
        selection = "--op", "conv2d", "--dtype", "int8", "--layout", "NHWC", "--flash", "48K"
        opt_in = "--opt-in", "always_per_channel"
        return command("export", self.folder, "--header", *selection, *opt_in, *words).output

    def test_faults_fail_as_they_do_in_judge(self):
        self.export_convolution()
        for flags in ([], ["-DTRUNCATE"], ["-DONE_MULTIPLIER"], ["-DPAD_WITH_0"]):
            printed, status, outputs = self.run_example(*flags)
            results = list(Judging(self.folder, Model(), outputs).results())
            judged = {r.id: str(r.mismatch.wrong) for r in results if r.failed}
            self.assertEqual(dict(re.findall(r"(\S+): wrong values: (\d+)", printed)), judged)
            self.assertIn(f"\n{sum(r.ok for r in results)} passed", printed)
            self.assertEqual(status, WRONG if flags else RIGHT)
        self.assertIn("stray write", self.run_example("-DOVERRUN")[0])

    @parameterized.parameters(("litert", RIGHT), ("acl-2023", RIGHT), ("acl", WRONG))
    def test_a_pinned_arithmetic_allows_one_code(self, arithmetic, verdict):
        self.export_convolution("--pin", f"arithmetic={arithmetic}")
        self.assertEqual(self.run_example()[1], verdict)

    def test_it_is_cpp_and_keeps_to_its_flash_with_no_library(self):
        said = self.export_convolution()
        stated = int(re.search(r"at most ([\d,]+) bytes", said)[1].replace(",", ""))
        self.assertBetween(stated, 47 * 1024, 48 * 1024)
        source, compiled = self.root / "bare.c", self.root / "bare.o"
        source.write_text(
            '#include "jaxval_cases.h"\n'
            "const char *test(jaxval_kernel k, jaxval_arena *a, jaxval_summary *s) {\n"
            "    jaxval_self_test(k, NULL, a, s);\n    return JAXVAL_LEFT_OUT;\n}\n"
        )
        options = [*STRICT, "-Wconversion", "-I", self.folder, "-c", source, "-o", compiled]
        if shutil.which("c++"):
            subprocess.run(["c++", "-x", "c++", "-std=c++11", *options], check=True)
        bare = "-std=c99", "-m32", "-Os", "-ffreestanding", "-fno-pic", "-fno-stack-protector"
        if subprocess.run(
            ["cc", *bare[:2], "-E", "-x", "c", "/dev/null"], capture_output=True
        ).returncode:
            self.skipTest("needs a compiler for 32 bits")
        subprocess.run(["cc", *bare, *options], check=True)
        symbols = subprocess.check_output(["nm", "-S", compiled], text=True).splitlines()
        self.assertEqual({line.split()[-2].lower() for line in symbols}, {"r", "t"})
        sizes = [int(line.split()[1], 16) for line in symbols if line.split()[2] == "r"]
        self.assertBetween(sum(sizes), 0.95 * stated, stated)


@needs_cc
class AgreementTest(HeaderTest):
    @parameterized.parameters(
        (("reduce_sum",), ("float32", "float16", "int32"), Model()),
        (("mul",), ("bfloat16", "uint8"), Model(subnormals="keep")),
        (("less", "max_pool_with_indices"), ("float32",), Model()),
        (("cast",), ("float32",), Model()),
        (("argmax",), ("bfloat16",), Model(allow=("any-ties",))),
    )
    def test_each_element_gets_the_verdict_of_judge(self, ops, dtypes, model):
        self.export(ops, dtypes, 2**14 * len(dtypes), model=model, opt_in=("empty",))
        device = Device(self.folder)
        verdicts = list(device.verdicts(model, np.random.default_rng(0)))
        self.assertEmpty([each for each in verdicts if each[1] != each[2]])
        self.assertBetween(np.mean([count > 0 for _, (count, _), _ in verdicts]), 0.2, 0.9)
        for number, (entry, call) in enumerate(device.cases):
            self.assertEqual(device.library.id(number).decode(), entry.case.id)
            for i, data in enumerate(portable(x).tobytes() for x in call.inputs):
                self.assertEqual(ctypes.string_at(device.library.input(number, i), len(data)), data)

    def test_too_few_answers_are_not_ok(self):
        self.export(("neg",), ("float32", "int32"))
        device = Device(self.folder)

        def verdict(takes):
            def kernel(number):
                entry, call = device.cases[number]
                return (-call.inputs[0]).tobytes() if takes(entry.case) else None

            return device.self_test(kernel)[0]

        first = device.cases[0][0].case
        self.assertEqual(verdict(lambda case: True), RIGHT)
        self.assertEqual(verdict(lambda case: case.program != first.program), RIGHT)
        self.assertEqual(verdict(lambda case: False), UNJUDGED)
        self.assertEqual(verdict(lambda case: case.program.dtype == "int32"), UNJUDGED)
        self.assertEqual(verdict(lambda case: case.fill.name != "normal"), WRONG)
        self.assertEqual(device.self_test(lambda number: b"")[0], WRONG)

    def test_an_output_of_one_element_takes_every_case(self):
        self.export(("reduce_max",), ("int32",), 2**13, shapes=(((9,),),), pins={"axes": (0,)})
        device = Device(self.folder)
        answers = [call.inputs[0].max().tobytes() for _, call in device.cases]
        self.assertEqual(device.self_test(answers.__getitem__)[0], RIGHT)
        flags = [entry.attrs["keepdims"] for entry, _ in device.cases]
        self.assertEqual(device.self_test(lambda i: answers[i] if flags[i] else None)[0], UNJUDGED)

    def test_text_stays_text(self):
        def reference(x, *, mode=ODD_TEXT, int=(None, -(2**31), 7.0), far=np.inf):
            return -np.float64(x)

        def bound(call, model):
            return around(reference(call.inputs[0]), 0.0)

        operator = catalog.Operator(name=ODD_TEXT, reference=reference, bound=bound)
        self.export((operator,), ("float32",), 2**12)
        long = constants.text(ODD_TEXT * 200)
        source, program = self.root / "main.c", self.root / "main"
        source.write_text(f"""
            #include <stdio.h>
            #include "jaxval_cases.h"
            {long.needs[long.source].source}
            int main(void) {{
                const jaxval_case *c = jaxval_cases;
                printf("%s|%s|%s|", c->op, jaxval_find(c, "mode")->text, {long.source});
                printf("%d %d ", jaxval_int(c, "int", 0) == JAXVAL_NONE, jaxval_int(c, "int", 2));
                printf("%f %s", jaxval_find(c, "far")->reals[0], JAXVAL_LEFT_OUT);
            }}""")
        subprocess.run(
            ["cc", "-std=c99", *STRICT, "-I", self.folder, source, "-o", program], check=True
        )
        printed = subprocess.check_output([program]).decode()
        self.assertStartsWith(printed, f"{ODD_TEXT}|{ODD_TEXT}|{ODD_TEXT * 200}|1 7 inf ")
        self.assertIn("do not fit in --flash", printed)


class RescalingTest(HeaderTest):
    def test_a_multiplier_is_split_as_quant_does(self):
        reals = np.append(2.0 ** np.linspace(-32, 29.9, 999), [0.3, 1 - 2.0**-40])
        np.testing.assert_array_equal(rescaling.split(reals), quant.split_multiplier(reals))
        np.testing.assert_array_equal(
            rescaling.split([2.0**-33, 2.0**40]), [[0, 2**31 - 1], [0, 30]]
        )

    @parameterized.parameters(
        *((name, None) for name in ("sub", "mul", "reduce_mean", "requantize")),
        *((name, "litert") for name in ("add", "reduce_mean")),
    )
    def test_a_kernel_that_uses_the_integers_passes(self, name, arithmetic):
        pins = {"arithmetic": arithmetic} if arithmetic else {}
        settings = Settings(ops=(name,), dtypes=("int8",), pins=pins)
        operator = catalog.lookup(name)
        plan = make_plan(settings, {name: Interface(frozenset(operator.attribute_names), "numpy")})
        cases = [case for case in plan.cases() if case.program.elements < 200][::2]
        self.assertGreater(len(cases), 10)
        for case in cases:
            call = calls.call_of(operator, case)
            (spec,) = operator.output_specs(call)
            found = rescaling.rescaling(operator, call, spec)
            x, *y = (np.int64(values_of(each)) - each.qinfo.zero_point for each in call.inputs)
            if name in ("add", "sub"):
                x, y = (
                    times(v << found.left_shift, found.inputs[i]) for i, v in enumerate([x, *y])
                )
                total = x + y if name == "add" else x - y
            elif name == "reduce_mean":
                total = x.sum(call.attrs["axes"])
            else:
                total = x * y[0] if y else x
            steps = np.array(times(np.ravel(total), found.output), float).reshape(spec.shape)
            codes = np.clip(
                steps + spec.qinfo.zero_point, *rescaling.clamp_codes(operator, call, spec)
            )
            result = compare(name, np.asarray(codes, spec.storage), *call.inputs, **call.attrs)
            self.assertFalse(result.failed, f"{case.id}: {result}")


class LimitsTest(HeaderTest):
    def test_it_says_what_is_left_out(self):
        words = "--op", "abs", "--dtype", "float32", "--subnormals", "keep"
        said = command("export", self.folder, "--header", *words, "--flash=8K", "--ram=1K").output
        manifest = Manifest.load(self.folder)
        counts = re.findall(r"left out: (\d+) of (\d+) cases: .*(--flash|--ram)", said)
        self.assertCountEqual([option for *_, option in counts], ["--flash", "--ram"])
        self.assertEqual(sum(int(c[0]) for c in counts) + len(manifest.entries), int(counts[0][1]))
        self.assertIn("do not fit in --flash", " ".join(manifest.left_out))
        self.assertEndsWith(said, " --subnormals=keep\n")

    def test_it_says_where_judge_would_do_more(self):
        shapes = (((3, 3),), ((4, 600),))
        pins = {"mixed_precision": False, "axes": (1,)}
        left_out = self.export(
            ("reduce_sum",), ("float16",), 2**17, shapes=shapes, pins=pins
        ).left_out
        self.assertIn("the second judge", left_out[-1])

    def test_a_bound_that_nonsense_would_pass_is_refused(self):
        def bound(call, model):
            return around(np.float64(call.inputs[0]), 1e9)

        vague = catalog.Operator(name="vague", reference=lambda x: np.float64(x), bound=bound)
        with self.assertRaisesRegex(UsageError, "(?s)could not show.*too wide"):
            self.export((vague,), ("float32",), 2**12)

    @parameterized.parameters(
        (["--header", "--flash", "17M"], "--flash must be from 1 to 16M"),
        (["--header", "--ram", "0"], "--ram must be from 1 to 16M"),
        (["--header", "--flash", "lots"], "--flash takes a size"),
        (["--header", "--flash", "600"], "do not fit in --flash"),
        (["--header", "--shape", "3000x3000"], "exceed --ram"),
        (["--flash", "8K"], "only with --header"),
        (["--allow", "fast-math"], "only with --header"),
    )
    def test_refusals_write_nothing(self, words, message):
        self.assertIn(message, self.refusal("--dtype", "float32", *words))


if __name__ == "__main__":
    absltest.main()
