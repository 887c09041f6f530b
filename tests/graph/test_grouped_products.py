"""Specs with ragged and block-scaled products, against JAX's own results and NumPy kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxval
from jaxval import Input
from jaxval.frontends.tracing import trace
from jaxval.graph.analysis import prepare
from jaxval.graph.context import Context
from jaxval.graph.drawing import Draws
from jaxval.graph.evaluate import enclose
from jaxval.graph.tiling import Part
from tests.graph.test_rules import wrong

E4M3, E2M1, E8M0 = jnp.float8_e4m3fn, jnp.float4_e2m1fn, jnp.float8_e8m0fnu
ROWS, DEPTH, COLUMNS, GROUPS = 23, 12, 5, 4
SIZES = np.int32([9, 0, 1, 10])

ragged_dot = functools.partial(lax.ragged_dot, precision="highest")


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def prepared(spec, *arrays):
    return prepare(trace(spec, *arrays, is_spec=True).graph)


def bound(spec, *arrays):
    (enclosure,) = enclose(prepared(spec, *arrays), arrays, Context())
    return enclosure


def assert_holds_sharply(spec, *arrays, output=None):
    output = np.asarray(jax.jit(spec)(*arrays) if output is None else output)
    enclosure = bound(spec, *arrays)
    assert not wrong(output, enclosure).any()
    assert wrong(output * np.float32(1.001) + np.float32(1e-3), enclosure).mean() > 0.9


def general(contracted, batched, ragged, grouped=()):
    numbers = lax.RaggedDotDimensionNumbers((contracted, batched), [ragged], grouped)
    return lambda x, w, sizes: lax.ragged_dot_general(x, w, sizes, numbers, "highest")


def some_sizes(rng, shape):
    """Some groups are empty, and some rows are in none."""
    return rng.multinomial(ROWS, rng.dirichlet([0.5] * (shape[-1] + 1)), shape[:-1])[..., :-1]


def experts(x, w, sizes, shift=0, expert=lambda group: group, rest=0, operand=np.float32):
    out, start = np.full((len(x), w.shape[2]), rest, np.float32), 0
    for group, end in enumerate(np.cumsum(sizes) + shift * (np.arange(len(sizes)) == 0)):
        rows, weights = (a.astype(operand) for a in (x[start:end], w[expert(group)]))
        out[start:end], start = rows.astype(np.float32) @ weights.astype(np.float32), end
    return out.astype(x.dtype)


def weight_gradients(x, y, sizes, shift=0):
    ends = np.cumsum(sizes)
    return np.stack([x[a : b + shift].T @ y[a : b + shift] for a, b in zip(ends - sizes, ends)])


by_terms = general(([0], [0]), ([], []), 0)
DRAWN = Input((GROUPS,), np.int32, draw=some_sizes)


def check_experts(kernel, sizes=DRAWN, dtype=np.float32):
    inputs = Input((ROWS, DEPTH), dtype), Input((GROUPS, DEPTH, COLUMNS), dtype)
    return jaxval.check_function(kernel, ragged_dot, *inputs, sizes, arrays="numpy")


@pytest.mark.parametrize(
    ("spec", "left", "right", "sizes"),
    [
        (general(([0], [1]), ([], []), 1, [2]), (3, ROWS), (5, 3, 4), (4,)),
        (general(([2], [2]), ([0], [1]), 1, [0]), (2, ROWS, 3), (4, 2, 3, 5), (2, 4)),
        (general(([4], [1]), ([1], [3]), 2, [0]), (3, 2, ROWS, 2, 5), (4, 5, 6, 2), (2, 3, 4)),
        (general(([2], [1]), ([], []), 1, [0]), (2, ROWS, 3), (4, 3, 5), (4,)),
        (by_terms, (ROWS, 3), (ROWS, 5), (4,)),
        (
            general(([3, 1, 2], [1, 3, 2]), ([0], [0]), 1),
            (2, ROWS, 2, 3),
            (2, 3, 2, ROWS),
            (2, 3, 4),
        ),
        (general(([2], [1]), ([0], [0]), 0), (ROWS, 2, 3), (ROWS, 3, 5), (4,)),
    ],
)
def test_each_mode_means_what_it_does_in_jax(spec, left, right, sizes):
    sizes = some_sizes(np.random.default_rng(1), sizes).astype(np.int32)
    assert_holds_sharply(spec, normal(*left), normal(*right), sizes)


@pytest.mark.parametrize(("dtype", "sizes"), [(np.float32, DRAWN), (jnp.bfloat16, SIZES)])
def test_a_right_kernel_passes(dtype, sizes):
    check_experts(experts, sizes, dtype).assert_ok()


@pytest.mark.parametrize(
    "fault",
    [
        {"shift": -1},
        {"expert": lambda group: min(group, 2)},
        {"rest": 1e-6},
        {"operand": np.float16},
    ],
    ids=["boundary", "expert", "rows past the end", "narrow operands"],
)
def test_a_faulty_kernel_fails(fault):
    assert check_experts(functools.partial(experts, **fault), SIZES).failures


@pytest.mark.parametrize("shift", [0, 1])
def test_weight_gradients(shift):
    kernel = functools.partial(weight_gradients, shift=shift)
    inputs = Input((ROWS, DEPTH)), Input((ROWS, COLUMNS)), DRAWN
    assert jaxval.check_function(kernel, by_terms, *inputs, arrays="numpy").ok == (not shift)


def test_gradients_of_a_spec():
    def dense(x, w, sizes):
        group = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(ROWS), side="right")
        weights = w.at[group].get(mode="fill", fill_value=0)
        return jnp.einsum("mk,mkn->mn", x, weights, precision="highest")

    inputs = Input((ROWS, DEPTH)), Input((GROUPS, DEPTH, COLUMNS)), DRAWN
    jaxval.check_function(jax.jit(dense), ragged_dot, *inputs, gradients=True).assert_ok()


def test_a_small_group_has_the_bound_of_a_short_sum():
    x, y = normal(4000, 3), normal(4000, 5)
    alone = bound(lambda x, y: jnp.dot(x.T, y), x[:3], y[:3])
    among_others = bound(by_terms, x, y, np.int32([3, 3997]))
    np.testing.assert_allclose(among_others.high[0] - among_others.low[0], alone.high - alone.low)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_what_is_not_finite_stays_in_its_group(value):
    x, w, y = normal(ROWS, DEPTH), normal(GROUPS, DEPTH, COLUMNS), normal(ROWS, COLUMNS)
    x[9, 0] = x[-1] = w[1] = y[-1] = value
    scale = np.float32(0.3)  # so that an operand has a radius
    assert_holds_sharply(
        lambda x, *rest: ragged_dot(x * scale, *rest),
        x,
        w,
        SIZES,
        output=experts(x * scale, w, SIZES),
    )
    assert_holds_sharply(by_terms, x, y, SIZES, output=weight_gradients(x, y, SIZES))


@pytest.mark.parametrize("sizes", [[9, -3, 5, 2], [9, 9, 9, 9]])
def test_sizes_that_do_not_fit_leave_the_result_open(sizes):
    arrays = normal(ROWS, DEPTH), normal(GROUPS, DEPTH, COLUMNS), np.int32(sizes)
    assert not wrong(np.full((ROWS, COLUMNS), 1e9, np.float32), bound(ragged_dot, *arrays)).any()


def test_undescribed_sizes_share_out_the_rows():
    def kernel(x, w, sizes):
        assert sizes.min() >= 0 and sizes.sum() == len(x)
        return experts(x, w, sizes)

    inputs = Input(("m", DEPTH)), Input((GROUPS, DEPTH, COLUMNS)), Input((GROUPS,), np.int32)
    jaxval.check_function(kernel, ragged_dot, *inputs, arrays="numpy").assert_ok()
    assert check_experts(functools.partial(experts, shift=-1), inputs[2]).failures


@pytest.mark.parametrize("sizes", [SIZES - 1, Input((GROUPS,), np.int32, within=(9, 20))])
def test_an_input_of_sizes_that_do_not_fit_is_refused(sizes):
    with pytest.raises(jaxval.UsageError, match=f"add up to at most {ROWS}"):
        check_experts(experts, sizes)


def test_a_size_in_doubt_allows_both_groupings():
    def spec(x, w, size):
        first = (size * 0.1 * 10).astype(np.int32)
        return ragged_dot(x, w, jnp.stack([first, ROWS - first]))

    arrays = x, w, _ = normal(ROWS, DEPTH), normal(2, DEPTH, COLUMNS), np.float32(3)
    result = Draws(prepared(spec, *arrays), arrays, Context()).drawn(Part(0), seed=0)
    for first in (2, 3):
        output = experts(x, w, [first, ROWS - first])
        assert not wrong(output, bound(spec, *arrays)).any()
        assert any(np.allclose(draw, output, atol=1e-3) for draw in result.draws)


def test_integer_products_are_exact():
    x, w = ((40 * a).astype(np.int8) for a in (normal(ROWS, DEPTH), normal(GROUPS, DEPTH, COLUMNS)))
    spec = functools.partial(lax.ragged_dot, preferred_element_type=np.int32)
    enclosure = bound(spec, x, w, SIZES)
    assert np.all((enclosure.low == spec(x, w, SIZES)) & (enclosure.low == enclosure.high))


def test_a_group_offset_is_refused():
    spec = functools.partial(ragged_dot, group_offset=1)
    arrays = normal(ROWS, DEPTH), normal(GROUPS, DEPTH, COLUMNS), SIZES
    with pytest.raises(jaxval.UsageError, match="'ragged_dot_general' with group_offset"):
        jaxval.check_function(experts, spec, *arrays)


def test_an_audit_judges_it():
    arrays = normal(ROWS, DEPTH), normal(GROUPS, DEPTH, COLUMNS), SIZES
    jaxval.audit(ragged_dot, *arrays).assert_ok()


def scaled_dot(x, y, x_scale, y_scale, dimensions=(((2,), (2,)), ((0,), (0,)))):
    options = {"dimension_numbers": dimensions, "preferred_element_type": np.float32}
    return lax.scaled_dot(x, y, lhs_scale=x_scale, rhs_scale=y_scale, **options)


def blockwise(x, y, x_scale, y_scale, shift=0, partial=np.float32):
    """As tensor cores do it: each block's sum is scaled afterwards."""
    x, y, x_scale, y_scale = (a.astype(np.float32) for a in (x, y, x_scale, y_scale))
    x, y = (a.reshape(*scale.shape, -1) for a, scale in ((x, x_scale), (y, y_scale)))
    sums = np.einsum("bmgk,bngk->bmng", x, y).astype(partial).astype(np.float32)
    return (sums * x_scale[:, :, None] * np.roll(y_scale, shift, -1)[:, None]).sum(-1)


def check_scaled(kernel, spec, dtype, scale_dtype):
    operands = (Input((2, rows, 48), dtype) for rows in (5, 7))
    scales = (Input((2, rows, 3), scale_dtype, positive=True) for rows in (5, 7))
    return jaxval.check_function(kernel, spec, *operands, *scales, arrays="numpy")


@pytest.mark.parametrize(
    ("spec", "dtypes"),
    [(scaled_dot, (E4M3, E8M0)), (scaled_dot, (E2M1, E4M3)), (jax.nn.scaled_matmul, (E4M3, E8M0))],
)
def test_block_scales(spec, dtypes):
    check_scaled(blockwise, spec, *dtypes).assert_ok()
    assert check_scaled(functools.partial(blockwise, shift=1), spec, *dtypes).failures


def test_exact_scaling_allows_no_rounding_to_bfloat16():
    kernel = functools.partial(blockwise, partial=jnp.bfloat16)
    assert not check_scaled(kernel, scaled_dot, E4M3, E8M0).ok


def test_scales_along_two_axes_and_no_scale():
    def spec(x, y, scale):
        return scaled_dot(x, y, scale, None, (((0, 2), (1, 0)), ((), ())))

    scale = np.abs(normal(2, 5, 3)).astype(E8M0)
    assert_holds_sharply(spec, normal(4, 5, 6, dtype=E4M3), normal(6, 4, 7, dtype=E4M3), scale)


def test_wide_operands_are_rounded_as_jax_rounds_them():
    arrays = (
        normal(2, 5, 8),
        normal(2, 7, 8, dtype=E4M3),
        normal(2, 5, 2),
        normal(2, 7, 4, dtype=E4M3),
    )
    assert not wrong(scaled_dot(*arrays), bound(scaled_dot, *arrays)).any()
