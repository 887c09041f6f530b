import gc
import weakref
from unittest import mock
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax import lax

import jaxval
from jaxval.cases.saved import SavedCase
from jaxval.frontends import stepping
from jaxval.runner.replay import replay_case
from tests import support
from tests.function_corpus.entry import tf32


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def deep(params, x):
    def layer(x, w):
        return jax.nn.relu(jnp.dot(x, w, precision="highest")), x.sum()

    x, sums = lax.scan(layer, x, params["w"], reverse=True)
    x = lax.while_loop(lambda x: x.max() > 1, lambda x: x / 4, x)
    return {"y": lax.cond(sums[0] > 0, jax.nn.softmax, jnp.tanh, x), "sums": sums}


def with_tf32():
    """A device that narrows the operands of a product at default precision."""
    run = stepping.run_on_device

    def narrowing(step, operands):
        if (
            step.primitive.name in ("dot_general", "conv_general_dilated")
            and not step.params["precision"]
        ):
            operands = [jnp.asarray(tf32(x)) for x in operands]
        return run(step, operands)

    return mock.patch.object(stepping, "run_on_device", narrowing)


class AuditTest(absltest.TestCase):
    def test_a_deep_model_is_judged_throughout(self):
        args = {"w": normal(20, 32, 32) / 4}, normal(2, 32)
        audit = jaxval.audit(deep, *args)
        audit.assert_ok()
        self.assertEqual(audit.judged["dot_general"], 20)
        for name, expected in jax.jit(deep)(*args).items():
            np.testing.assert_allclose(audit.output[name], expected, rtol=1e-3)

    def test_a_product_of_a_tensor_with_itself_is_clean(self):
        with jax.default_matmul_precision("highest"):
            jaxval.audit(lambda x: x @ x, normal(256, 256)).assert_ok()

    def test_a_half_accumulator_is_found_with_its_line(self):
        def pooled(x):
            return lax.reduce_window(
                x * 2, np.zeros((), x.dtype), lax.add, (63, 63), (1, 1), "VALID"
            )

        audit = jaxval.audit(pooled, jnp.ones((64, 64), jnp.bfloat16))
        if float(audit.output[0, 0]) > 7000:
            self.skipTest("this XLA accumulates in float32")
        (finding,) = audit.failures
        self.assertEqual(finding.primitive, "reduce_window_sum")
        self.assertRegex(finding.source, r"test_audit.py:\d+.*pooled")
        with self.assertRaisesRegex(AssertionError, "elements are wrong"):
            audit.assert_ok()

    def test_tf32_is_found_in_short_and_long_sums(self):
        def model(x, short, long):
            x = lax.conv_general_dilated(x, short, (1, 1), "SAME")
            return lax.conv_general_dilated(jax.nn.relu(x), long, (1, 1), "SAME")

        args = normal(1, 3, 4, 4), normal(512, 3, 3, 3), normal(8, 512, 3, 3)
        with with_tf32():
            failures = jaxval.audit(model, *args).failures
            jaxval.audit(model, *args, operands="tf32").assert_ok()
            with jax.default_matmul_precision("highest"):
                jaxval.audit(model, *args).assert_ok()
        self.assertLen({finding.source for finding in failures}, 2)
        for finding in failures:
            self.assertIn("TF32", finding.result.cause)
        self.assertEqual([bool(finding.result.notes) for finding in failures], [False, True])

    def test_unknown_primitives_run_and_are_listed(self):
        def model(x, steps):
            return lax.lgamma(x + 1)[:steps] + jax.random.normal(jax.random.key(0), (3,))

        audit = jaxval.audit(model, 4 * np.eye(3, dtype=np.float32), 2)
        self.assertEqual((audit.ok, audit.failures), (False, []))
        self.assertRegex(str(audit), r"not judged: the primitive 'lgamma', from .*test_audit")
        self.assertEqual(audit.output.shape, (2, 3))

    def test_nothing_judged_is_not_ok(self):
        self.assertFalse(jaxval.audit(lambda x: x, normal(2)).ok)

    def test_shapes_are_refused(self):
        with self.assertRaisesRegex(jaxval.UsageError, "needs arrays"):
            jaxval.audit(jnp.sin, jax.ShapeDtypeStruct((2,), jnp.float32))


def two_products(x, w):
    y = jnp.tanh(x @ w)
    return (y @ w).T


def with_wrong_tanh():
    """A device whose tanh is 1% off, even once it is exported."""
    run = stepping.run_on_device

    def spoiling(equation, operands):
        outputs = run(equation, operands)
        return [1.01 * outputs[0]] if equation.primitive.name == "tanh" else outputs

    return mock.patch.object(stepping, "run_on_device", spoiling)


class ReportTest(support.TestCase):
    ARGS = normal(4, 8), normal(8, 8)

    def setUp(self):
        self.enter_context(jax.default_matmul_precision("highest"))

    def test_each_step_has_a_result_that_names_its_line(self):
        audit = jaxval.audit(two_products, *self.ARGS)
        self.assertIsInstance(audit, jaxval.Report)
        names = [result.primitive for result in audit.results]
        self.assertEqual(names, ["dot_general", "tanh", "dot_general", "transpose"])
        self.assertRegex(audit.results[1].id, r"^tanh/float32/4x8/test_audit.py:\d+/1$")
        self.assertRegex(audit.results[1].source, r"test_audit.py:\d+.*two_products")

    def test_a_loop_has_one_result_a_step_and_keeps_a_late_failure(self):
        def model(rows):
            return lax.map(jnp.tanh, rows)

        rows = np.concatenate([np.zeros((5, 8), np.float32), normal(3, 8)])
        (result,) = jaxval.audit(model, rows).results
        self.assertEqual(result.status, "pass")
        with with_wrong_tanh():
            audit = jaxval.audit(model, rows)
        self.assertEqual((len(audit.failures), audit.judged["tanh"]), (1, 6))

    def test_a_saved_audit_has_all_the_files_of_a_run(self):
        folder = self.folder()
        with with_wrong_tanh():
            audit = jaxval.audit(two_products, *self.ARGS)
            audit.save(folder)
        loaded = jaxval.Report.load(folder)
        self.assertEqual(list(map(str, loaded.results)), list(map(str, audit.results)))
        self.assertIn("test_audit.py:", (folder / "report.html").read_text())
        self.assertLen(ElementTree.parse(folder / "junit.xml").findall(".//failure"), 1)
        self.assertNotIn(str(support.ROOT), (folder / "results.jsonl").read_text())

        (case,), (script,) = folder.glob("failures/*"), folder.glob("reproducers/*")
        saved = SavedCase.load(case)
        self.assertEqual(replay_case(saved, None).status, "fail")
        self.assertEqual(replay_case(saved, "jax.numpy:tanh").status, "pass")
        self.assertIn("StableHLO", script.read_text())
        shown = support.python(script)
        self.assertEqual(shown.returncode, 1)
        self.assertIn("elements are wrong", shown.stdout)

    def test_what_was_not_judged_keeps_a_saved_audit_from_ok(self):
        folder = self.folder()
        jaxval.audit(lambda x: lax.lgamma(x * x + 1), normal(8)).save(folder)
        loaded = jaxval.Report.load(folder)
        self.assertFalse(loaded.ok)
        self.assertIn("not judged: the primitive 'lgamma'", str(loaded))

    def test_known_failures_are_excused_by_primitive_or_by_line(self):
        with with_wrong_tanh():
            (failure,) = jaxval.audit(two_products, *self.ARGS).failures
            for pattern in ("tanh", f"tanh/*/{failure.id.split('/')[-2]}"):
                audit = jaxval.audit(two_products, *self.ARGS, known={pattern: "approximate"})
                audit.assert_ok()
                self.assertEqual(audit.results[1].status, "known")

    def test_one_cause_on_several_lines_is_one_group(self):
        with jax.default_matmul_precision(None), with_tf32():
            (group,) = jaxval.audit(two_products, *self.ARGS).groups
        self.assertEqual((group.count, len(group.sources)), (2, 2))

    def test_moves_count_only_if_nothing_computes(self):
        self.assertTrue(jaxval.audit(lambda x: x.T, normal(4, 8)).ok)
        self.assertFalse(jaxval.audit(lambda x: x.T * 0, normal(4, 8)).ok)
        padded = jaxval.audit(lambda x: [x * 2, *(jnp.zeros(n) for n in range(1, 20))], normal(8))
        padded.assert_ok()

    def test_the_arrays_of_steps_that_pass_are_let_go(self):
        run, outputs = stepping.run_on_device, []

        def watching(step, operands):
            results = run(step, operands)
            outputs.extend(map(weakref.ref, results))
            return results

        with mock.patch.object(stepping, "run_on_device", watching):
            audit = jaxval.audit(deep, {"w": normal(20, 32, 32) / 4}, normal(2, 32))
        gc.collect()
        self.assertTrue(audit.ok)
        self.assertGreater(len(outputs), 50)
        self.assertLess(sum(output() is not None for output in outputs), 5)


if __name__ == "__main__":
    absltest.main()
