"""Each primitive's rule against XLA: its output lies within the bound, and a wrong one does not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jaxval
from jaxval.bounds.model import Model
from jaxval.core.call import OutputSpec
from jaxval.frontends.tracing import trace
from jaxval.graph import control
from jaxval.graph.analysis import prepare
from jaxval.graph.context import Context
from jaxval.graph.evaluate import enclose, require_supported
from jaxval.graph.rules import RULES
from jaxval.verdict.elements import compare_elements

SHAPE = (6, 8)
INDICES = np.array([[5, 0, 2], [2, -1, 9]])


def whole(x):
    return (x * 16).astype(jnp.int32)


def unit(x):
    return x / 8


def as_float8(x):
    """Without the barrier, XLA on a GPU drops a cast that is undone: see docs/deviations.md."""
    return lax.optimization_barrier(x.astype(jnp.float8_e4m3fn))


def image(x):
    return x.reshape(2, 2, 3, 4)


def convolved(x, y, shape=(4, 2, 2, 3), **options):
    defaults = {"window_strides": (1, 1), "padding": "SAME", "precision": "highest"}
    return lax.conv_general_dilated(image(x), jnp.resize(y, shape), **defaults | options)


def pooled(start, combine, **options):
    window = {"window_dimensions": (2, 3), "window_strides": (1, 2), "padding": ((1, 0), (1, 1))}
    return lambda x, y: lax.reduce_window(x, np.array(start, x.dtype), combine, **window | options)


def pulled_back(function):
    def gradient(x, y):
        result, pullback = jax.vjp(lambda x: function(x, y), x)
        return pullback(jnp.resize(y, result.shape))

    return gradient


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))


def halved_until_small(x):
    return lax.while_loop(lambda c: jnp.abs(c).max() > 0.3, lambda c: c / 2, x)


def each(module, names, prepare=lambda x: x):
    present = (name for name in names.split() if hasattr(module, name))
    return {n: lambda x, y, n=n: getattr(module, n)(prepare(x)) for n in present}


def pairs(module, names, prepare=lambda x: x, prefix=""):
    return {
        prefix + n: lambda x, y, n=n: getattr(module, n)(prepare(x), prepare(y))
        for n in names.split()
    }


def scatters(names):
    return {
        f"scatter_{n}": lambda x, y, n=n: getattr(x.at[INDICES.ravel()], n)(y)
        for n in names.split()
    }


dot = functools.partial(jnp.einsum, precision="highest")
FUNCTIONS = {
    **each(jnp, "negative abs square exp exp2 expm1 tanh sin cos tan arctan sinh cosh arcsinh"),
    **each(jnp, "cbrt floor ceil round trunc sign signbit isnan isfinite reciprocal sort argsort"),
    **each(jnp, "log log2 log10 log1p sqrt", jnp.abs),
    **each(jnp, "arcsin arccos arctanh", unit),
    **each(jnp, "arccosh", lambda x: 1 + jnp.abs(x)),
    **each(jnp, "sum mean var std prod max min argmax argmin cumsum cumprod median tril flip"),
    **each(lax, "erf erfc logistic cummax cummin cumlogsumexp stop_gradient optimization_barrier"),
    **each(lax, "exp2m1 one_minus_square"),
    **each(lax, "rsqrt log2p1", jnp.abs),
    **each(lax, "population_count clz bitwise_not", whole),
    **each(jax.nn, "relu relu6 gelu silu softplus elu selu mish hard_swish log_sigmoid glu"),
    **each(jax.nn, "leaky_relu soft_sign softmax log_softmax logsumexp standardize"),
    **pairs(jnp, "add subtract multiply divide maximum minimum arctan2 logaddexp hypot copysign"),
    **pairs(jnp, "fmod less less_equal greater greater_equal equal not_equal nextafter"),
    **pairs(jnp, "add subtract multiply floor_divide remainder maximum minimum", whole, "int_"),
    **pairs(lax, "bitwise_and bitwise_or bitwise_xor div rem", whole, "int_"),
    **pairs(lax, "shift_left shift_right_logical shift_right_arithmetic", whole),
    **pairs(jnp, "logical_and logical_or logical_xor", lambda x: x > 0),
    **scatters("set add subtract multiply max min"),
    "power": lambda x, y: jnp.abs(x) ** y,
    "integer_pow": lambda x, y: (x**3, x**-2, x**4, whole(x) ** 3, jnp.square(whole(x))),
    "round_away": lambda x, y: lax.round(x * 4),
    "clamp": lambda x, y: lax.clamp(-jnp.abs(y), x, jnp.abs(y)),
    "where": lambda x, y: jnp.where(x > y, x, y * y),
    "guarded_log": lambda x, y: jnp.where(x > 0, jnp.log(x), 0),
    "select_n": lambda x, y: lax.select_n(jnp.abs(whole(x)) % 3, x, y, x * y),
    "truths": lambda x, y: ((x > 1).any(0), (x > -1).all(1), jnp.bitwise_xor.reduce(whole(x))),
    "casts": lambda x, y: [x.astype(t) for t in (jnp.float16, jnp.bfloat16, jnp.int8, bool)],
    "float8": lambda x, y: [(x * 200).astype(t) for t in (jnp.float8_e4m3fn, jnp.float8_e5m2)],
    "float8_round_trip": lambda x, y: as_float8(x).astype(x.dtype) * y,
    "reduce_precision": lambda x, y: lax.reduce_precision(x, 5, 4),
    "bitcast": lambda x, y: lax.bitcast_convert_type(whole(x), jnp.uint8),
    "shapes": lambda x, y: (x.T, x[::2, 1:], x[None].squeeze(0), lax.reshape(x, (48,), (1, 0))),
    "joins": lambda x, y: (jnp.stack([x, y], 1), jnp.concatenate([x, y]), jnp.tile(x, (2, 1))),
    "splits": lambda x, y: (jnp.split(x, [3], 1), jnp.unstack(y), jnp.roll(x, 3), jnp.copy(x)),
    "pad": lambda x, y: lax.pad(x, y[0, 0], ((1, -2, 1), (-1, 2, 0))),
    "iota": lambda x, y: x + jnp.arange(8, dtype=x.dtype),
    "take": lambda x, y: [jnp.take(x, INDICES, 0, mode=mode) for mode in ("clip", "fill")],
    "take_along_axis": lambda x, y: jnp.take_along_axis(x, jnp.argsort(y, 1), 1),
    "batched_gather": lambda x, y: jax.vmap(lambda row, i: row[i])(x, jnp.arange(6)),
    "dynamic_slice": lambda x, y: lax.dynamic_slice(x, (whole(y[0, 0]), 7), (2, 3)),
    "dynamic_update": lambda x, y: lax.dynamic_update_slice(x, y[:2, :3], (5, 1)),
    "segment_sum": lambda x, y: jax.ops.segment_sum(x, INDICES.ravel(), 6),
    "one_hot": lambda x, y: jax.nn.one_hot(x.argmax(1), 8, dtype=x.dtype) * y,
    "top_k": lambda x, y: lax.top_k(x, 3),
    "sort_by_two_keys": lambda x, y: lax.sort((jnp.round(x), y, x), 0, num_keys=2),
    "searchsorted": lambda x, y: jnp.searchsorted(jnp.sort(x[0]), y),
    "reversed_cumsum": lambda x, y: lax.cumsum(x, 1, reverse=True),
    "dot": lambda x, y: dot("ik,jk->ij", x, y),
    "batched_dot": lambda x, y: dot("abcd,aecd->eab", image(x), image(y)),
    "outer": lambda x, y: dot("i,j->ij", x[0], y[:, 0]),
    "int_dot": lambda x, y: jnp.dot(whole(x), whole(y).T),
    "ragged_dot": lambda x, y: lax.ragged_dot(
        x, y.reshape(3, 8, 2), np.int32([2, 0, 3]), "highest"
    ),
    "conv": convolved,
    "conv_dilated": functools.partial(
        convolved,
        window_strides=(2, 1),
        padding=((1, 2), (-1, 3)),
        lhs_dilation=(2, 2),
        rhs_dilation=(1, 2),
    ),
    "conv_grouped": functools.partial(convolved, shape=(4, 1, 2, 3), feature_group_count=2),
    "conv_last": functools.partial(
        convolved, shape=(2, 2, 4, 3), dimension_numbers=("NHWC", "HWIO", "NHWC")
    ),
    "window_sum": pooled(0.0, lax.add, window_dilation=(2, 1), base_dilation=(1, 2)),
    "window_max": pooled(-np.inf, lax.max),
    "window_min": pooled(np.inf, lax.min),
    "window_product": pooled(1.0, lambda a, b: a * b),
    "own_reduction": lambda x, y: lax.reduce(x, jnp.zeros((), x.dtype), jnp.hypot, (1,)),
    "max_pool_gradient": pulled_back(pooled(-np.inf, lax.max)),
    "max_pool_tangent": lambda x, y: jax.jvp(lambda x: pooled(-np.inf, lax.max)(x, y), [x], [y]),
    "conv_weight_gradient": pulled_back(
        lambda w, x: convolved(x, w, (4, 1, 2, 3), feature_group_count=2)
    ),
    "max_gradient": pulled_back(lambda x, y: x.max(1) + jnp.maximum(x, y).sum(1)),
    "tanh_gradient": pulled_back(lambda x, y: jnp.tanh(x)),
    "custom_vjp": pulled_back(lambda x, y: doubled(x) * x),
    "nested_calls": lambda x, y: jax.jit(jax.checkpoint(doubled))(x),
    "scan": lambda x, y: lax.scan(lambda c, r: (c * y[0] + r, c), y[1], x, reverse=True),
    "fori_loop": lambda x, y: lax.fori_loop(0, 3, lambda i, c: c + y[i], x),
    "while": lambda x, y: halved_until_small(x),
    "batched_while": lambda x, y: jax.vmap(halved_until_small)(x),
    "cond": lambda x, y: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, y),
    "switch": lambda x, y: lax.switch(whole(x[0, 0]) % 3, [jnp.sin, jnp.abs, jnp.exp], y),
    "platform": lambda x, y: lax.platform_dependent(x, tpu=jnp.abs, default=jnp.abs),
    "empty_axes": lambda x, y: (x[:0].sum(0) + y, dot("ik,jk->ij", x[:, :0], y[:, :0]), x[:0] * 2),
}


def inputs(dtype, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(SHAPE).astype(jnp.dtype(dtype)) for _ in "xy"]


def bounds(function, *arrays):
    program = trace(function, *arrays).graph
    require_supported(program)
    return enclose(prepare(program), arrays, Context())


@np.errstate(all="ignore")
def wrong(output, enclosure):
    output = np.asarray(output)
    found = compare_elements(
        output, enclosure, OutputSpec(output.shape, output.dtype.name), Model()
    ).wrong
    return np.zeros(output.shape, bool) if found is None else found


def spoiled(output, is_coarse):
    output = np.asarray(output)
    if output.dtype == bool:
        return ~output
    is_narrow = is_coarse or output.dtype.itemsize < 4 or output.dtype.kind != "f"
    with np.errstate(all="ignore"):
        return (output + 1 + np.abs(output) if is_narrow else output * 1.001 + 1e-3).astype(
            output.dtype
        )


class PrimitivesTest(parameterized.TestCase):
    @parameterized.named_parameters((name, name) for name in FUNCTIONS)
    def test_agrees_with_xla(self, name):
        def variants(x, y, half_x, half_y):
            calls = [(x, y), (x * 0.7 + 0.01, y * 1.3), (half_x, half_y)]
            return [jax.tree.leaves(FUNCTIONS[name](*call)) for call in calls]

        arrays = [*inputs("float32"), *inputs("bfloat16")]
        outputs = jax.jit(variants)(*arrays)
        enclosures = bounds(variants, *arrays)
        for i, (output, enclosure) in enumerate(zip(jax.tree.leaves(outputs), enclosures)):
            self.assertEqual(wrong(output, enclosure).sum(), 0, f"output {i}")
        for i, (output, enclosure) in enumerate(zip([*outputs[0], *outputs[1]], enclosures)):
            if output.size:
                other = spoiled(output, name in ("float8_round_trip", "reduce_precision"))
                self.assertGreater(wrong(other, enclosure).mean(), 0.4, f"output {i}")

    def test_every_rule_is_tried(self):
        arrays = inputs("float32")
        programs = (prepare(trace(f, *arrays).graph).graph for f in FUNCTIONS.values())
        tried = {step.name for program in programs for step in program.all_steps()}
        # These come from some releases of JAX only.
        optional = {
            *("empty", "fma", "exp2m1", "log2p1", "log2", "one_minus_square", "tile", "stack"),
            *("lt_to", "le_to", "eq_to", "polynomial"),
        }
        self.assertEmpty({*RULES, *control.RULES} - tried - optional)

    @parameterized.parameters(
        (jnp.linalg.cholesky, "'cholesky'"),
        (lambda x: jnp.fft.fft(x).real, "complex64"),
        (lambda x: x * jax.random.normal(jax.random.key(0), x.shape), "'random_"),
        (lambda x: x.at[0].apply(jnp.sin), "with update_jaxpr"),
    )
    def test_unknown_primitive_is_named_with_its_line(self, function, name):
        def spec(x):
            return lax.map(function, x)

        with self.assertRaisesRegex(jaxval.UsageError, rf"{name}.*test_rules.py:\d+"):
            bounds(spec, np.ones((2, 3, 3), np.float32))


class DoubtTest(parameterized.TestCase):
    """x * 0.1 * 10 is within rounding of x, and may lie on either side of it."""

    @parameterized.named_parameters(
        ("floor", jnp.floor, (2, 3), (1, 4)),
        ("cast", lambda x: x.astype(jnp.int32), (2, 3), (1, 4)),
        ("select", lambda x: jnp.where(x < 3, 5.0, 6.0), (5, 6), (4, 7)),
        ("cond", lambda x: lax.cond(x < 3, lambda: 5.0, lambda: 6.0), (5, 6), (4, 7)),
        ("while", lambda x: lax.while_loop(lambda c: c < x, lambda c: c + 1, 0.0), (3, 4), (2, 5)),
        ("argmax", lambda x: jnp.stack([0.0, x, 3.0, 1.0]).argmax(), (1, 2), (0, 3)),
        ("argsort", lambda x: jnp.argsort(jnp.stack([0.0, x, 3.0, 9.0]))[1], (1, 2), (0, 3)),
        ("top_k", lambda x: lax.top_k(jnp.stack([0.0, x, 3.0, 9.0]), 2)[1][1], (1, 2), (0, 3)),
        ("gather", lambda x: jnp.arange(5.0)[x.astype(jnp.int32)], (2, 3), (-1, 5)),
        ("root", lambda x: jnp.sqrt(x - 3), (0, np.nan), ()),
    )
    def test_both_outcomes_pass(self, function, allowed, refused):
        def spec(x):
            return function(x * 0.1 * 10)

        dtype = jax.eval_shape(spec, np.float32(3)).dtype
        (enclosure,) = bounds(spec, np.float32(3))
        for value in (*allowed, *refused):
            self.assertEqual(wrong(np.array(value, dtype), enclosure), value in refused, value)

    def test_a_clear_comparison_has_one_outcome(self):
        (enclosure,) = bounds(lambda x: jnp.where(x * 0.1 * 10 < 3, 5.0, 6.0), np.float32(2.999))
        self.assertFalse(wrong(np.float32(5), enclosure))
        self.assertTrue(wrong(np.float32(6), enclosure))


class RangeTest(parameterized.TestCase):
    @parameterized.product(
        name=["softmax", "log_softmax", "logsumexp", "gelu", "softplus", "var", "dot", "divide"],
        dtype=["float32", "float16"],
    )
    def test_extreme_inputs_agree_with_xla(self, name, dtype):
        info, rng = jnp.finfo(dtype), np.random.default_rng(0)
        edges = [0, np.inf, -np.inf, np.nan, info.max, -info.max, info.tiny, 90, -200]
        compiled = jax.jit(FUNCTIONS[name])
        for edge in edges:
            arrays = [
                np.where(rng.random(SHAPE) < 0.1, edge, x).astype(dtype) for x in inputs(dtype)
            ]
            (enclosure,) = bounds(FUNCTIONS[name], *arrays)
            self.assertFalse(wrong(compiled(*arrays), enclosure).any(), edge)

    @parameterized.parameters(
        *("int_add", "int_div", "shift_right_arithmetic", "fmod", "arctan2", "float8_round_trip"),
        *("top_k", "searchsorted", "conv_dilated", "max_gradient", "max_pool_gradient", "cond"),
    )
    def test_doubtful_operands_agree_with_xla_on_every_fill(self, name):
        def spec(x, y, a, b):
            # Without the barrier, top_k truncates a fused bfloat16 operand from JAX 0.11 on.
            doubtful = lax.optimization_barrier(jnp.exp(a / 4) - b * b)
            return FUNCTIONS[name](x, y), FUNCTIONS[name](doubtful, a * b)

        described = [jaxval.Input(SHAPE, t) for t in ("float32", "bfloat16") for _ in "xy"]
        # On the GPU, XLA adds or drops products of zero and infinity in these.
        device = "cpu" if name in ("conv_dilated", "max_gradient") else None
        report = jaxval.check_function(
            jax.jit(spec), spec, *described, opt_in="nonfinite", device=device
        )
        # On such operands an integer's bound may be too wide for ok, but it must still hold.
        self.assertEmpty(report.failures)
        self.assertGreater(sum(result.ok for result in report.results), len(report.results) / 2)

    @parameterized.parameters(
        (lax.erfc, np.linspace(4, 9, 999, dtype="float32")),
        (lax.sinh, np.linspace(0.3, 0.6, 99999, dtype="float32")),
        (lax.exp, np.linspace(16, 80, 999).astype(jnp.bfloat16)),
        (lax.expm1, np.float16([-2e-7, 6e-8, 0.5])),
        (lambda x: x**0.5, np.float16([-np.inf, 2, 3])),
        (lambda x: x**3.0, np.float16([0.003101, 2, 3])),
    )
    def test_a_last_step_has_room_for_how_xla_computes_it(self, function, x):
        (enclosure,) = bounds(function, x)
        self.assertFalse(wrong(jax.jit(function)(x), enclosure).any())

    def test_a_masked_infinity_may_give_zero_or_nan(self):
        x, keep = np.float32([np.inf, np.inf, 2]), np.array([False, False, True])
        (enclosure,) = bounds(lambda x, keep: x * keep.astype(x.dtype), x, keep)
        self.assertEqual(list(wrong(np.float32([0, np.nan, 0]), enclosure)), [False, False, True])

    def test_an_overflow_on_the_way_does_not_spoil_the_result(self):
        (enclosure,) = bounds(lambda x: 1 / (1 + jnp.exp(-x)), np.float32([-100, -1000]))
        self.assertFalse(wrong(np.float32([0, 0]), enclosure).any())
        self.assertTrue(wrong(np.float32([np.nan, 1e-30]), enclosure).all())

    def test_blocks_give_what_the_whole_does(self):
        x = np.random.default_rng(0).standard_normal((3, 300, 200)).astype(np.float32)

        def spec(x, y):
            return jax.nn.softmax(jnp.tanh(x) * y * 0.3) @ x[..., :200, :]

        (whole,), (part,) = bounds(spec, x, x[:1]), bounds(spec, x[2, :200], x[0, :200])
        np.testing.assert_allclose(whole.high[2, :200], part.high, atol=1e-13)

    def test_an_intermediate_cast_allows_rounding_without_demanding_it(self):
        x = np.float32([1.001, 1.999])
        (enclosure,) = bounds(lambda x: x.astype(jnp.bfloat16).astype(jnp.float32), x)
        for right in (x, np.float32([1, 2])):
            self.assertFalse(wrong(right, enclosure).any())
        self.assertTrue(wrong(x * np.float32(1.005), enclosure).all())


if __name__ == "__main__":
    absltest.main()
