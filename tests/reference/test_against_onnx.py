"""ONNX's backend node cases, from the installed package, on the references and the operators.

ONNX's expected output, the rounded reference and the operator's output must all lie within
jaxval's bound. The last two must also pass the case as ONNX judges it.
"""

import contextlib
import functools
from importlib.metadata import version
from importlib.util import find_spec

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import catalog, ops, reference
from jaxval.core.quantized import dtype_of, values_of
from jaxval.frontends.models.meaning import Lacking
from jaxval.verdict.blocks import as_tuple
from tests import onnx_cases
from tests.models import building

_CASES_IN_A_PACK = 64
# These cases are tiny and many, so LLVM would take most of the time.
_UNOPTIMIZED = {"xla_backend_optimization_level": 0}
# The cases that are no call of the catalogue, and that an audit passes.
_AUDITED_BESIDES = 325
# As ONNX's own runner has it.
_BFLOAT16_RTOL = 2.0**-6
# Its expected output is written down to four digits, so it lies outside the bound.
_INEXACT = "averagepool_2d_ceil_last_window_starts_on_pad"
# Its expected output counts the cells that ceil mode adds past the end as padding. ONNX Runtime
# does not, nor does PyTorch in an average without dilation.
_DISPUTED = "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
_WITHOUT_A_NODE = {
    *("space_to_batch", "batch_to_space", "channel_shuffle", "reverse", "rsqrt", "requantize"),
    *("squared_difference", "not_equal"),
    *("quantize_blocks", "scaled_matmul", "weight_only_matmul"),
    "conv3d",  # Conv has cases of two spatial axes only
}


@functools.cache
def calls():
    """The last windows of the disputed case hold four cells of five along each axis."""
    listed = onnx_cases.translated()[0]
    mended = listed[_DISPUTED].expected[0].copy()
    for axis in (2, 3, 4):
        np.moveaxis(mended, axis, 0)[-1] *= 5 / 4
    return listed | {_DISPUTED: listed[_DISPUTED]._replace(expected=(mended,))}


def verdict(call, outputs):
    return jaxval.compare(
        call.op, outputs if len(outputs) > 1 else outputs[0], *call.inputs, **call.attrs
    )


def run_packed(pack):
    def program(all_inputs):
        return [getattr(ops, c.op)(*inputs, **c.attrs) for c, inputs in zip(pack, all_inputs)]

    # jax.jit would cut 64-bit integers to 32 bits.
    with jax.enable_x64(any(dtype_of(x).endswith("int64") for c in pack for x in c.inputs)):
        return jax.jit(program, compiler_options=_UNOPTIMIZED)([call.inputs for call in pack])


def faults(call, output):
    outputs = [np.asarray(values_of(y)) for y in as_tuple(output)]
    if (result := verdict(call, tuple(outputs))).failed:
        yield result.message
    for actual, expected in zip(outputs, call.expected, strict=True):
        rtol = _BFLOAT16_RTOL if expected.dtype.name == "bfloat16" else call.rtol
        try:
            wide = (y.astype(np.float64) for y in (actual, expected))
            np.testing.assert_allclose(*wide, rtol, call.atol, strict=True)
        except AssertionError as error:
            yield str(error)


@np.errstate(over="ignore")
def rounded_reference(call):
    results = as_tuple(getattr(reference, call.op)(*call.inputs, **call.attrs))
    return tuple(values_of(y).astype(like.dtype) for y, like in zip(results, call.expected))


@absltest.skipUnless(
    find_spec("onnx") and version("onnx").startswith("1.24."),
    "needs the onnx extra: each release has its own cases and expected outputs",
)
class OnnxTest(parameterized.TestCase):
    def assert_pass(self, outputs):
        found = [
            f"{name}: {fault}"
            for (name, call), output in zip(calls().items(), outputs, strict=True)
            for fault in faults(call, output)
        ]
        self.assertFalse(found, "\n".join(found))

    def test_expected_outputs_lie_within_the_bounds(self):
        unmended = onnx_cases.translated()[0]
        results = {name: verdict(call, call.expected) for name, call in unmended.items()}
        failed = {name: result.message for name, result in results.items() if result.failed}
        self.assertCountEqual(failed, [_INEXACT, _DISPUTED], failed)

    def test_references_pass(self):
        self.assert_pass(map(rounded_reference, calls().values()))

    def test_operators_pass(self):
        listed = list(calls().values())
        packs = (listed[i : i + _CASES_IN_A_PACK] for i in range(0, len(listed), _CASES_IN_A_PACK))
        self.assert_pass(output for pack in packs for output in run_packed(pack))

    def test_the_gaps_are_the_listed_ones(self):
        self.assertEqual(onnx_cases.translated()[1], onnx_cases.GAPS)
        self.assertLen(calls(), onnx_cases.TRANSLATED)

    def test_an_audit_passes_each_expected_output_that_it_can_judge_and_fails_a_spoiled_one(self):
        from jaxval.frontends.models.onnx.network import OnnxNetwork

        passed, failed, missed = 0, [], []
        for name, case in onnx_cases.cases().items():
            with contextlib.suppress(Lacking, jaxval.UsageError):
                network = OnnxNetwork(case.model)
                for layer in network.layers:
                    result = building.judged(network, layer, case.values)
                    failed += [name] * result.failed
                    if result.ok and name not in calls():  # the others are the catalogue's
                        passed += 1
                        missed += [name] * building.judged(network, layer, case.values, True).ok
        self.assertEqual((sorted(failed), missed), ([_INEXACT, _DISPUTED], []))
        self.assertGreaterEqual(passed, _AUDITED_BESIDES)

    def test_every_operator_that_onnx_has_is_reached(self):
        ours = {name for name, op in catalog.operators().items() if catalog.is_builtin(op)}
        self.assertEqual(ours - {call.op for call in calls().values()}, _WITHOUT_A_NODE)


if __name__ == "__main__":
    absltest.main()
