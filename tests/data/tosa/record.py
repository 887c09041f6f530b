"""Records what TOSA's reference model gives for layers that end in a single-rounding RESCALE.

python record.py OUT.npz [ROWS]

Run it in an environment that has `tosa-tools`. It does not use jaxval.
"""

import math
import subprocess
import sys
import tempfile
from fractions import Fraction
from pathlib import Path

import numpy as np

TOOLS = Path(sys.executable).parent
CHANNELS = 8


class Graph:
    """A function in TOSA's MLIR dialect. A value is its name, its shape and its element type."""

    def __init__(self, x):
        self.x, self.lines = x, []
        self.input = "%x", x.shape, f"i{8 * x.itemsize}"

    def op(self, name, operands, shape, element, attributes=""):
        value = f"%v{len(self.lines)}", shape, element
        names, types = ", ".join(x[0] for x in operands), ", ".join(map(type_of, operands))
        self.lines.append(
            f'{value[0]} = "tosa.{name}"({names}) {{{attributes}}} : ({types}) -> {type_of(value)}'
        )
        return value

    def constant(self, values, element):
        values = np.atleast_1d(values)
        dense = f"values = dense<{values.tolist()}> : {type_of(('', values.shape, element))}"
        return self.op("const", [], values.shape, element, dense)

    def rescale(self, x, multipliers, element, zero_in=0, zero_out=0):
        is_wide = x[2] == "i48"
        mantissas, shifts = zip(*(split(each, is_wide) for each in np.ravel(multipliers)))
        operands = [
            x,
            self.constant(mantissas, "i16" if is_wide else "i32"),
            self.constant(shifts, "i8"),
            self.constant(zero_in, x[2]),
            self.constant(zero_out, element),
        ]
        flags = {"scale32": not is_wide, "per_channel": len(shifts) > 1}
        flags |= {"input_unsigned": False, "output_unsigned": False}
        words = [f"{name} = {str(flag).lower()}" for name, flag in flags.items()]
        words.append("rounding_mode = #tosa.rounding_mode<SINGLE_ROUND>")
        return self.op("rescale", operands, x[1], element, ", ".join(words))

    def run(self, y):
        head = f"func.func @main(%x: {type_of(self.input)}) -> {type_of(y)} {{"
        text = "\n".join([head, *self.lines, f"return {y[0]} : {type_of(y)}", "}"])
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "graph.mlir").write_text(text)
            np.save(Path(folder, "x.npy"), self.x)
            for tool, arguments in (
                ("tosa-translate", "--serialize graph.mlir -o graph.tosa"),
                (
                    "tosa_reference_model",
                    "--tosa_file graph.tosa --flatbuffer_dir . --output_dir . --ifm_file x.npy "
                    "--ofm_file y.npy --ifm_name TosaInput_0 --ofm_name TosaOutput_0",
                ),
            ):
                subprocess.run([TOOLS / tool, *arguments.split()], cwd=folder, check=True)
            return np.load(Path(folder, "y.npy")).astype(f"int{y[2][1:]}")


def type_of(value):
    return "tensor<" + "x".join(map(str, (*value[1], value[2]))) + ">"


def split(multiplier, is_wide):
    """As a converter has it: 31 bits, which are rounded again to 15 for a 48-bit sum."""
    fraction, exponent = math.frexp(multiplier)
    mantissa = math.floor(Fraction(fraction) * 2**31 + Fraction(1, 2))
    if mantissa == 2**31:
        mantissa, exponent = 2**30, exponent + 1
    if is_wide:
        return min((mantissa + 2**15) >> 16, 2**15 - 1), 15 - exponent
    return mantissa, 31 - exponent


def scales(rng, size, count=None):
    """Every other one has three bits, so that results fall on ties."""
    values = size * 2 ** rng.uniform(-1, 1, count or 1)
    fraction, exponent = np.frexp(values[::2])
    values[::2] = np.ldexp(np.round(fraction * 8), exponent - 3)
    return np.float64(np.float32(values if count else values[0]))


def codes(rng, shape, bits):
    return rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, f"int{bits}")


def requantize(rng, rows, bits):
    multiplier = scales(rng, 2.0 ** rng.integers(-22, 2, 4 * CHANNELS), 4 * CHANNELS)
    reach = np.minimum(1.1 * 2 ** (bits - 1) / multiplier, 2**31 - 1)
    x = np.int32(rng.uniform(-1, 1, (rows, len(reach))) * reach)
    graph, zero = Graph(x), -7 * (bits == 8)
    y = graph.rescale(graph.input, multiplier, f"i{bits}", zero_out=zero)
    return {"x": x, "multiplier": multiplier, "out_zero": zero, "y": graph.run(y)}


def convolution(rng, rows, bits, taps):
    x, w = codes(rng, (1, rows, 4, 3), bits), codes(rng, (CHANNELS, taps, taps, 3), 8) // 32
    bias = rng.integers(-(2**bits), 2**bits, CHANNELS, np.int32 if bits == 8 else np.int64)
    x_zero, out_zero = (5, -7) if bits == 8 else (0, 0)
    x_scale, w_scale, out_scale = 2.0**-5, scales(rng, 2.0**-6, CHANNELS), taps // 2 + 1.0
    out_scale *= 2.0**-8
    graph, sums = Graph(x), "i32" if bits == 8 else "i48"
    operands = [graph.input, graph.constant(w, "i8"), graph.constant(bias, sums)]
    operands += [graph.constant(x_zero, f"i{bits}"), graph.constant(0, "i8")]
    geometry = {"pad": [taps // 2] * 4, "stride": [1, 1], "dilation": [1, 1]}
    words = [f"{name} = array<i64: {str(each)[1:-1]}>" for name, each in geometry.items()]
    attributes = ", ".join([*words, f"acc_type = {sums}"])
    total = graph.op("conv2d", operands, (*x.shape[:3], CHANNELS), sums, attributes)
    y = graph.run(graph.rescale(total, x_scale * w_scale / out_scale, f"i{bits}", 0, out_zero))
    recorded = {"x": x, "x_scale": x_scale, "x_zero": x_zero, "bias": bias, "y": y}
    recorded |= {"w": w.transpose(1, 2, 3, 0), "w_scale": w_scale, "w_zero": 0}
    return recorded | {"out_scale": out_scale, "out_zero": out_zero}


def elementwise(rng, rows, bits, name):
    x, w = codes(rng, (2, rows, 4 * CHANNELS), bits)
    zeros = (5, -3, -7) if bits == 8 else (0, 0, 0)
    x_scale, w_scale = 5 * 2.0**-7, 3 * 2.0**-7
    w, out_scale = (w, 2.0**-4) if name == "add" else (w >> (bits - 4), 2.0**-7)
    if name == "add":
        common = 2 * max(x_scale, w_scale) / 2 ** (20 if bits == 8 else 15)
        factors, unit = (x_scale / common, w_scale / common), common
    else:
        factors, unit = (1.0, 1.0), x_scale * w_scale
    graph = Graph(x)
    operands = graph.input, graph.constant(w, f"i{bits}")
    operands = [graph.rescale(v, m, "i32", z) for v, m, z in zip(operands, factors, zeros)]
    shift = [graph.constant(0, "i8")] if name == "mul" else []
    total = graph.op(name, operands + shift, x.shape, "i32")
    y = graph.run(graph.rescale(total, unit / out_scale, f"i{bits}", 0, zeros[2]))
    recorded = {"x": x, "x_scale": x_scale, "x_zero": zeros[0], "y": y}
    recorded |= {"w": w, "w_scale": w_scale, "w_zero": zeros[1]}
    return recorded | {"out_scale": out_scale, "out_zero": zeros[2]}


def main(path, rows="24"):
    rng, rows, arrays = np.random.default_rng(0), int(rows), {}
    for bits in (8, 16):
        cases = {
            "requantize": requantize(rng, rows, bits),
            "conv2d": convolution(rng, rows, bits, taps=3),
            "fully_connected": convolution(rng, rows, bits, taps=1),
            "add": elementwise(rng, rows, bits, "add"),
            "mul": elementwise(rng, rows, bits, "mul"),
        }
        for op, case in cases.items():
            arrays |= {f"{op}.{bits}.{name}": value for name, value in case.items()}
    np.savez_compressed(path, **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
