"""Each float operator and its plain spec allow a kernel the same error."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jaxval
from jaxval import catalog
from jaxval.bounds.grid import grid_of
from jaxval.bounds.model import Model
from jaxval.core.dtypes import element_type
from jaxval.frontends.tracing import trace
from jaxval.graph.analysis import prepare
from jaxval.graph.context import Context
from jaxval.graph.evaluate import enclose

ROWS, IMAGE, VOLUME = (6, 64), (2, 8, 8, 8), (1, 4, 4, 4, 8)
HEADS = (1, 2, 16, 32)
INDICES = np.random.default_rng(0).integers(0, 6, (256, 64), np.int32)
COLUMNS = np.arange(64)


def stored(x, dtype):
    return x.astype(dtype).astype(x.dtype)


def pooled(x, window, start=0.0, combine=lax.add):
    return lax.reduce_window(x, start, combine, (1, *window, 1), (1, *window, 1), "VALID")


def convolved(x, w):
    axes = "DHW"[5 - x.ndim :]
    numbers = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    return lax.conv_general_dilated(x, w, (1,) * len(axes), "VALID", dimension_numbers=numbers)


def standardized(x, axes):
    centered = x - x.mean(axes, keepdims=True)
    return centered / jnp.sqrt((centered * centered).mean(axes, keepdims=True) + 1e-5)


def affine(y, scale, bias, dtype):
    return stored(stored(y, dtype) * scale, dtype) + bias


def attention(q, k, v, dtype):
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k) * (1 / math.sqrt(q.shape[-1]))
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return stored(weights / stored(weights, dtype).sum(-1, keepdims=True), dtype) @ v


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


def case(name, spec, *shapes, label="", **attrs):
    return name + (label and f"_{label}"), name, spec, shapes or (ROWS,), attrs


def activation(name, spec, *parameters):
    chosen = (name, *parameters) if parameters else name
    return case("activation", spec, label=name, activation=chosen)


def moved(name, *shapes, **attrs):
    """These round nothing, so jaxval's own operator is as plain a spec as any."""
    return case(name, lambda *xs: getattr(jaxval.ops, name)(*xs, **attrs), *shapes, **attrs)


UNARY = {
    **named(lax, "exp log rsqrt neg abs sin cos sqrt erf log1p expm1 floor ceil tanh logistic"),
    "round": jnp.round,
    "reciprocal": lambda x: 1 / x,
}
BINARY = {
    **named(lax, "add sub mul div pow"),
    **named(jnp, "minimum maximum equal not_equal less less_equal greater greater_equal"),
    "squared_difference": lambda x, y: (x - y) ** 2,
    "prelu": lambda x, slope: jnp.where(x < 0, x * slope, x),
}
POSITIVE = ("log", "rsqrt", "sqrt", "log1p", "pow", "activation_sqrt")
ROUNDED_ON_THE_WAY = ("attention", "layer_norm", "conv2d+add+activation+pool2d")
CASES = [
    *(case(name, spec) for name, spec in UNARY.items()),
    *(case(name, spec, ROWS, ROWS) for name, spec in BINARY.items()),
    case("select", jnp.where, np.arange(64) % 3 == 0, ROWS, ROWS),
    case("cast", lambda x: x.astype("float16"), to="float16"),
    activation("identity", lambda x: x),
    activation("linear", lambda x: 0.7 * x + 0.3, 0.7, 0.3),
    activation("relu", jax.nn.relu),
    activation("bounded_relu", jax.nn.relu6),
    activation("lu_bounded_relu", lambda x: jnp.clip(x, -0.4, 1.7), 1.7, -0.4),
    activation("leaky_relu", jax.nn.leaky_relu),
    activation("soft_relu", lambda x: jnp.maximum(x, 0) + jnp.log(1 + jnp.exp(-abs(x)))),
    activation("elu", lambda x: jnp.where(x > 0, x, jnp.exp(jnp.minimum(x, 0)) - 1)),
    activation("logistic", jax.nn.sigmoid),
    activation("tanh", jnp.tanh),
    activation("abs", jnp.abs),
    activation("square", jnp.square),
    activation("sqrt", jnp.sqrt),
    activation("hard_swish", lambda x: x * jax.nn.relu6(x + 3) / 6),
    activation("swish", jax.nn.silu),
    activation("gelu", lambda x: jax.nn.gelu(x, approximate=False)),
    activation("gelu_tanh", jax.nn.gelu),
    *(
        case(f"reduce_{name}", lambda x, name=name: getattr(jnp, name)(x, 1), axes=(1,))
        for name in ("sum", "mean", "prod", "min", "max")
    ),
    case("reduce_mean", lambda x: x.mean(1), (6, 77), label="of_77", axes=(1,)),
    case("argmin", lambda x: x.argmin(1), axis=1),
    case("argmax", lambda x: x.argmax(1), axis=1),
    case("cumsum", lambda x: x.cumsum(1), axis=1),
    case(
        "scatter",
        lambda x, at, new: x.at[at, COLUMNS].add(new),
        *(ROWS, INDICES, INDICES.shape),
        axis=0,
        reduction="add",
    ),
    case("gather", lambda x, at: x[at], ROWS, INDICES[0], axis=0),
    case(
        "pool2d", lambda x: pooled(x, (3, 3)) / 9, IMAGE, kind="avg", window=(3, 3), stride=(3, 3)
    ),
    case(
        "pool2d",
        lambda x: jnp.sqrt(pooled(x * x, (8, 7)) / 56),
        IMAGE,
        label="l2",
        kind="l2",
        window=(8, 7),
        stride=(8, 7),
    ),
    case(
        "pool3d",
        lambda x: pooled(x, (2, 2, 2), -np.inf, lax.max),
        VOLUME,
        kind="max",
        window=(2, 2, 2),
        stride=(2, 2, 2),
    ),
    case(
        "max_pool_with_indices",
        lambda x: pooled(x, (2, 2), -np.inf, lax.max),
        IMAGE,
        window=(2, 2),
        stride=(2, 2),
    ),
    case("matmul", jnp.matmul, ROWS, (64, 5)),
    case("fully_connected", lambda x, w, b: x @ w.T + b, ROWS, (5, 64), (5,)),
    case("conv2d", lambda x, w, b: convolved(x, w) + b, IMAGE, (3, 3, 8, 4), (4,)),
    case(
        "conv3d", lambda x, w: jnp.tanh(convolved(x, w)), VOLUME, (2, 2, 2, 8, 4), activation="tanh"
    ),
    case(
        "conv_transpose2d",
        lambda x, w: lax.conv_transpose(x, w, (2, 2), "VALID", transpose_kernel=True),
        *(IMAGE, (3, 3, 4, 8)),
        stride=(2, 2),
    ),
    case(
        "conv2d+add+activation+pool2d",
        lambda x, w, b, dtype: (
            pooled(
                stored(jax.nn.silu(stored(stored(convolved(x, w), dtype) + b, dtype)), dtype),
                (2, 2),
            )
            / 4
        ),
        *(IMAGE, (3, 3, 8, 4), (4,)),
        activation="swish",
        kind="avg",
    ),
    case("softmax", jax.nn.softmax),
    case("log_softmax", jax.nn.log_softmax),
    case("attention", attention, HEADS, HEADS, HEADS),
    case(
        "layer_norm",
        lambda x, s, b, dtype: affine(standardized(x, 1), s, b, dtype),
        ROWS,
        (64,),
        (64,),
    ),
    case("rms_norm", lambda x: x / jnp.sqrt((x * x).mean(1, keepdims=True) + 1e-5), epsilon=1e-5),
    case("instance_norm", lambda x: standardized(x, (1, 2)), IMAGE),
    case(
        "group_norm",
        lambda x: standardized(x.reshape(2, 64, 2, 4), (1, 3)).reshape(IMAGE),
        IMAGE,
        groups=2,
    ),
    case(
        "batch_norm",
        lambda x, mean, variance: (x - mean) / jnp.sqrt(variance + 1e-5),
        *(IMAGE, (8,), np.linspace(0.5, 2, 8)),
    ),
    case("l2_normalize", lambda x: x / jnp.sqrt((x * x).sum(1, keepdims=True))),
    moved("space_to_batch", IMAGE, block=(2, 2)),
    moved("batch_to_space", (4, 2, 2, 3), block=(2, 2)),
    moved("space_to_depth", IMAGE, block=2),
    moved("depth_to_space", IMAGE, block=2),
    moved("channel_shuffle", IMAGE, groups=2),
    moved("pad", padding=((1, 2), (0, 3))),
    moved("concatenate", ROWS, ROWS, axis=0),
    moved("strided_slice", begin=(1, 2), end=(5, 60), stride=(2, 3)),
    moved("transpose", permutation=(1, 0)),
    moved("tile", repeats=(2, 1)),
    moved("reverse", axes=(1,)),
]
# quantize gives codes. resize is allowed an error in its positions, which a spec has as constants.
# Grouped weights may be dequantized in several ways, of which a spec writes down one.
WITHOUT_A_SPEC = {"quantize", "dynamic_quantize", "resize", "quantize_blocks", "weight_only_matmul"}
# An operator takes a bias or a square as one more term of its sum, and a spec as a step of its own.
TOLERANCE = {"fully_connected": 0.05, "conv2d": 0.05, "pool2d_l2": 0.05}


def allowance(enclosure, dtype):
    """How far from the exact value a result may lie, its last rounding included."""
    rounding = grid_of(np.dtype(dtype)).spacing(enclosure.value) / 2
    return (enclosure.high - enclosure.low) / 2 + rounding


class AllowanceTest(parameterized.TestCase):
    @parameterized.named_parameters(
        (f"{label}_{dtype}", label, *rest, dtype)
        for label, *rest in CASES
        for dtype in ("float32", "bfloat16")
    )
    def test_same_as_the_spec(self, label, name, spec, shapes, attrs, dtype):
        rng, storage = np.random.default_rng(0), element_type(dtype).storage
        inputs = [x if isinstance(x, np.ndarray) else rng.standard_normal(x) for x in shapes]
        inputs[0] = abs(inputs[0]) if label in POSITIVE else inputs[0]
        inputs = [x.astype(storage) if x.dtype == np.float64 else x for x in inputs]
        operator, model = catalog.lookup(name), Model("keep")
        call = operator.bind(tuple(inputs), attrs)
        result = operator.output_specs(call)[0].storage

        def in_float32(*arrays):
            wide = (x.astype("float32") if x.dtype == storage else x for x in arrays)
            given = {"dtype": storage} if label in ROUNDED_ON_THE_WAY else {}
            return spec(*wide, **given).astype(result)

        (of_spec,) = enclose(prepare(trace(in_float32, *inputs).graph), inputs, Context(model))
        with np.errstate(all="ignore"):
            own = operator.bound(call, model)
        own = own[0] if isinstance(own, tuple) else own
        ours, theirs = allowance(own, result), allowance(of_spec, result)
        if name != "cast":  # whose enclosure is already rounded
            np.testing.assert_array_less(abs(own.value - of_spec.value), ours / 4 + 1e-7)
        np.testing.assert_allclose(ours, theirs, rtol=TOLERANCE.get(label, 0.01))

    def test_declared_operands_are_narrowed_once_in_a_chain(self):
        x, w = np.random.default_rng(0).standard_normal((2, 6, 64), np.float32)
        widths = []
        for name, bias in (
            ("fully_connected", ()),
            ("fully_connected+add+activation", (x[0, :6],)),
        ):
            operator = catalog.lookup(name)
            call = operator.bind((x, w, *bias), {"activation": "identity"})
            widths.append(allowance(operator.bound(call, Model(operands="tf32")), "float32"))
        np.testing.assert_allclose(*widths, rtol=0.01)

    def test_a_flushed_reciprocal_passes_everywhere(self):
        a, b, y = np.float32([[1e38, 3], [2e38, 4], [0, 0.75]])
        self.assertFalse(jaxval.compare("div", y, a, b).failed)
        self.assertEmpty(jaxval.check_function(lambda a, b: y, jnp.divide, a, b).failures)

    def test_a_running_mean_of_a_row_that_is_judged_in_parts(self):
        x, mean = np.eye(1, 2**20, dtype=np.float32), np.float32(1)
        for count in np.arange(2, x.size + 1, dtype=np.float32):
            mean -= mean / count
        self.assertFalse(jaxval.compare("reduce_mean", np.array([mean]), x, axes=[1]).failed)

    def test_every_float_operator_is_here(self):
        names = {name for name, each in catalog.operators().items() if "float32" in each.dtypes}
        self.assertEqual(names - {name for _, name, *_ in CASES}, WITHOUT_A_SPEC)

    def test_zero_for_a_far_logistic_fails_everywhere(self):
        x, zero = np.float32([-20, 0.5, 3]), np.float32([0, 1, 1])
        y = np.float32(1 / (1 + np.exp(-np.float64(x)))) * zero
        self.assertEqual(jaxval.compare("logistic", y, x).status, "fail")
        self.assertEqual(jaxval.compare("activation", y, x, activation="logistic").status, "fail")
        for spec in (jax.nn.sigmoid, lambda x: jnp.where(x < 9, jax.nn.sigmoid(x), 0)):
            self.assertNotEmpty(jaxval.check_function(lambda x: y, spec, x).failures)


if __name__ == "__main__":
    absltest.main()
