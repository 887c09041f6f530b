"""ONNX's backend node cases, as the front end for ONNX reads them.

gaps.json lists those of the catalogue's operators that are no call of it, by what they need.
"""

import functools
import json
import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxval import UsageError, catalog
from jaxval.frontends.models.meaning import Lacking

GAPS = json.loads((Path(__file__).parent / "gaps.json").read_text())
TRANSLATED = 762


class NodeCase(NamedTuple):
    model: object
    values: dict
    """Its inputs and its expected outputs, if they are tensors of numbers."""
    rtol: float
    atol: float


class Translation(NamedTuple):
    op: str
    inputs: tuple
    attrs: dict
    expected: tuple
    rtol: float
    atol: float


@functools.cache
def cases():
    """By name, those of one node. An expanded one is another case again, in simpler operators."""
    from onnx import TensorProto, numpy_helper
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        collected = collect_testcases()
    found = {}
    for case in collected:
        graph, ((inputs, outputs), *_), values = case.model.graph, case.data_sets, {}
        if len(graph.node) > 1 or graph.node[0].domain or "_expanded" in case.name:
            continue
        for port, x in zip([*graph.input, *graph.output], [*inputs, *outputs]):
            x = numpy_helper.to_array(x) if isinstance(x, TensorProto) else x
            if isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OUc":
                values[port.name] = np.asarray(x)
        found[case.name.removeprefix("test_")] = NodeCase(case.model, values, case.rtol, case.atol)
    return found


@functools.cache
def translated():
    """The calls by case name, and the names of the other cases by what they need."""
    from jaxval.frontends.models.onnx.tasks import CATALOGUED

    calls, gaps = {}, {}
    for name, case in cases().items():
        kind = case.model.graph.node[0].op_type
        if kind.removeprefix("QLinear") in CATALOGUED or kind.endswith("LpPool"):
            try:
                calls[name] = _translation(case)
            except UsageError:
                gaps.setdefault("dtype: strings", []).append(name)
            except Lacking as lacking:
                need = "dtype: float64" if "float64" in str(lacking) else str(lacking)
                gaps.setdefault(need, []).append(name)
    return calls, {need: sorted(gaps[need]) for need in sorted(gaps)}


def _translation(case):
    from jaxval.frontends.models.onnx.network import OnnxNetwork
    from jaxval.frontends.models.onnx.tasks import task_of

    ((layer,), values) = OnnxNetwork(case.model).layers, dict(case.values)
    if layer.node.kind == "CumSum":  # its float64 cases are of whole numbers, which float32 holds
        values = {
            k: x.astype(np.float32) if x.dtype == np.float64 else x for k, x in values.items()
        }
    # Outputs past the operator's own, such as a norm's mean, are left.
    has_others = layer.node.kind in ("Attention", "LayerNormalization")
    layer = replace(layer, outputs=layer.outputs[:1]) if has_others else layer
    task = task_of(layer, values, case.model.opset_import[0].version)
    outputs = [values[key] for key in layer.outputs if key]
    translator = next(iter(task.translators()))
    if layer.node.kind.endswith("LpPool"):
        # ONNX takes the root of the sum, and jaxval that of the mean.
        cells = math.prod(layer.node.attributes.get("kernel_shape", task.operands[0].shape[2:]))
        outputs = [(outputs[0].astype(np.float64) / math.sqrt(cells)).astype(outputs[0].dtype)]
        translator = _root_mean_square
    reading = next(replace(task, translators=lambda: [translator]).readings())
    operator, call = reading.operator, reading.call
    if not catalog.is_builtin(operator):
        raise Lacking(f"dtype: {call.dtype}")
    # Indices are int64 in ONNX.
    pairs = zip(reading.arranged(outputs), operator.output_specs(call), strict=True)
    expected = tuple(y.astype(np.int32) if spec.may_be_int64 else y for y, spec in pairs)
    return Translation(operator.name, call.inputs, call.attrs, expected, case.rtol, case.atol)


def _root_mean_square(node, x):
    from jaxval.frontends.models.onnx.windows import pool

    if node.take("p", 2) != 2:
        raise Lacking("LpPool, LpNormalization: p other than 2")
    request = pool("l2")(node, x)
    return request._replace(attrs=request.attrs | {"exclude_padding": False})
