"""What must hold for every operator in the catalogue."""

import inspect
import json
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import QArray, QuantInfo, catalog, ops, reference
from jaxval.bounds.model import Model
from jaxval.cases.generate import make_call
from jaxval.core.case import Case
from jaxval.core.dtypes import QUANTIZED, element_type
from jaxval.core.quantized import values_of
from jaxval.runner.plan import make_plan
from jaxval.runner.settings import Settings
from jaxval.targets.interface import own_interface
from jaxval.verdict import blocks, comparison
from jaxval.verdict.judge import judge
from jaxval.verdict.outcomes import pending

OPERATORS = {name: op for name, op in catalog.operators().items() if catalog.is_builtin(op)}


def cases_of(*names, **options):
    settings = Settings(ops=names, **options)
    interfaces = {name: own_interface(op) for name, op in settings.operators().items()}
    return list(make_plan(settings, interfaces).cases())


def small_cases(name, most=5000):
    """One case of each small program."""
    chosen = {}
    for case in cases_of(name):
        if all(map(all, case.program.shapes)) and case.program.elements < most:
            chosen.setdefault(case.program, case)
    return list(chosen.values())


@np.errstate(all="ignore")
def rounded_reference(operator, call):
    returned = operator.reference(*call.inputs, **call.attrs)
    returned = operator.as_outputs(returned, call) if operator.as_outputs else returned
    results = blocks.as_tuple(returned)
    specs = operator.output_specs(call)
    return tuple(np.asarray(values_of(y)).astype(spec.storage) for y, spec in zip(results, specs))


def zeros(shape, dtype):
    array = np.zeros(shape, element_type(dtype).storage)
    return QArray(array, QuantInfo(1.0)) if dtype in QUANTIZED else array


class OperatorTest(parameterized.TestCase):
    @parameterized.parameters(list(OPERATORS))
    def test_op_and_reference_have_one_signature(self, name):
        def outline(function):
            return [
                (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
            ]

        self.assertEqual(outline(getattr(ops, name)), outline(getattr(reference, name)))

    @parameterized.parameters(list(OPERATORS))
    def test_invalid_calls_are_refused_by_name(self, name):
        operator = OPERATORS[name]
        self.assertNotEmpty(operator.invalid)
        for names, shapes, attrs, dtype in operator.invalid:
            dtypes = operator.input_dtypes(dtype)
            inputs = [zeros(shape, dtypes.get(i, dtype)) for i, shape in enumerate(shapes)]
            for module in (ops, reference):
                with self.assertRaises(jaxval.UsageError) as refusal:
                    getattr(module, name)(*inputs, **attrs)
                self.assertIn(names, str(refusal.exception))

    @parameterized.parameters(list(OPERATORS))
    def test_the_rounded_reference_passes(self, name):
        operator = OPERATORS[name]
        for case in small_cases(name):
            call = make_call(operator, case)
            outputs = rounded_reference(operator, call)
            output = outputs if len(outputs) > 1 else outputs[0]
            result = judge(pending(operator, case), operator, call, output, Model())
            self.assertFalse(result.failed, result)

    @parameterized.parameters(list(OPERATORS))
    def test_blocks_find_what_the_whole_finds(self, name):
        operator, rng = OPERATORS[name], np.random.default_rng(0)
        for case in small_cases(name, most=1500)[:12]:
            call = make_call(operator, case)
            outputs = rounded_reference(operator, call)
            spoiled = outputs[0].copy()
            spoiled.flat[rng.integers(spoiled.size, size=3)] = 101
            whole = comparison.compare_outputs(operator, call, (spoiled, *outputs[1:]), Model())
            with (
                mock.patch("jaxval.verdict.blocks.BLOCK_ELEMENTS", 24),
                mock.patch("jaxval.catalog.blocks.BLOCK_ELEMENTS", 24),
            ):
                cut = comparison.compare_outputs(operator, call, (spoiled, *outputs[1:]), Model())
            np.testing.assert_array_equal(cut.wrong, whole.wrong, case.id)
            self.assertTrue(cut.wrong is None or cut.wrong[cut.worst.at], case.id)


class SuitesTest(parameterized.TestCase):
    @parameterized.parameters(("acl", 902), ("acl-nightly", 123))
    def test_acl_suites_have_one_result_for_each_of_its_cases(self, suite, count):
        self.assertLen({case.id for case in cases_of(suite=suite)}, count)

    @parameterized.parameters("quick", "acl")
    def test_cases_have_unique_ids_and_survive_json(self, suite):
        cases = cases_of(suite=suite, seed=5)
        self.assertLen({case.id for case in cases}, len(cases))
        for case in cases[::7]:
            self.assertEqual(Case.from_json(json.loads(json.dumps(case.to_json()))), case)

    def test_a_selection_is_a_subset_of_the_whole(self):
        self.assertContainsSubset(cases_of("pool2d", dtypes=("float16",)), cases_of())

    def test_full_holds_every_program_of_quick(self):
        quick, full = (
            {case.program for case in cases_of("pool2d", dtypes=("float32",), suite=suite)}
            for suite in ("quick", "full")
        )
        self.assertContainsSubset(quick, full)
        self.assertGreater(len(full), 5 * len(quick))

    def test_inputs_follow_from_the_seed_and_the_id_alone(self):
        def first_input(seed, order):
            cases = sorted(
                cases_of("exp", dtypes=("float32",), seed=seed), key=lambda case: case.id
            )
            return {
                c.id: make_call(OPERATORS["exp"], c).inputs[0].tobytes() for c in cases[::order]
            }

        self.assertEqual(first_input(3, 1), first_input(3, -1))
        self.assertNotEqual(first_input(3, 1), first_input(4, 1))

    def test_quantized_sums_fit_int32_and_outputs_span_the_codes(self):
        operator, distinct = OPERATORS["conv3d"], []
        for suite in ("quick", "acl"):
            for case in cases_of("conv3d", dtypes=QUANTIZED, suite=suite):
                call = make_call(operator, case)
                steps = [x.values - np.float64(x.qinfo.zero_point) for x in call.inputs[:2]]
                attrs = {
                    name: call.attrs[name] for name in ("stride", "padding", "dilation", "layout")
                }
                sums = reference.conv3d(*steps, *map(np.float64, call.inputs[2:]), **attrs)
                self.assertLess(np.abs(sums).max(initial=0), 2**31, case.id)
                if case.fill.name == "centered" and sums.size > 200:
                    distinct.append(len(np.unique(rounded_reference(operator, call))))
        self.assertGreater(np.median(distinct), 60)


if __name__ == "__main__":
    absltest.main()
