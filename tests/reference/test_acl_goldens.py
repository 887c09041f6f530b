"""Ops and reference against the outputs that Arm Compute Library recorded."""

import json
from pathlib import Path

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import QArray, QuantInfo, ops, reference

DATA = Path(__file__).parents[1] / "data" / "acl"
CASES = [json.loads(line) for line in (DATA / "cases.jsonl").read_text().splitlines()]
ARRAYS = np.load(DATA / "arrays.npz")
QUANTIZED = sorted({(case["op"], case["dtype"]) for case in CASES if "qasymm" in case["dtype"]})
OTHERS = sorted({(case["op"], case["dtype"]) for case in CASES} - set(QUANTIZED))


def inputs_of(case):
    return [
        QArray(ARRAYS[x["key"]], QuantInfo(x["scale"], x["zero_point"]))
        if "scale" in x
        else ARRAYS[x["key"]]
        for x in case["inputs"]
    ]


def recordings(op, dtype):
    """(name, inputs, attributes, output) under each arithmetic that was recorded."""
    for case in CASES:
        if (case["op"], case["dtype"]) != (op, dtype):
            continue
        attrs = dict(case["attrs"])
        if "qasymm" in dtype and op != "space_to_batch":
            attrs["out_qinfo"] = QuantInfo(**case["out_qinfo"])
            attrs["arithmetic"] = case.get("arithmetic", "acl")
        yield case["id"], inputs_of(case), attrs, ARRAYS[case["output"]]
        if "output_2023" in case and "qasymm" in dtype:
            older = attrs | {"arithmetic": "acl-2023"}
            yield f"{case['id']} (2023)", inputs_of(case), older, ARRAYS[case["output_2023"]]


class GoldensTest(parameterized.TestCase):
    @parameterized.parameters(QUANTIZED)
    def test_reference_gives_the_recorded_codes(self, op, dtype):
        for name, inputs, attrs, recorded in recordings(op, dtype):
            codes = getattr(reference, op)(*inputs, **attrs).values
            np.testing.assert_array_equal(codes, recorded, name, strict=True)

    @parameterized.parameters(QUANTIZED)
    def test_ops_give_the_recorded_codes(self, op, dtype):
        cases = list(recordings(op, dtype))

        @jax.jit
        def run_all(arguments):
            return [getattr(ops, op)(*xs, **case[2]).values for xs, case in zip(arguments, cases)]

        for (name, _, _, recorded), codes in zip(cases, run_all([case[1] for case in cases])):
            np.testing.assert_array_equal(np.asarray(codes), recorded, name, strict=True)

    @parameterized.parameters(OTHERS)
    def test_recorded_floats_are_within_bounds(self, op, dtype):
        for _, inputs, attrs, recorded in recordings(op, dtype):
            if dtype == "float16" and op in ("conv3d", "reduce_mean"):
                attrs["mixed_precision"] = False  # ACL rounds its sums to float16
            result = jaxval.compare(op, recorded, *inputs, **attrs)
            self.assertFalse(result.failed, result)

    def test_the_two_requantizations_differ(self):
        pairs = [case for case in CASES if "output_2023" in case and "qasymm" in case["dtype"]]
        self.assertTrue(any((ARRAYS[c["output"]] != ARRAYS[c["output_2023"]]).any() for c in pairs))


if __name__ == "__main__":
    absltest.main()
