"""What a device does with floating point, found by running small programs on it.

Every input is an argument of the compiled program, so that XLA cannot fold the answer on the host.
"""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxval.core.dtypes import BFLOAT16, FLOAT32, FLOATS, FORMATS, TF32, element_type
from jaxval.core.errors import choose
from jaxval.targets.device import Device, find_device

Function = Callable[..., jax.Array | np.ndarray]

_HALVES = ("float16", "bfloat16")
_NAMES = {FLOAT32.precision: "float32", TF32.precision: "TF32", BFLOAT16.precision: "bfloat16"}
_SAMPLES = 2**16


def probe(device: str | None = None) -> dict[str, str]:
    """Measures what a device does with floats: TF32, subnormals, accumulators and more.

    Returns a sentence for each topic. `device` is "cpu" or "gpu", by default the best one present.
    """
    return dict(measurements(probed_device(device)))


def probed_device(device: str | None) -> Device:
    return find_device(device and choose("device", device, ("cpu", "gpu")), "jax")


def measurements(device: Device) -> Iterator[tuple[str, str]]:
    for topic, measure in _probes():
        try:
            with jax.default_device(device.handle):
                answer = measure()
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            answer = f"not available: {first_line[:120]}"
        yield topic, answer


def _probes() -> Iterator[tuple[str, Callable[[], str]]]:
    bind = functools.partial
    highest = bind(jnp.matmul, precision="highest")
    yield "float32 matmul", bind(operand_bits, jnp.matmul, 512)
    yield "float32 matmul, highest", bind(operand_bits, highest, 512)
    for channels in (8, 512):
        yield f"float32 conv, {channels} channels", bind(operand_bits, _convolve_rows, channels)
    for dtype in FLOATS:
        yield f"{dtype} subnormals", bind(subnormals, jnp.multiply, dtype)
    yield "a * b + c", bind(fusion, lambda a, b, c: a * b + c)
    yield "x / y", bind(rounding, jnp.divide, np.divide, (_SAMPLES,), (_SAMPLES,))
    yield "x / scalar", bind(rounding, jnp.divide, np.divide, (_SAMPLES,), ())
    yield "sqrt(x)", bind(rounding, jnp.sqrt, np.sqrt, (_SAMPLES,))
    for dtype in _HALVES:
        yield f"float32 -> {dtype} -> float32", bind(round_trip, _cast_and_back, dtype)
    for dtype in _HALVES:
        for name, add_rows in _SUMS.items():
            yield f"{dtype} {name}", bind(accumulator, add_rows, dtype)
    widening = bind(jnp.matmul, preferred_element_type=np.float32)
    yield "bfloat16 matmul to float32", bind(drift, widening)
    for name, multiply in (("matmul", jnp.matmul), ("conv", _convolve_rows)):
        widening = bind(multiply, preferred_element_type=np.int32)
        yield f"int8 {name}", bind(integer_products, widening)
    yield "float32 -> int32", _conversions


def operand_bits(multiply: Function, size: int) -> str:
    """1 + 2^-k times one comes back whole only if the operands keep k + 1 bits."""
    places = np.arange(1, FLOAT32.precision)
    x = np.resize(1 + 2.0**-places, (1024, size)).astype(np.float32)
    lost = _run(multiply, x, np.eye(size, dtype=np.float32)) != x
    bits = int(np.resize(places, x.shape)[lost].min(initial=FLOAT32.precision))
    name = f" ({_NAMES[bits]})" if bits in _NAMES else ""
    return f"operands keep {bits} bits{name}"


def subnormals(multiply: Function, dtype: str) -> str:
    tiny = FORMATS[dtype].tiny
    x, factors = np.array([[tiny / 4, tiny], [8, 0.25]]).astype(element_type(dtype).storage)
    products = _run(multiply, x, factors).astype(np.float64)
    flushed = [name for name, y in zip(("inputs", "results"), products) if y == 0]
    return f"{' and '.join(flushed)} are flushed to zero" if flushed else "kept"


def fusion(multiply_add: Function) -> str:
    """With c = -round(a * b), only a fused multiply-add leaves anything."""
    a, b = _mantissas((_SAMPLES,), (_SAMPLES,))
    return "fused: one rounding" if _run(multiply_add, a, b, -(a * b)).any() else "two roundings"


def rounding(function: Function, exact: Function, *shapes: tuple[int, ...]) -> str:
    inputs = _mantissas(*shapes)
    steps = np.abs(_run(function, *inputs).view(np.int32) - exact(*inputs).view(np.int32))
    if not steps.any():
        return f"correctly rounded on all {steps.size:,} inputs"
    return f"{np.mean(steps > 0):.1%} differ from IEEE, by up to {steps.max()} ULP"


def round_trip(cast_and_back: Function, dtype: str) -> str:
    (x,) = _mantissas((_SAMPLES,))
    y = _run(functools.partial(cast_and_back, dtype=element_type(dtype).storage), x)
    if np.array_equal(y, x):
        return "the casts are dropped"
    is_nearest = np.array_equal(y, x.astype(element_type(dtype).storage).astype(np.float32))
    return "rounds to nearest" if is_nearest else "rounds, but not to nearest"


def accumulator(add_rows: Function, dtype: str) -> str:
    """Integers that cancel: in any order, only a float32 accumulator holds every partial sum."""
    rng = np.random.default_rng(0)
    half = rng.integers(1, 2 ** FORMATS[dtype].precision, (64, 256)) / 64
    x = rng.permuted(np.hstack([half, -half]), axis=1).astype(element_type(dtype).storage)
    is_narrow = _run(add_rows, x).astype(np.float64).any()
    return "partial sums are rounded below float32" if is_narrow else "accumulates in float32"


def drift(multiply: Function) -> str:
    """Rounding to nearest errs both ways on a long positive sum, and truncation only one way."""
    a, b = (x.astype(element_type("bfloat16").storage) for x in _mantissas((64, 4096), (4096, 64)))
    exact = a.astype(np.float64) @ b.astype(np.float64)
    errors = (_run(multiply, a, b) - exact) / (exact * FLOAT32.unit)
    kind = "sums are truncated" if np.mean(errors < 0) > 0.95 else "sums are not biased low"
    return f"{kind}: mean error {errors.mean():+.1f} u on 4,096 terms"


def integer_products(multiply: Function) -> str:
    """The sums pass 2^24, where a detour through float32 shows."""
    rng = np.random.default_rng(0)
    a, b = (rng.integers(100, 128, shape, np.int8) for shape in ((64, 2048), (2048, 32)))
    wrong = _run(multiply, a, b) != a.astype(np.int64) @ b.astype(np.int64)
    return f"{wrong.mean():.0%} of sums past 2^24 are wrong" if wrong.any() else "exact in int32"


def _conversions() -> str:
    x = np.array([np.nan, 3e9, -3e9], np.float32)
    y = _run(lambda x: x.astype(np.int32), x)
    return ", ".join(f"{before:g}: {after}" for before, after in zip(x, y))


def _run(function: Function, *inputs: np.ndarray) -> np.ndarray:
    return np.asarray(jax.jit(function)(*inputs))


def _mantissas(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(1)
    return [np.asarray(rng.uniform(1, 2, shape), np.float32) for shape in shapes]


def _cast_and_back(x: jax.Array, dtype: np.dtype) -> jax.Array:
    return x.astype(dtype).astype(np.float32)


def _convolve_rows(
    x: jax.Array, w: jax.Array, preferred_element_type: type | None = None
) -> jax.Array:
    """x @ w, as the centre tap of a 3x3 convolution: XLA turns a 1x1 one into a matmul."""
    image = x.reshape(1, -1, 8, x.shape[1])
    taps = jnp.pad(w[None, None], ((1, 1), (1, 1), (0, 0), (0, 0)))
    layouts = "NHWC", "HWIO", "NHWC"
    convolve = functools.partial(lax.conv_general_dilated, dimension_numbers=layouts)
    y = convolve(image, taps, (1, 1), "SAME", preferred_element_type=preferred_element_type)
    return y.reshape(len(x), -1)


_SUMS: dict[str, Function] = {
    "jnp.sum": lambda x: jnp.sum(x, 1),
    "lax.reduce": lambda x: lax.reduce(x, np.zeros((), x.dtype), lax.add, (1,)),
    "lax.reduce_window": lambda x: lax.reduce_window(
        x, np.zeros((), x.dtype), lax.add, (1, x.shape[1]), (1, 1), "VALID"
    ),
    "matmul": lambda x: x @ lax.optimization_barrier(jnp.ones((x.shape[1], 64), x.dtype)),
}
