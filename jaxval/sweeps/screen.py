"""The device's share of a 32-bit sweep: it scores every output, and sums up each block.

The screen is a program of its own that takes the kernel's finished output, so XLA cannot fuse or
simplify one against the other. It decides nothing: `cleared` says which blocks it may vouch for,
and NumPy judges every input of all the others.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxval import catalog
from jaxval.catalog import Operator
from jaxval.core.call import Call
from jaxval.core.dtypes import FLOAT32
from jaxval.quant.wide import widen, with_64_bits
from jaxval.sweeps.domain import Domain
from jaxval.sweeps.measure import Measured
from jaxval.targets.direct import own_kernel

Function = Callable[[jax.Array], jax.Array]

NEAREST = 0.5
"""No correctly rounded output scores more, and every other output does."""
_NOT_NEAREST = NEAREST + 2.0**-20
_LARGEST_SCORE = 2.0**1000
_OVERFLOW = (2 - FLOAT32.unit) * 2.0**127
# A score's lowest bits are given up to say where it lies, so that one max finds both.
_COLUMN_BITS = 16
_IS_NEAREST, _IS_FLUSHED, _TAG = 1 << _COLUMN_BITS, 2 << _COLUMN_BITS, (4 << _COLUMN_BITS) - 1
# The screen may be off by this share of a block's allowance, and is assumed to be.
_SCREEN_ERROR = 1 / 64
_FLOAT64_NOISE = 2.0**-16


class Blocks(NamedTuple):
    """A row for each block. Its samples are its worst, first and last inputs, and a random one."""

    score: np.ndarray
    nearest: np.ndarray
    flushed: np.ndarray
    columns: np.ndarray
    """Where the samples lie in the block."""
    outputs: np.ndarray
    expected: np.ndarray
    """The screen's own float64 value at each sample."""


@functools.partial(jax.jit, static_argnums=(0, 1))
def device_inputs(domain: Domain, count: int, start: np.uint32) -> jax.Array:
    """`Domain.run`, made on the device."""
    return _inputs(domain, lax.iota(np.uint32, count) + start)


@with_64_bits
def float64_function(operator: Operator, template: Call) -> Function | None:
    """Our own operator as a function of float64, if it is one."""
    (spec,) = operator.output_specs(template)
    if not catalog.is_builtin(operator) or spec.dtype != template.dtype:
        return None
    traced = getattr(own_kernel(operator), "__wrapped__", None)
    if traced is None:
        return None
    function = functools.partial(traced, **template.attrs)
    try:
        result = jax.eval_shape(function, jax.ShapeDtypeStruct((1,), np.float64))
    except (TypeError, ValueError):
        return None
    return function if result.dtype == np.float64 else None


def make_screen(
    function: Function, domain: Domain, block: int, may_flush: bool, signed_zero: bool
) -> Callable[[np.uint32, jax.Array, np.ndarray], Blocks]:
    """A function of a run's first input number, its outputs, and a random column of each block."""

    def expected_at(numbers: jax.Array) -> jax.Array:
        return function(_widened(_inputs(domain, numbers)))

    def screen(start: jax.Array, outputs: jax.Array, random: jax.Array) -> tuple[jax.Array, ...]:
        outputs = outputs.reshape(-1, block)
        row, column = (lax.broadcasted_iota(np.uint32, outputs.shape, axis) for axis in (0, 1))
        expected = expected_at(start + row * block + column)
        if outputs.dtype == np.float32:
            score, is_flushed = _float_score(_widened(outputs), expected, may_flush, signed_zero)
        else:
            score, is_flushed = jnp.abs(widen(outputs) - expected), jnp.zeros(outputs.shape, bool)
        tag = jnp.where(is_flushed, _IS_FLUSHED, jnp.where(score <= NEAREST, _IS_NEAREST, 0))
        # As normal, finite floats the keys have a vector max on CPUs that lack one for int64.
        keys = _bits(jnp.where(score < _LARGEST_SCORE, score, _LARGEST_SCORE) + 1) & ~_TAG
        keys = lax.bitcast_convert_type(keys | tag | column, np.float64)
        top, tags = _bits(keys.max(1)), _bits(keys).astype(np.int32)
        # One sum counts both flags: the nearest in its low 16 bits, and the flushed above them.
        counts = ((tags & _IS_NEAREST) >> _COLUMN_BITS | (tags & _IS_FLUSHED) >> 1).sum(1, np.int32)
        worst = (top & (block - 1)).astype(np.uint32)
        columns = jnp.stack([worst, 0 * worst, 0 * worst + (block - 1), random], 1)
        return (
            lax.bitcast_convert_type(top & ~_TAG, np.float64) - 1,
            counts & 0xFFFF,
            counts >> 16,
            columns,
            jnp.take_along_axis(outputs, columns, 1, mode="promise_in_bounds"),
            expected_at(start + row[:, :1] * block + columns),
        )

    compiled = with_64_bits(jax.jit(screen))
    return lambda *arguments: Blocks(*jax.device_get(compiled(*arguments)))


def _float_score(
    actual: jax.Array, expected: jax.Array, may_flush: bool, signed_zero: bool
) -> tuple[jax.Array, jax.Array]:
    """The error in ULP, infinite for a mismatch of another kind, and where a zero is a flush."""
    size = jnp.abs(expected)
    # 1 / ULP is built from float64's bits: 52 of fraction, under an exponent with a bias of 1023.
    # float32 has 23 bits of fraction, and exponents from -126 to 127.
    exponent = jnp.clip(_bits(size) >> 52, 1023 - 126, 1023 + 127)
    per_ulp = lax.bitcast_convert_type((2 * 1023 + 23 - exponent) << 52, np.float64)
    steps, exact_steps = actual * per_ulp, expected * per_ulp
    error = jnp.abs(steps - exact_steps)
    # Just below a power of two, half a ULP away is a whole step.
    is_nearest = (error <= NEAREST) & (steps == jnp.floor(steps))
    score = jnp.where(is_nearest, error, jnp.maximum(error, _NOT_NEAREST))
    is_same = (actual == expected * np.inf) | (jnp.isnan(actual) & jnp.isnan(expected))
    is_ordinary = (size < _OVERFLOW) & jnp.isfinite(actual)
    score = jnp.where(is_ordinary, score, jnp.where(is_same & ~(size < _OVERFLOW), 0.0, np.inf))
    if signed_zero:
        is_zero = (actual == 0) & (expected == 0)
        score = jnp.where(is_zero & (_bits(actual) != _bits(expected)), np.inf, score)
    is_flushed = may_flush & (actual == 0) & (size < FLOAT32.tiny) & (error > NEAREST)
    return jnp.where(is_flushed, 0.0, score), is_flushed


def _inputs(domain: Domain, numbers: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(numbers * np.uint32(domain.stride), domain.storage)


def _widened(x: jax.Array) -> jax.Array:
    """Exact for subnormals too, which a CPU's own conversion reads as zero."""
    if x.dtype != np.float32:
        return widen(x)
    bits = lax.bitcast_convert_type(x, np.int32)
    magnitude = bits & 0x7FFFFFFF
    small = widen(magnitude) * FLOAT32.smallest
    return jnp.where(magnitude < 1 << 23, jnp.where(bits < 0, -small, small), widen(x))


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.int64)


@np.errstate(all="ignore")
def cleared(blocks: Blocks, samples: Measured) -> np.ndarray:
    """A mask of the blocks whose samples pass, and whose worst score is safely inside the bound."""
    shape = blocks.columns.shape
    allowance = _least_allowance(samples, shape)
    disagreement = _disagreement(blocks.expected.reshape(-1), samples).reshape(shape).max(1)
    return (
        ~samples.is_wrong.reshape(shape).any(1)
        & (disagreement <= allowance * _SCREEN_ERROR / 2 + _FLOAT64_NOISE)
        & (blocks.score <= np.maximum(allowance * (1 - _SCREEN_ERROR), NEAREST))
    )


def _least_allowance(samples: Measured, shape: tuple[int, ...]) -> np.ndarray:
    """The ULP that the catalogue's bound allows throughout each block, not counting its rounding.

    Where the samples differ, so may the inputs between them: by as much again, and at most by the
    factor of two with which a ULP jumps between binades.
    """
    value, low, high = samples.enclosure.value, samples.enclosure.low, samples.enclosure.high
    ulps = np.nan_to_num(np.minimum(value - low, high - value) / samples.grid.spacing(value))
    # An overflow or a NaN scores zero or infinity, so it needs no allowance and shows none.
    ulps = np.where(np.isfinite(samples.grid.limit(value)), ulps, np.nan).reshape(shape)
    least, most = np.fmin.reduce(ulps, 1), np.fmax.reduce(ulps, 1)
    return np.nan_to_num(np.maximum(least - (most - least), least / 2))


def _disagreement(screened: np.ndarray, samples: Measured) -> np.ndarray:
    """How many ULP the screen's values are from the reference's."""
    value, grid = samples.enclosure.value, samples.grid
    ulps = np.abs(screened - value) / grid.spacing(value)
    is_same_special = (np.isnan(screened) & np.isnan(value)) | (
        np.isinf(grid.limit(value)) & (grid.limit(screened) == grid.limit(value))
    )
    if samples.enclosure.signed_zero:
        ulps[(value == 0) & (np.signbit(screened) != np.signbit(value))] = np.inf
    return np.where(is_same_special, 0.0, np.where(np.isnan(ulps), np.inf, ulps))
