"""NumPy kernels for the block formats. Each is right, unless it is given a `fault`."""

import ml_dtypes
import numpy as np

F32, E4M3, E2M1 = np.float32, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
E8M0 = ml_dtypes.float8_e8m0fnu
FORMATS = {
    "mxfp8_e4m3": (E4M3, 32),
    "mxfp8_e5m2": (ml_dtypes.float8_e5m2, 32),
    "mxfp4": (E2M1, 32),
    "nvfp4": (E2M1, 16),
    "fp8_1x128": (E4M3, 128),
    "fp8_128x128": (E4M3, 128),
}


def quantize_blocks(x, *, format, rule="floor", fault=""):
    """It chooses as other libraries do: reciprocals, subnormal scales and a floor under amax."""
    if format == "fp8_128x128":
        raise NotImplementedError(format)
    dtype, length = FORMATS[format]
    top, size = F32(ml_dtypes.finfo(dtype).max), x.shape[-1]
    blocks = np.pad(x.astype(F32), [(0, 0)] * (x.ndim - 1) + [(0, -size % length)])
    blocks = blocks.reshape(*x.shape[:-1], -1, length)
    if fault == "last partial block dropped" and size % length:
        blocks[..., -1, :] = 0
    amax = (blocks if fault == "signed maximum" else np.abs(blocks)).max(-1, keepdims=True)
    if format == "nvfp4":
        scale = np.minimum(amax * (1 / top), 448).astype(E4M3)
        used = amax / top if fault == "unrounded scale" else scale.astype(F32)
    elif format == "fp8_1x128":
        scale = used = np.maximum(amax, 0 if fault == "no floor" else F32(1e-10)) * (1 / top)
    else:
        wide = amax.astype(np.float64)
        exponent = np.floor(np.log2(wide)) - np.floor(np.log2(top))
        if (rule == "rceil") != (fault == "wrong rule"):
            exponent = np.ceil(np.log2(wide / top))
        used = np.exp2(np.clip(exponent, -127, 127)).astype(F32)
        scale = used.astype(E8M0)
    used = np.roll(used, 1, -2) if fault == "neighbouring scale" else used
    steps = (
        blocks
        * (1 if fault == "no floor" else used != 0)
        / np.where(used, used, fault != "no floor")
    )
    steps = steps if fault == "no saturation" else np.clip(steps, -top, top)
    steps = steps * F32(1 - 2**-23) if fault == "ties toward zero" else steps
    return steps.astype(dtype).reshape(*x.shape[:-1], -1)[..., :size], scale[..., 0]


def scaled_matmul(a, b, a_scale, b_scale, *, format, to="float32", fault=""):
    """As tensor cores do it: the sum of each block is scaled."""
    length, total = FORMATS[format][1], np.zeros((len(a), len(b)), F32)
    a, b, a_scale, b_scale = (x.astype(F32) for x in (a, b, a_scale, b_scale))
    if format == "fp8_128x128":
        b_scale = b_scale[np.arange(len(b)) // 128 * (fault != "first rows' scale")]
    if fault == "neighbouring scale":
        b_scale = np.roll(b_scale, 1, 1)
    if fault == "subnormal codes flushed":
        a = np.where(np.abs(a) < F32(ml_dtypes.finfo(FORMATS[format][0]).tiny), 0, a)
    if fault == "float16 scales":
        a_scale = a_scale.astype(np.float16).astype(F32)
    count = a.shape[1] // length if fault == "last partial block dropped" else a_scale.shape[1]
    for i in range(count):
        part = slice(i * length, (i + 1) * length)
        total += a[:, part] @ b[:, part].T * (a_scale[:, i, None] * b_scale[:, i])
    return total.astype(to)


def weight_only_matmul(x, w, scale, zero_point=None, *, bits, group_size, way="", fault=""):
    size, shifts = x.shape[-1], np.arange(0, 8, bits)
    shifts = shifts[::-1] if fault == "nibble order" else shifts
    codes = (w[..., None] >> shifts & 2**bits - 1).reshape(len(w), -1)[:, :size].astype(F32)
    if zero_point is None or fault == "zero point ignored":
        zero_point = np.full(scale.shape, 2 ** (bits - 1))
    group = np.arange(size) // group_size
    if fault == "last partial group":
        group = np.minimum(group, max(size // group_size - 1, 0))
    scale, zero = scale.astype(F32)[:, group], zero_point.astype(F32)[:, group]
    zero += fault == "zero point off by one"
    wide = x.astype(F32)
    if way == "zero points last":
        return (wide @ (codes * scale).T - wide @ (zero * scale).T).astype(x.dtype)
    if way == "fused multiply-add":
        weights = codes * scale.astype(float) - (zero * scale).astype(x.dtype).astype(float)
    else:
        weights = (codes - zero) * scale
    return (wide @ weights.astype(x.dtype).astype(F32).T).astype(x.dtype)
