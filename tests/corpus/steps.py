"""Interchangeable pieces of arithmetic. The faulty ones say so."""

import numpy as np

# Rounding


def round_half_away(x):
    whole = np.trunc(x)
    return whole + np.copysign(np.abs(x - whole) >= 0.5, x)


def keep_bits(x, bits, rounding=np.rint):
    """`x` with `bits` significant bits: 11 for TF32 and float16, 8 for bfloat16."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(rounding(np.ldexp(fraction, bits)), exponent - bits)


def flush(x, smallest_normal=2.0**-126):
    return np.where(np.abs(x) < smallest_normal, np.copysign(0, x), x)


def by_reciprocal(total, count):
    return total * (1 / np.asarray(count, total.dtype))


# Tiles


def tail(length, tile):
    """What is left after the last full tile. Empty without one: that input takes a scalar path."""
    return slice(length - length % tile if length > tile else length, length)


def tiled(terms, tile):
    """Splits the last axis into (tiles, tile), filling the last tile with zeros."""
    padding = [(0, 0)] * (terms.ndim - 1) + [(0, -terms.shape[-1] % tile)]
    return np.pad(terms, padding).reshape(*terms.shape[:-1], -1, tile)


# Sums over the last axis


def pairwise(terms):
    return np.ascontiguousarray(terms).sum(-1)


def sequential(terms, accumulator=None):
    return np.cumsum(terms, -1, accumulator)[..., -1].astype(terms.dtype)


def backwards(terms):
    return sequential(terms[..., ::-1])


def in_eight_lanes(terms):
    return sequential(tiled(terms, 8).sum(-2))


def in_blocks_of_64(terms):
    return sequential(tiled(terms, 64).sum(-1))


def smallest_first(terms):
    return sequential(np.take_along_axis(terms, np.abs(terms).argsort(-1), -1))


# Requantization: integers times a real multiplier, rounded to whole output steps


def in_float64(integers, multiplier):
    return np.rint(integers * multiplier)


def float32_ties_even(integers, multiplier):
    return np.rint(integers.astype(np.float32) * np.float32(multiplier))


def float32_ties_away(integers, multiplier):
    return round_half_away(integers.astype(np.float32) * np.float32(multiplier))


def single_rounding(integers, multiplier):
    product, exponent = fixed_point_product(integers, multiplier)
    return shift_half_up(product, 31 - exponent)


def double_rounding(integers, multiplier):
    """gemmlowp: a rounding high multiply, then a right shift with ties away from zero."""
    product, exponent = fixed_point_product(integers, multiplier)
    high = shift_half_up(product, 31 - np.maximum(exponent, 0))
    return np.where(exponent < 0, np.sign(high) * shift_half_up(np.abs(high), -exponent), high)


def fixed_point_product(integers, multiplier):
    if np.abs(integers).max() > 2**31:
        raise NotImplementedError("the accumulator must fit int32")
    fraction, exponent = np.frexp(np.float64(multiplier))
    return integers * np.rint(fraction * 2**31).astype(np.int64), exponent.astype(np.int64)


def shift_half_up(integers, shift):
    # Beyond these limits the result saturates, or is zero, either way.
    shift = np.clip(shift, 1, 63)
    return (integers + (1 << (shift - 1))) >> shift


def truncating(integers, multiplier):
    """Faulty: a cast where a rounding belongs."""
    return np.trunc(integers * multiplier)


def coarse_multiplier(bits):
    """Faulty: the multiplier keeps only `bits` significant bits."""
    return lambda integers, multiplier: in_float64(integers, keep_bits(multiplier, bits))


def without_left_shift(integers, multiplier):
    """Faulty: a multiplier of 1 or more loses its exponent."""
    return in_float64(integers, np.where(multiplier < 1, multiplier, np.frexp(multiplier)[0]))
