"""Times `jaxval audit` on ResNet-18 in ONNX, beside a check of each node by ONNX's own evaluator.

The weights are the `model.safetensors` of timm/resnet18.a1_in1k on Hugging Face. Any further
model files are timed too. The evaluator skips the nodes that it lacks, and has no bound: it counts
those that are off by more than one code, or by more than 1e-4.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization
from safetensors.numpy import load_file

from jaxval.frontends.models import open_model
from jaxval.frontends.models.feeds import feeds_for
from jaxval.targets.sessions import USUAL, run_onnx

IMAGE = (1, 3, 224, 224)


def resnet18(weights):
    """With each batch norm folded into its convolution, as an exporter has it."""
    nodes, constants = [], []

    def node(kind, name, *inputs, **attributes):
        for i, x in enumerate(inputs):
            if not isinstance(x, str):
                constants.append(numpy_helper.from_array(np.float32(x), f"{name}.{i}"))
        names = [x if isinstance(x, str) else f"{name}.{i}" for i, x in enumerate(inputs)]
        nodes.append(helper.make_node(kind, names, [f"{name}.out"], name, **attributes))
        return f"{name}.out"

    def convolved(x, conv, norm, stride=1):
        w, gain = weights[f"{conv}.weight"], weights[f"{norm}.weight"]
        gain = gain / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        bias = weights[f"{norm}.bias"] - gain * weights[f"{norm}.running_mean"]
        geometry = {"strides": [stride] * 2, "pads": [w.shape[-1] // 2] * 4}
        return node("Conv", conv, x, w * gain[:, None, None, None], bias, **geometry)

    x = node("Relu", "act1", convolved("image", "conv1", "bn1", 2))
    x = node("MaxPool", "pool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for name in (f"layer{layer}.{block}" for layer in range(1, 5) for block in range(2)):
        stride = 2 if f"{name}.downsample.0.weight" in weights else 1
        y = node("Relu", f"{name}.act1", convolved(x, f"{name}.conv1", f"{name}.bn1", stride))
        y = convolved(y, f"{name}.conv2", f"{name}.bn2")
        if stride > 1:
            x = convolved(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = node("Relu", f"{name}.act2", node("Add", f"{name}.add", y, x))
    x = node("Flatten", "flatten", node("GlobalAveragePool", "mean", x))
    x = node("Gemm", "fc", x, weights["fc.weight"], weights["fc.bias"], transB=1)
    ends = (("image", IMAGE), (x, (1, 1000)))
    fed, returned = ([helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s)] for n, s in ends)
    graph = helper.make_graph(nodes, "resnet18", fed, returned, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self._images = iter(np.random.default_rng(1).standard_normal((2, *IMAGE), np.float32))

    def get_next(self):
        return next(({"image": x} for x in self._images), None)


def resnets(weights, folder):
    onnx.save(resnet18(weights), source := folder / "resnet18-float.onnx")
    yield source
    for form in quantization.QuantFormat:
        path, codes = folder / f"resnet18-{form}.onnx", quantization.QuantType.QUInt8
        quantization.quantize_static(
            source, path, Calibration(), form, per_channel=True, activation_type=codes
        )
        yield path


def by_the_evaluator(path):
    network, counts = open_model(path), Counter()
    feeds, exposed = feeds_for(network.ports, {}, 0), network.exposed()
    outputs = run_onnx(exposed.data, [feeds[key] for key in exposed.inputs], USUAL)
    values = network.constants | feeds | dict(zip(exposed.outputs, outputs))
    for layer in network.layers:
        alone = network.isolated(layer, values)
        try:
            evaluator = ReferenceEvaluator(alone.data)
        except (NotImplementedError, RuntimeError):
            counts["skipped"] += 1
            continue
        expected = evaluator.run(None, {key: values[key] for key in alone.inputs})[0]
        room = 1e-4 if expected.dtype.kind == "f" else 1
        is_close = np.allclose(np.float64(values[alone.outputs[0]]), expected, 1e-4, room)
        counts["close" if is_close else "off"] += 1
    return dict(counts)


def by_jaxval(path):
    with tempfile.TemporaryDirectory() as out:
        words = [sys.executable, "-m", "jaxval", "audit", path, "--out", out]
        return subprocess.run(words, capture_output=True, text=True).stdout.splitlines()[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", help="the path of model.safetensors")
    parser.add_argument("models", nargs="*", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for path in [*resnets(load_file(options.weights), Path(folder)), *options.models]:
            for check in (by_jaxval, by_the_evaluator) if path.suffix == ".onnx" else (by_jaxval,):
                started = time.perf_counter()
                outcome, seconds = check(path), time.perf_counter() - started
                print(f"{path.name:36} {check.__name__:17} {seconds:6.1f} s  {outcome}")


if __name__ == "__main__":
    main()
