"""The parts of an operator's record, and the record as a user writes it."""

import dataclasses

import cloudpickle
import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import QArray, QuantInfo, catalog
from jaxval.bounds.enclosure import exactly
from jaxval.cases.space import Space
from jaxval.catalog.record.cases import CaseSpace, Wording
from jaxval.catalog.record.computation import Computation
from jaxval.catalog.record.contract import Contract
from jaxval.suites.scope import Scope
from jaxval.suites.sketches import Sketcher
from jaxval.targets.interface import Interface


def row_max(x, *, mixed_precision=True):
    return np.float64(x).max(-1, keepdims=True)


def record(**fields):
    return jaxval.Operator(
        reference=row_max,
        bound=lambda call, model: exactly(row_max(*call.inputs)),
        dtypes=("float32",),
        output_shape=lambda x, **attrs: (*x[:-1], 1),
        space=Space(lambda point: ((3, 40),)),
        fills=lambda dtype, attrs: ("normal", "negative"),
        **fields,
    )


class RecordTest(parameterized.TestCase):
    def test_each_field_is_declared_in_one_part(self):
        parts = (Contract, Computation, CaseSpace, Wording)
        declared = [name for part in parts for name in part.__annotations__]
        self.assertCountEqual(declared, [f.name for f in dataclasses.fields(jaxval.Operator)])

    def test_the_fields_of_every_part_are_plain_keywords(self):
        operator = record(name="largest", input_labels=("scores",))
        report = jaxval.check(operator, lambda x: x.max(-1, keepdims=True, initial=0))
        self.assertEqual([f.id for f in report.failures], ["largest/float32/3x40/negative"])
        with self.assertRaisesRegex(jaxval.UsageError, "scores has dtype int32"):
            operator.bind((np.zeros(3, np.int32),), {})

    def test_it_survives_replace_and_pickling(self):
        operator = cloudpickle.loads(
            cloudpickle.dumps(dataclasses.replace(record(), extras=("a",)))
        )
        self.assertEqual((operator.name, operator.extras), ("row_max", ("a",)))

    def test_mixed_precision_is_a_flag_without_a_parser(self):
        with self.assertRaisesRegex(jaxval.UsageError, "mixed_precision must be True or False"):
            record().parse({"mixed_precision": "no"})

    def test_cases_are_listed_without_a_bound(self):
        space = CaseSpace(reference=row_max, dtypes=("float32",))
        sketcher = Sketcher(space, Interface(frozenset()), Scope("quick", space.dtypes), False)
        self.assertContainsSubset(
            [1, 2, 3, 4], {len(each.shapes[0]) for each in sketcher.sketches()}
        )

    def test_a_real_result_takes_the_bias_in_steps_of_both_scales(self):
        x = QArray(np.uint8([[3, 5]]), QuantInfo(0.5, 1))
        w = QArray(np.int8([[1, 1], [2, 0]]), QuantInfo([1.0, 0.25]))
        layer = catalog.lookup("fully_connected")
        call = layer.bind((x, w, np.int32([2, 8])), {})
        self.assertEqual(layer.real_result(call).tolist(), [[4.0, 1.5]])


if __name__ == "__main__":
    absltest.main()
