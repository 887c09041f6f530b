"""Counts the codes in which the `litert` and `onnxruntime` arithmetics miss the real runtimes.

python -m benchmarks.runtimes [--outputs N] [--bits 8|16] [--against runtime|reference]

By default, on a GPU or where a runtime is missing, jaxval.ops is held against jaxval.reference.
"""

import argparse
import functools
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxval import QArray, QuantInfo, catalog
from jaxval.catalog.arithmetics import RUNTIME_ARITHMETICS
from jaxval.core.call import Call
from jaxval.runner.machine import usable_cores
from jaxval.targets.direct import own_kernel
from jaxval.targets.runtimes import is_installed, load_runtime

STORAGES = {8: (np.int8, np.uint8), 16: (np.int16,)}


class Layer(NamedTuple):
    op: str
    shapes: tuple[tuple[int, ...], ...]
    attrs: dict[str, Any]


_SAME = ((1, 1), (1, 1))
_AVERAGE = {"kind": "avg", "window": (2, 2), "stride": (2, 2)}
LAYERS = {
    "conv2d": (
        Layer("conv2d", ((1, 20, 20, 8), (3, 3, 8, 64)), {"padding": _SAME}),
        Layer("conv2d", ((1, 41, 41, 6), (2, 2, 3, 34)), {"stride": (2, 2), "groups": 2}),
    ),
    "depthwise": (
        Layer("conv2d", ((1, 20, 20, 64), (3, 3, 1, 64)), {"padding": _SAME, "groups": None}),
        Layer("conv2d", ((1, 24, 24, 17), (3, 3, 1, 34)), {"dilation": (2, 2), "groups": None}),
    ),
    "fully_connected": (Layer("fully_connected", ((200, 24), (131, 24)), {}),),
    "average pool": (
        Layer("pool2d", ((1, 40, 40, 64),), _AVERAGE),
        Layer("pool2d", ((1, 20, 20, 67),), {"kind": "avg", "window": (3, 3), "padding": _SAME}),
    ),
    "mean": (
        Layer("reduce_mean", ((64, 7, 7, 259),), {"axes": (1, 2), "keepdims": True}),
        Layer("reduce_mean", ((20000, 6),), {"axes": (1,)}),
    ),
    "add": (Layer("add", ((160, 163), (160, 163)), {}), Layer("add", ((160, 1), (163,)), {})),
    "mul": (Layer("mul", ((160, 163), (160, 163)), {}), Layer("mul", ((160, 1), (163,)), {})),
}


def _rounded_to_bits(scale: Any, bits: int) -> Any:
    fraction, exponent = np.frexp(scale)
    return np.ldexp(np.round(fraction * 2**bits), exponent - bits)


def _one_digit(scale: Any) -> Any:
    unit = 10 ** np.floor(np.log10(scale))
    return np.round(scale / unit) * unit


# Random scales almost never put a result on a tie, where alone two schemes may differ.
SCALE_STYLES: tuple[Callable[[Any], Any], ...] = (
    lambda scale: scale,
    _one_digit,
    functools.partial(_rounded_to_bits, bits=1),
    functools.partial(_rounded_to_bits, bits=3),
    _one_digit,
)


def draw(layer: Layer, arithmetic: str, storage: Any, turn: int) -> Call:
    """Random codes, under an output scale that leaves most results unsaturated."""
    rng, style = np.random.default_rng(turn), SCALE_STYLES[turn % len(SCALE_STYLES)]
    operator, lowest = catalog.lookup(layer.op), np.iinfo(storage).min

    is_16x8 = storage == np.int16
    finer = 256 if is_16x8 else 1

    def zero_point() -> int:
        return 0 if is_16x8 else lowest + int(rng.integers(100, 156))

    def tensor(shape: tuple[int, ...], reach: int, qinfo: QuantInfo, kind: Any = storage) -> QArray:
        codes = (128 if kind == np.uint8 else 0) + rng.integers(1 - reach, reach, shape)
        return QArray(codes.astype(kind), qinfo)

    inputs: list[Any] = [
        tensor(shape, 128 * finer, QuantInfo(style(2 ** rng.uniform(-7, -4) / finer), zero_point()))
        for shape in layer.shapes
    ]
    if operator.channel_axis:
        shape = layer.shapes[1]
        channels = shape[operator.channel_axis(operator.defaults | layer.attrs)]
        # Small weights make the multiplier large. Without VNNI, ONNX Runtime is right to 7 bits.
        reach = int(rng.choice([2, 8, 64, 64 if arithmetic == "onnxruntime" else 128]))
        if storage != np.uint8:
            qinfo = QuantInfo(style(2 ** rng.uniform(-8, -7, channels if turn % 3 else None)))
        else:
            qinfo = QuantInfo(inputs[1].qinfo.scale, 128 + int(rng.integers(-1, 2)))
        bias = rng.integers(-50 * reach, 50 * reach, channels, np.int32)
        # With 16 bits, only depthwise convolutions insist on an int64 bias.
        if is_16x8 and (turn % 7 or layer.attrs.get("groups", 1) is None):
            bias = bias.astype(np.int64)
        inputs[1:] = tensor(shape, reach, qinfo, np.int8 if is_16x8 else storage), bias * finer
    call = operator.bind(tuple(inputs), layer.attrs | {"arithmetic": arithmetic})
    if (arithmetic, layer.op) == ("litert", "pool2d"):
        return call
    spread = np.sqrt(np.mean(operator.real_result(call) ** 2))
    scale = style(spread / rng.uniform(15, 60) / finer)
    return call.with_attrs(out_qinfo=QuantInfo(scale, zero_point()))


def calls(name: str, arithmetic: str, bits: int = 8) -> Iterator[tuple[str, Call]]:
    kinds = itertools.cycle(itertools.product(LAYERS[name], STORAGES[bits]))
    for turn, (layer, storage) in enumerate(kinds):
        yield layer.op, draw(layer, arithmetic, storage, turn)


def uses_runtime(target: str) -> bool:
    """The runtimes run on the CPU, so on a GPU only our own operators are in question."""
    return is_installed(target) and jax.default_backend() == "cpu"


def count(
    name: str, arithmetic: str, outputs: int, with_runtime: bool, bits: int = 8
) -> Counter[str]:
    """Unsaturated `outputs`, and by implementation the codes that differ, saturated or not."""
    counts = Counter[str]()
    for op, call in calls(name, arithmetic, bits):
        operator = catalog.lookup(op)
        kernels = {"ops": own_kernel(operator), "reference": operator.reference}
        if with_runtime:
            kernels["runtime"] = getattr(load_runtime(arithmetic), op)
        codes = {k: np.asarray(f(*call.inputs, **call.attrs).values) for k, f in kernels.items()}
        codes["nearest"] = operator.reference(
            *call.inputs, **call.attrs | {"arithmetic": None}
        ).values
        truth = codes.pop("runtime" if with_runtime else "reference")
        limits = np.iinfo(truth.dtype)
        counts["outputs"] += int(np.sum((truth > limits.min) & (truth < limits.max)))
        counts.update({side: int(np.sum(each != truth)) for side, each in codes.items()})
        if counts["outputs"] >= outputs:
            break
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outputs", type=int, default=10**6)
    parser.add_argument("--against", choices=("runtime", "reference"))
    parser.add_argument("--bits", type=int, choices=STORAGES, default=8)
    arguments = parser.parse_args()
    real = {
        name: arguments.against == "runtime" if arguments.against else uses_runtime(name)
        for name in RUNTIME_ARITHMETICS
    }
    rows = list(
        itertools.product(RUNTIME_ARITHMETICS if arguments.bits == 8 else ["litert"], LAYERS)
    )
    print(f"jaxval.ops on {jax.devices()[0].device_kind}. Codes that differ:\n")
    print("| arithmetic | operator | against | unsaturated outputs | ops | reference | nearest |")
    print("|---|---|---|--:|--:|--:|--:|")
    missed = 0
    with ThreadPoolExecutor(usable_cores()) as pool:
        counted = pool.map(
            lambda row: count(row[1], row[0], arguments.outputs, real[row[0]], arguments.bits), rows
        )
        for (arithmetic, name), counts in zip(rows, counted):
            against = "the runtime" if real[arithmetic] else "the reference"
            sides = ("outputs", "ops", "reference", "nearest")
            cells = (f"{counts[side]:,}" if side in counts else "" for side in sides)
            print("|", " | ".join([arithmetic, name, against, *cells]), "|", flush=True)
            missed += counts["ops"] + counts["reference"]
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
