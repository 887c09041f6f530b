"""Records what torchao makes of our fills: `python -m tests.blocks.record_torchao`."""

import numpy as np

from jaxval.cases.block_fills import quantizer_inputs
from jaxval.cases.draw import Draw, Request
from jaxval.targets.guards import in_torch
from tests import support

FILE = support.ROOT / "tests" / "data" / "torchao_blocks.npz"
QUANTIZERS = [
    *(
        {"format": format, "rule": rule}
        for format in ("mxfp8_e4m3", "mxfp8_e5m2", "mxfp4")
        for rule in ("floor", "rceil")
    ),
    *({"format": "nvfp4", "tensor_scale": scale} for scale in (None, 0.011)),
    {"format": "fp8_1x128"},
    {"format": "fp8_128x128"},
]


def label(attrs):
    return "_".join(map(str, attrs.values()))


def inputs(attrs, rows=1):
    """Without the blocks on which torchao departs from the formulas, as the docs list them."""
    attrs, shape = {"axis": -1, "tensor_scale": None} | attrs, (rows, 128)

    def filled(fill, dtype):
        draw = Draw(np.random.default_rng(0), shape, dtype, terms=32)
        return quantizer_inputs(Request(fill, (shape,), attrs, False, draw))[0].astype(np.float32)

    fills = ["normal", "block_ties", "uneven_blocks", "binades", "limits"]
    parts = [filled(fill, dtype) for fill in fills for dtype in ("float32", "bfloat16")]
    parts.append(filled("block_edges", "bfloat16"))
    if attrs["format"] == "fp8_128x128":
        return np.resize(np.concatenate(parts[:6]), (128 * rows, 256))
    if attrs["format"] != "fp8_1x128":
        parts += [filled("zero_blocks", "float32"), parts[0] * np.where(parts[0] > 2, np.inf, 1)]
    return np.concatenate(parts).astype(np.float32)


def in_torchao(x, format, rule="floor", tensor_scale=None):
    """The bits of the elements and of the scales, and the dequantized values."""
    import torch
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
    from torchao.quantization import quant_primitives as primitives

    x = in_torch(x)
    if format.startswith("mx"):
        names = {"mxfp8_e4m3": "float8_e4m3fn", "mxfp8_e5m2": "float8_e5m2"}
        dtype = getattr(torch, names.get(format, "float4_e2m1fn_x2"))
        scale, codes = mx_tensor.to_mx(x, dtype, 32, mx_tensor.ScaleCalculationMode(rule))
        real = mx_tensor.to_dtype(codes, scale, dtype, 32, torch.float32)
    elif format == "nvfp4":
        outer = tensor_scale and torch.tensor(tensor_scale)
        tensor = nvfp4_tensor.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=outer)
        codes, scale, real = tensor.qdata, tensor.scale, tensor.dequantize(torch.float32)
    else:
        scale = primitives._choose_scale_float8(x, [128 if format == "fp8_128x128" else 1, 128])
        codes = primitives._quantize_affine_float8(x, scale)
        real = primitives._dequantize_affine_float8(codes, scale)
    codes, scale = (each.view(torch.uint8).numpy() for each in (codes, scale))
    if format.endswith("fp4"):
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(x.shape)
    return codes, scale, real.numpy()


def groups_in_torchao(x, symmetric):
    """The scales, zero points and codes of uint4 groups of 32."""
    import torch
    from torchao.quantization import quant_primitives as primitives

    x, how = in_torch(x), primitives.MappingType["SYMMETRIC" if symmetric else "ASYMMETRIC"]
    scale, zero_point = primitives.choose_qparams_affine(x, how, (1, 32), torch.uint8, 0, 15)
    codes = primitives.quantize_affine(x, (1, 32), scale, zero_point, torch.uint8, 0, 15)
    return scale.numpy(), zero_point.numpy(), codes.numpy()


if __name__ == "__main__":
    import torchao

    arrays = {"version": np.array(torchao.__version__)}
    for attrs in QUANTIZERS:
        x = inputs(attrs)
        arrays |= {f"{label(attrs)}/{i}": y for i, y in enumerate([x, *in_torchao(x, **attrs)])}
    x = np.random.default_rng(0).standard_normal((8, 64), np.float32)
    x += np.float32([0, 0, 0, 0, 1, -1, 4, -4])[:, None]
    for symmetric in (False, True):
        found = [x, *groups_in_torchao(x, symmetric)]
        arrays |= {f"groups_{symmetric}/{i}": y for i, y in enumerate(found)}
    np.savez_compressed(FILE, **arrays)
