"""Small seeded JAX programs with inputs of their own. A program is its source, a line a step."""

import re
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxval

FLOATS = ("float32", "float16", "bfloat16")
INTEGERS = ("int32", "int8")
NUMBERS = FLOATS + INTEGERS
BOOL = ("bool",)
ANY = NUMBERS + BOOL
SIZES = (2, 3, 4, 5, 8, 17)
LARGEST_VALUE = 2048
FILLS = ("ordinary",) * 6 + ("large", "tiny", "tied", "nonfinite")
MODULES = {"jax": jax, "jnp": jnp, "lax": lax, "np": np}
IMPORTS = "import jax\nimport jax.numpy as jnp\nimport numpy as np\nfrom jax import lax\n"


@dataclass(frozen=True)
class Step:
    name: str
    expression: str

    @property
    def reads(self):
        return set(re.findall(r"\b[xv]\d+\b", self.expression))


@dataclass(frozen=True)
class Program:
    fill: str
    inputs: dict[str, np.ndarray]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]

    @property
    def source(self):
        lines = [f"{step.name} = {step.expression}" for step in self.steps]
        lines.append(f"return {', '.join(self.outputs)}")
        return "\n    ".join([f"def spec({', '.join(self.inputs)}):", *lines])

    @property
    def script(self):
        """Source that runs the program on its inputs, and needs no jaxval."""
        arrays = "\n".join(f"{name} = {_literal(x)}" for name, x in self.inputs.items())
        call = f"result = jax.jit(spec)({', '.join(self.inputs)})"
        return f"{IMPORTS}from numpy import inf, nan\n\n{self.source}\n\n{arrays}\n{call}\n"

    def function(self):
        namespace = dict(MODULES)
        exec(self.source, namespace)
        return namespace["spec"]

    def returning(self, *outputs):
        """The program with these outputs, less all that they do not need."""
        needed, steps = set(outputs), []
        for step in reversed(self.steps):
            if step.name in needed and step.name not in self.inputs:
                needed |= step.reads
                steps.insert(0, step)
        inputs = {name: x for name, x in self.inputs.items() if name in needed}
        return Program(self.fill, inputs, tuple(steps), outputs)

    def with_step_as_input(self, name):
        earlier = self.returning(name)
        value = np.asarray(earlier.function()(*map(jnp.asarray, earlier.inputs.values())))
        return replace(self, inputs=self.inputs | {name: value}).returning(*self.outputs)

    def check(self, device=None, jit=True):
        spec = self.function()
        kernel = jax.jit(spec) if jit else spec
        return jaxval.check_function(
            kernel, spec, *self.inputs.values(), arrays="jax", device=device, cache=False
        )


def _literal(x):
    values = x.astype(np.float64) if x.dtype.name in FLOATS else x
    return f"np.array({values.tolist()}, jnp.{x.dtype.name})"


def _filled(rng, fill, shape, dtype):
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype in INTEGERS:
        limit = {"large": np.iinfo(dtype).max, "tied": 1}.get(fill, 9)
        return np.asarray(rng.integers(-limit - 1, limit, shape, endpoint=True), dtype)
    x, limits = rng.standard_normal(shape), jnp.finfo(dtype)
    if fill == "large":
        x = x * 2 ** rng.uniform(0, limits.maxexp - 3, shape)
    elif fill == "tiny":
        x = x * 2 ** rng.uniform(limits.minexp - limits.nmant, 0, shape)
    elif fill == "tied":
        x = np.round(2 * x) / 2
    elif fill == "nonfinite":
        special = rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], shape)
        x = np.where(rng.random(shape) < 0.15, special, x)
    return np.asarray(x).astype(jnp.dtype(dtype))


# In a form, {a} is the operand and {b} and {c} are like it. _Builder.field has the other fields.
_FLOAT_FUNCTIONS = (
    *("sin", "cos", "tan", "tanh", "sinh", "cosh", "atan", "asinh", "cbrt", "exp", "exp2"),
    *("expm1", "logistic", "erf", "erfc", "floor", "ceil", "round", "is_finite"),
)
_ELEMENTWISE = [
    (FLOATS, 0, [f"lax.{name}({{a}})" for name in _FLOAT_FUNCTIONS]),
    (
        FLOATS,
        0,
        [
            *(f"lax.{name}(abs({{a}}))" for name in ("log", "log1p", "sqrt", "rsqrt")),
            *(f"lax.{name}({{a}} / 4)" for name in ("asin", "acos", "atanh", "log1p")),
            *(f"jax.nn.{name}({{a}})" for name in ("relu", "gelu", "silu", "softplus")),
            *("lax.acosh(1 + abs({a}))", "jnp.log2(abs({a}))", "jnp.round({a})", "lax.log({a})"),
            *("{a} ** -2", "abs({a}) ** {constant}", "lax.reduce_precision({a}, 5, 4)"),
        ],
    ),
    (NUMBERS, 0, ["-{a}", "abs({a})", "jnp.sign({a})", "jnp.square({a})", "{a} ** 3"]),
    (NUMBERS, 0, ["{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} * {b} + {c}"]),
    (NUMBERS, 0, ["{a} + {row}", "{a} * {row}", "{a} - {b}", "{a} * {constant}"]),
    (FLOATS, 0, ["{a} / {b}", "{a} / {row}", "{a} / {constant}", "{a} + {constant}"]),
    (FLOATS, 0, ["lax.atan2({a}, {b})", "abs({a}) ** {b}", "lax.rem({a}, {b})"]),
    (NUMBERS, 0, ["jnp.maximum({a}, {b})", "jnp.minimum({a}, {row})", "lax.clamp({b}, {a}, {c})"]),
    (NUMBERS, 0, ["{a} < {b}", "{a} <= {row}", "{a} == {b}", "{a} != {b}", "{a} >= 0"]),
    (ANY, 0, ["jnp.where({mask}, {a}, {b})", "jnp.where({a} > {b}, {a}, {c})"]),
    (INTEGERS + BOOL, 0, ["{a} & {b}", "{a} | {b}", "{a} ^ {b}", "~{a}"]),
    (
        INTEGERS,
        0,
        [
            *("{a} // ({b} | 1)", "{a} % ({b} | 1)", "{a} << ({b} & 7)", "{a} >> ({b} & 7)"),
            *("lax.shift_right_logical({a}, {b})", "lax.clz({a})", "lax.population_count({a})"),
        ],
    ),
    (ANY, 0, ["{a}.astype(jnp.{dtype})"]),
    (FLOATS, 0, ["{a}.astype(jnp.{float})", "{a}.astype(jnp.{narrow}).astype({a}.dtype)"]),
]
_ALONG_AXES = [
    (NUMBERS, 1, ["{a}.sum({axis})", "{a}.mean({axis})", "lax.reduce_sum({a}, ({axis},))"]),
    (
        NUMBERS,
        1,
        [f"{{a}}.{name}({{axis}})" for name in ("max", "min", "prod", "argmax", "argmin")],
    ),
    (BOOL, 1, ["{a}.any({axis})", "{a}.all({axis})", "lax.reduce_xor({a}, ({axis},))"]),
    (
        FLOATS,
        1,
        [
            *(
                f"jax.nn.{name}({{a}}, {{axis}})"
                for name in ("softmax", "log_softmax", "logsumexp")
            ),
            *("{a}.var({axis})", "{a} - {a}.mean({axis}, keepdims=True)"),
            "lax.cumlogsumexp({a}, {axis})",
        ],
    ),
    (NUMBERS, 1, [f"lax.cum{k}({{a}}, {{axis}}, {{flag}})" for k in ("sum", "prod", "max", "min")]),
    (
        NUMBERS,
        1,
        [
            *("jnp.sort({a}, {axis})", "jnp.argsort({a}, {axis})"),
            *("lax.top_k({a}, {count})[0]", "lax.top_k({a}, {count})[1]"),
            "lax.sort(({a}, {b}), {axis})[1]",
        ],
    ),
    (FLOATS, 1, ['jnp.dot({a}, {matrix}, precision="highest")']),
    (
        NUMBERS,
        1,
        [
            'jnp.inner({a}, {b}, precision="highest")',
            'jnp.dot({a}, {matrix}, precision="highest", preferred_element_type=jnp.{wide})',
        ],
    ),
    (FLOATS, 2, ['lax.conv({a}[None], {filters}, {strides}, {padding}, precision="highest")[0]']),
    (
        FLOATS,
        1,
        [
            f"lax.reduce_window({{a}}, {start}, lax.{name}, {{window}}, {{window}}, {{padding}})"
            for start, name in (("0.0", "add"), ("-np.inf", "max"), ("np.inf", "min"))
        ],
    ),
    # Each {axis} is drawn anew, so some of these indices are out of range.
    (ANY, 1, ["{a}[{indices}]", "jnp.take_along_axis({a}, jnp.argsort({b}, {axis}), {axis})"]),
    (
        NUMBERS,
        1,
        [
            *(f"{{a}}.at[{{indices}}].{name}({{b}})" for name in ("add", "max", "min", "multiply")),
            "{a}.at[{permutation}[1:]].set({b}[1:])",
        ],
    ),
    (
        ANY,
        1,
        [
            *("{a}[1:]", "{a}[..., ::2]", "jnp.flip({a}, {axis})", "{a}.T", "{a}.reshape(-1)"),
            *("jnp.pad({a}, (1, 2))", "jnp.concatenate([{a}, {b}], {axis})", "jnp.tile({a}, 2)"),
            *("jnp.stack([{a}, {b}])", "lax.dynamic_slice_in_dim({a}, {indices}[0], 1)"),
            "lax.dynamic_update_slice_in_dim({a}, {b}[:1], {indices}[0], 0)",
        ],
    ),
    (
        NUMBERS,
        1,
        [
            "lax.scan(lambda s, t: (s + t, s * t), {b}[0], {a}, reverse={flag})[{choice}]",
            "lax.scan(lambda s, t: (jnp.maximum(s * {constant}, t), s), {b}[0], {a})[{choice}]",
            "lax.cond({b}.ravel()[0] > 0, lambda s: s * s, lambda s: s - 1, {a})",
            "lax.cond({a}.max() > {b}.max(), lambda: {a} + {b}, lambda: {c})",
            "lax.fori_loop(0, {indices}[0], lambda _, s: s + {b}, {a})",
        ],
    ),
]


class _Builder:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.fill = self.choose(FILLS)
        self.inputs, self.steps, self.types = {}, [], {}

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def given(self, array):
        name = f"x{len(self.inputs)}"
        self.inputs[name], self.types[name] = array, jax.ShapeDtypeStruct(array.shape, array.dtype)
        return name

    def new_input(self, shape, dtype):
        return self.given(_filled(self.rng, self.fill, shape, dtype))

    def value(self, shape, dtype):
        """Often an earlier one, since a value that is used twice correlates errors."""
        known = [n for n, t in self.types.items() if (t.shape, t.dtype.name) == (shape, dtype)]
        is_reused = known and self.rng.random() < 0.6
        return self.choose(known) if is_reused else self.new_input(shape, dtype)

    def field(self, operand, name):
        shape, dtype = self.types[operand].shape, self.types[operand].dtype.name
        rng, choose, value = self.rng, self.choose, self.value
        return {
            "a": lambda: operand,
            "b": lambda: value(shape, dtype),
            "c": lambda: value(shape, dtype),
            "row": lambda: value(shape[-1:], dtype),
            "mask": lambda: value(shape, "bool"),
            "matrix": lambda: value((shape[-1], choose(SIZES)), dtype),
            "filters": lambda: value((3, shape[0], *(min(3, n) for n in shape[1:])), dtype),
            "indices": lambda: self.given(rng.integers(0, shape[0], shape[0], np.int32)),
            "permutation": lambda: self.given(rng.permutation(shape[0]).astype(np.int32)),
            "constant": lambda: choose((0.1, 0.5, 1.7, 3.0, -2.0) if dtype in FLOATS else (2, -3)),
            "axis": lambda: rng.integers(len(shape)),
            "count": lambda: rng.integers(shape[-1]) + 1,
            "window": lambda: tuple(min(n, choose((1, 2, 3))) for n in shape),
            "strides": lambda: (choose((1, 2)),) * (len(shape) - 1),
            "padding": lambda: choose(('"SAME"', '"VALID"')),
            "flag": lambda: choose((False, True)),
            "choice": lambda: choose((0, 1)),
            "dtype": lambda: choose(ANY),
            "float": lambda: choose(FLOATS),
            "narrow": lambda: choose(("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16")),
            "wide": lambda: "float32" if dtype in FLOATS else "int32",
        }[name]()

    def try_step(self):
        latest = [step.name for step in self.steps[-3:]] or ["x0"]
        operand = latest[-1] if self.rng.random() < 0.7 else self.choose(latest)
        dtypes, least_rank, forms = self.choose(_ELEMENTWISE + _ALONG_AXES)
        if self.types[operand].dtype.name not in dtypes or self.types[operand].ndim < least_rank:
            return
        form, field = self.choose(forms), partial(self.field, operand)
        expression = re.sub(r"{(\w+)}", lambda match: str(field(match[1])), form)
        step = Step(f"v{len(self.steps)}", expression)
        operands = {name: self.types[name] for name in step.reads}
        result = jax.eval_shape(lambda values: eval(expression, MODULES | values), operands)
        if 0 < result.size <= LARGEST_VALUE and result.ndim <= 3:
            self.steps.append(step)
            self.types[step.name] = result


def random_program(seed):
    builder = _Builder(seed)
    shape = tuple(builder.choose(SIZES) for _ in range(builder.choose((1, 2, 2, 2, 3))))
    builder.new_input(shape[:2] + shape[2:3] * (shape[-1] < 8), builder.choose(FLOATS * 3 + ANY))
    length = builder.rng.integers(2, 8)
    while len(builder.steps) < length:
        builder.try_step()
    *earlier, last = (step.name for step in builder.steps)
    outputs = [name for name in earlier if builder.rng.random() < 0.35]
    return Program(builder.fill, builder.inputs, tuple(builder.steps), ()).returning(*outputs, last)


def cut_down(program, fails):
    """The first failing step, with only those earlier steps and outputs that its failure needs."""
    alone = (program.returning(step.name) for step in program.steps)
    program = next(filter(fails, alone), program)
    for name in program.outputs:
        others = [other for other in program.outputs if other != name]
        if others and fails(fewer := program.returning(*others)):
            program = fewer
    for step in reversed(program.steps):
        is_inner = step in program.steps and step.name not in program.outputs
        if is_inner and fails(shorter := program.with_step_as_input(step.name)):
            program = shorter
    return program
