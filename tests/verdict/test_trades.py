"""A kernel that only rounds more than its spec is imprecise, and is ok under what it needs."""

import json
from functools import partial
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import Input
from tests import runs, support

BFLOAT16 = ml_dtypes.bfloat16


def wide(x):
    return x.astype(np.float32)


def split_k(a, b, partial_type=None):
    """Stores each of two partial sums in the inputs' type."""
    if b.ndim < 2:
        raise NotImplementedError
    halves = np.array_split(np.arange(a.shape[-1]), 2)
    parts = (wide(a[..., k]) @ wide(b[..., k, :]) for k in halves)
    return sum(wide(part.astype(partial_type or a.dtype)) for part in parts).astype(a.dtype)


def without_last_term(a, b):
    return split_k(np.where(np.arange(a.shape[-1]) == 40, 0, a).astype(a.dtype), b)


def product(a, b):
    return jnp.dot(a, b, precision="highest")


def on_truncated_operands(a, b):
    a, b = ((x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32) for x in (a, b))
    return a @ b


def through_exp2(x):
    return np.exp2(x * np.float32(np.log2(np.e)))


def in_14_bits(a, b):
    total = np.zeros((len(a), b.shape[1]))
    for k in range(0, len(b), 32):
        total = total + a[:, k : k + 32].astype(float) @ b[k : k + 32].astype(float)
        step = 2.0 ** (np.frexp(total)[1] - 14)
        total = np.trunc(total / step) * step
    return wide(total)


def float8_product(a, b):
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


def last_of_ties(x):
    return (x.shape[-1] - 1 - np.argmax(wide(x)[..., ::-1], -1)).astype(np.int32)


def softmax(x):
    return jax.nn.softmax(wide(x)).astype(x.dtype)


@jax.custom_vjp
def softmax_saving_its_output(x):
    return softmax(x)


def _backward(y, g):
    return ((wide(y) * (wide(g) - (wide(g) * wide(y)).sum(-1, keepdims=True))).astype(y.dtype),)


softmax_saving_its_output.defvjp(lambda x: (softmax(x),) * 2, _backward)


def against(spec, dtype, *shapes, arrays="numpy", **fixed):
    inputs = [Input(shape, dtype) for shape in shapes]
    return lambda kernel, **needs: jaxval.check_function(
        kernel, spec, *inputs, arrays=arrays, **fixed, **needs
    )


def as_operator(op, *dtypes):
    return partial(jaxval.check, op, dtypes=dtypes, arrays="numpy")


def larger(kernel, factor):
    return lambda *xs: (wide(y := kernel(*xs)) * factor).astype(y.dtype)


def allow(*names):
    return {"allow": list(names)}


MATRICES = (8, 96), (96, 8)
IMPRECISE = {
    "partial_sums": (
        as_operator("matmul", "float16"),
        lambda a, b: split_k(a, b),
        allow("float16-steps"),
        without_last_term,
    ),
    "partial_sums_in_a_spec": (
        against(product, "bfloat16", *MATRICES),
        split_k,
        allow("bfloat16-steps"),
        without_last_term,
    ),
    "truncated_operands": (
        against(product, "float32", *MATRICES),
        on_truncated_operands,
        {"operands": "tf32"},
        larger(on_truncated_operands, 1.001),
    ),
    "exp": (
        as_operator("exp", "float32"),
        through_exp2,
        allow("fast-math"),
        lambda x: 1.0001 * through_exp2(x),
    ),
    "exp_in_a_spec": (
        against(jnp.exp, "float32", (500,)),
        through_exp2,
        allow("fast-math"),
        larger(through_exp2, 1.0001),
    ),
    "float8": (
        against(float8_product, "float8_e4m3fn", *MATRICES),
        in_14_bits,
        allow("float8-sums"),
        larger(in_14_bits, 1.01),
    ),
    "ties": (
        against(partial(jnp.argmax, axis=-1), "bfloat16", (64, 8)),
        last_of_ties,
        allow("any-ties"),
        lambda x: last_of_ties(np.abs(x)),
    ),
    "saved_tensor": (
        against(softmax, "bfloat16", (8, 200), arrays="jax", gradients=True),
        softmax_saving_its_output,
        allow("bfloat16-steps"),
        lambda x: softmax_saving_its_output(1.03 * x),
    ),
}
"""A check, a kernel, what that needs, and the kernel with a logic fault."""


class TradeTest(parameterized.TestCase):
    @parameterized.named_parameters((name, *row) for name, row in IMPRECISE.items())
    @np.errstate(all="ignore")
    def test_a_trade_accepts_its_kernel_and_no_fault(self, check, kernel, needs, faulty):
        report = check(kernel)
        self.assertEqual((report.verdict, report.needs, report.ok), ("imprecise", needs, False))
        self.assertEqual({failure.status for failure in report.failures}, {"fail"})
        self.assertRegex(
            str(report), "Rounding accounts for every failure: .*\n.*ideal kernel.*\nTo accept that"
        )
        declared = check(kernel, **needs)
        self.assertEqual((declared.verdict, declared.needs), ("right", {}))
        for options in ({}, needs):
            wrong = check(faulty, **options)
            self.assertEqual((wrong.verdict, wrong.needs), ("wrong", {}))

    @parameterized.named_parameters(
        ("scaled", larger(np.matmul, 1.001)),
        ("steps_in_a_type_that_it_lacks", partial(split_k, partial_type=BFLOAT16)),
        (
            "raises_too",
            lambda a, b: on_truncated_operands(a, b) if a.any() and a.min() < 0 else 1 / 0,
        ),
    )
    def test_a_float32_product_is_wrong(self, kernel):
        self.assertEqual(against(product, "float32", *MATRICES)(kernel).verdict, "wrong")

    def test_another_formula_is_wrong_although_a_trade_has_room_for_it(self):
        check = against(lambda x: jnp.tanh(0.7978846 * x), "float32", (500,))

        def mistyped(x):
            return np.tanh(np.float32(0.7979) * x)

        self.assertTrue(check(mistyped, allow="fast-math").ok)
        self.assertEqual(check(mistyped).verdict, "wrong")

    @np.errstate(all="ignore")
    def test_each_half_type_gets_its_own_trade_and_float32_none(self):
        check = as_operator("matmul", "float32", "float16", "bfloat16")
        report = check(lambda a, b: split_k(a, b), allow="float16-steps")
        self.assertEqual(report.needs, allow("float16-steps", "bfloat16-steps"))
        narrow = check(lambda a, b: split_k(a, b, BFLOAT16), **report.needs)
        self.assertEqual({failure.dtype for failure in narrow.failures}, {"float32", "float16"})

    def test_a_trade_excuses_no_nan(self):
        def kernel(x):
            return np.where(np.abs(wide(x)) > 100, np.nan, wide(softmax(x))).astype(x.dtype)

        report = against(softmax, "bfloat16", (8, 200))(kernel, allow="bfloat16-steps")
        self.assertEqual(report.verdict, "wrong")

    @parameterized.named_parameters(
        ("top_k", lambda x: jax.lax.top_k(x, 3)[1]),
        ("argsort", lambda x: jnp.argsort(x, descending=True)[:, :3]),
    )
    def test_ties_may_trade_places_but_not_repeat(self, spec):
        def other_order(x):
            return (7 - np.argsort(-wide(x)[:, ::-1], stable=True)[:, :3]).astype(np.int32)

        def repeating(x):
            top = np.take_along_axis(x, other_order(x), 1)
            return np.argmax(x[:, None] == top[..., None], -1).astype(np.int32)

        check = against(spec, "bfloat16", (64, 8))
        self.assertEqual(check(other_order).needs, allow("any-ties"))
        self.assertEqual(check(repeating).verdict, "wrong")
        report = check(repeating, allow="any-ties")
        self.assertIn("mispicked", report.shrunk(report.groups[0].leader).reproducer)

    def test_an_index_between_two_ties_is_wrong(self):
        x = np.float32([[0, 1] * 20] * 4)
        for index, verdict in ((30, "wrong"), (31, "right")):
            y = np.int32([1, 3, 5, index])
            result = jaxval.compare("argmax", y, x, axis=1, allow="any-ties")
            self.assertEqual(result.failed, verdict == "wrong")
            spec = partial(jnp.argmax, axis=1)
            report = jaxval.check_function(lambda x, y=y: y, spec, x, allow="any-ties")
            self.assertEqual(bool(report.failures), verdict == "wrong")

    def test_compare(self):
        rng = np.random.default_rng(0)
        a, b = (rng.standard_normal(shape).astype(BFLOAT16) for shape in ((32, 96), (96, 32)))
        result = jaxval.compare("matmul", split_k(a, b), a, b)
        self.assertEqual((result.verdict, result.needs), ("imprecise", allow("bfloat16-steps")))
        self.assertIn("add allow=['bfloat16-steps']", str(result))
        declared = jaxval.compare("matmul", split_k(a, b), a, b, **result.needs)
        self.assertEqual(declared.verdict, "right")
        self.assertIn("resolution", str(declared))

    def test_audit(self):
        x = np.random.default_rng(0).standard_normal((16, 300)).astype(BFLOAT16)
        model = partial(jax.lax.cumsum, axis=1)
        report = jaxval.audit(model, x, device="cpu")
        self.assertEqual((report.verdict, report.needs), ("imprecise", allow("bfloat16-steps")))
        jaxval.audit(model, x, device="cpu", **report.needs).assert_ok()

    @parameterized.parameters("bf16-steps", (["fast-math", "fastmath"],), 3)
    def test_an_unknown_trade_is_refused(self, names):
        with self.assertRaisesRegex(jaxval.UsageError, "allow.*bfloat16-steps"):
            jaxval.check("exp", np.exp, allow=names)


class ReportTest(support.TestCase):
    KERNEL = ("--op", "exp", "--dtype", "float32", "--kernel", f"{__name__}:through_exp2")

    def test_the_command_line_and_its_files(self):
        folder = self.folder() / "run"
        status, output = runs.in_process("run", *self.KERNEL, "--out", folder)
        self.assertEqual(status, 1)
        self.assertRegex(output, r"(?s)verdict: imprecise.*--allow\s+fast-math.*FAILED, but only")
        self.assertIn("verdict: imprecise", (folder / "report.html").read_text("utf-8"))
        suite = ElementTree.parse(folder / "junit.xml")
        self.assertEqual(suite.find(".//property[@name='verdict']").get("value"), "imprecise")
        self.assertEqual({each.get("type") for each in suite.iter("failure")}, {"imprecise"})
        self.assertEqual(jaxval.Report.load(folder).needs, allow("fast-math"))

        status, output = runs.in_process("run", *self.KERNEL, "--allow", "any-ties,fast-math")
        self.assertEqual(status, 0)
        self.assertRegex(output, "verdict: right\nresolution")

    def test_an_unknown_trade_in_a_stored_run_is_refused(self):
        folder = self.folder()
        with np.errstate(all="ignore"):
            jaxval.check("exp", through_exp2, dtypes="float32").save(folder)
        path = folder / "results.jsonl"
        path.write_text(path.read_text().replace(json.dumps(["fast-math"]), '["luck"]'))
        with self.assertRaisesRegex(jaxval.UsageError, "luck"):
            jaxval.Report.load(folder)

    def test_pytest(self):
        source = f"""
            from jaxval import testing
            from {__name__} import through_exp2
            NEEDS = {{"allow": "fast-math"}}
            test_strict = testing.for_pytest("exp", through_exp2, dtypes="float32")
            test_declared = testing.for_pytest("exp", through_exp2, dtypes="float32", **NEEDS)
            """
        path = self.module("test_mine.py", source)
        done = support.python("-m", "pytest", "-p", "jaxval.pytest_plugin", path, cwd=path.parent)
        self.assertRegex(done.stdout, "AssertionError: FAILED, but only imprecise")
        self.assertRegex(done.stdout, "jaxval: .*verdict: imprecise")
        self.assertRegex(done.stdout, "jaxval: .*verdict: right\njaxval: .*resolution")


if __name__ == "__main__":
    absltest.main()
