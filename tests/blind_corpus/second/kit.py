"""Makes entries from faults.

A fault is a function of an `Op` and the inputs: a code path that returns None where it is not
taken. The faulty kernel tries it and falls back to the reference. The twin is the reference alone.
"""

import inspect

import jax.numpy as jnp
import numpy as np
import torch

import jaxval
from jaxval import QArray, QuantInfo, reference
from tests.blind_corpus.entry import Entry

F32, F16, BF16, I32 = "float32", "float16", "bfloat16", "int32"
U8, S8 = "qasymm8", "qasymm8_signed"
CODES = {U8: np.uint8, S8: np.int8}
SAME = ((1, 1), (1, 1))


def host(x):
    """A NumPy array for a tensor of any framework. Codes and None stay as they are."""
    if isinstance(x, torch.Tensor):
        if x.dtype == torch.bfloat16:
            return x.view(torch.int16).numpy().view(jnp.bfloat16)
        return x.numpy().astype(np.int32) if x.dtype == torch.int64 else x.numpy()
    return x if x is None or isinstance(x, QArray) else np.asarray(x)


def handed(x, arrays):
    if arrays != "torch":
        return jnp.asarray(x) if arrays == "jax" else x
    if x.dtype == jnp.bfloat16:
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def wide(x):
    return host(x).astype(np.float64)


def rounded(x, dtype):
    return np.asarray(x).astype(jnp.dtype(dtype)).astype(np.float64)


def centered(x):
    return x.values.astype(np.int64) - x.qinfo.zero_point


def to_codes(real, qinfo, storage):
    steps = np.asarray(real / qinfo.scale)
    codes = np.trunc(steps + np.copysign(0.5, steps)) + qinfo.zero_point
    limits = np.iinfo(storage)
    return QArray(np.asarray(np.clip(codes, limits.min, limits.max), storage), qinfo)


def is_last(axis, x):
    return axis % x.ndim == x.ndim - 1


class Op:
    """The attributes of a call. Calling it runs the reference, with any of them changed."""

    def __init__(self, name, attrs):
        self._name, self._attrs = name, attrs
        vars(self).update(attrs)

    def __call__(self, *inputs, **changed):
        run = _attention if self._name == "attention" else getattr(reference, self._name)
        return run(*map(host, inputs), **self._attrs | changed)


def _attention(q, k, v, mask=None, **attrs):
    """The reference, but NaN where a query sees keys and all of them score -inf."""
    y = reference.attention(q, k, v, mask, **attrs)
    if np.isfinite(q).all() and np.isfinite(k).all():
        return y
    ones = np.ones_like(v)
    sees = reference.attention(np.zeros_like(q), np.zeros_like(k), ones, mask, **attrs) > 0
    return np.where(sees & (reference.attention(q, k, ones, mask, **attrs) == 0), np.nan, y)


def _stored(y, dtype, arrays):
    if isinstance(y, tuple):
        return tuple(_stored(each, dtype, arrays) for each in y)
    if isinstance(y, QArray | torch.Tensor):
        return y
    y = np.asarray(y)
    return handed(np.array(y, jnp.dtype(dtype) if y.dtype == float else None, order="C"), arrays)


def _kernel(name, fault, is_faulty, dtype, arrays, pins):
    """Takes the fault's inputs, and names each of the operator's attributes."""
    unnamed = {"mixed_precision", "arithmetic"}
    if dtype not in CODES and name != "quantize":
        unnamed.add("out_qinfo")
    named = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(getattr(reference, name)).parameters.values()
        if each.kind is each.KEYWORD_ONLY and each.name not in unnamed
    ]
    defaults = {each.name: each.default for each in named if each.default is not each.empty}

    def kernel(*inputs, **attrs):
        op = Op(name, defaults | pins | attrs)
        with np.errstate(all="ignore"):
            y = fault(op, *inputs) if is_faulty else None
            return _stored(op(*inputs) if y is None else y, getattr(op, "to", dtype), arrays)

    operands = list(inspect.signature(fault).parameters.values())[1:]
    kernel.__signature__ = inspect.Signature([*operands, *named])
    kernel.__name__ = kernel.__qualname__ = fault.__name__
    return kernel


class Faults(list):
    def add(self, name, kind, dtype, witness, /, arrays="numpy", **pins):
        """Decorates a fault. `witness` takes a kernel and the `Setting` to call it in."""

        def register(fault):
            faulty, right = (_kernel(name, fault, b, dtype, arrays, pins) for b in (True, False))
            options = {"dtypes": [dtype], "arrays": arrays, **pins}

            def run(kernel):
                return witness(kernel, Setting(name, dtype, arrays, pins))

            self.append(Entry(fault.__name__, kind, name, faulty, right, run, options))
            return fault

        return register


class Setting:
    """Makes a witness's inputs, and judges a kernel on them."""

    def __init__(self, name, dtype, arrays, pins):
        self.name, self.dtype, self.arrays, self.pins = name, dtype, arrays, pins
        self.rng = np.random.default_rng(0)

    def make(self, source):
        """From a shape, a list of values, or one of the functions below."""
        if isinstance(source, list):
            return self.tensor(source)
        return (drawn(source) if isinstance(source, tuple) else source)(self)

    def tensor(self, values, dtype=None):
        return handed(np.array(values).astype(jnp.dtype(dtype or self.dtype)), self.arrays)

    def agrees(self, output, *inputs, **attrs):
        output = tuple(map(host, output)) if isinstance(output, tuple) else host(output)
        return bool(jaxval.compare(self.name, output, *map(host, inputs), **self.pins | attrs))

    def judge(self, kernel, *inputs, **attrs):
        return self.agrees(kernel(*inputs, **attrs), *inputs, **attrs)


def call(*sources, **attrs):
    """The witness that makes one call."""
    return lambda kernel, at: at.judge(kernel, *map(at.make, sources), **attrs)


def drawn(shape, then=lambda z: z):
    """Normal values, passed through `then`."""
    return lambda at: at.tensor(then(at.rng.normal(0, 100 if at.dtype == I32 else 1, shape)))


def given(values, dtype):
    return lambda at: at.tensor(values, dtype)


def below(limit, shape):
    return lambda at: at.tensor(at.rng.integers(0, limit, shape), I32)


def codes(shape, scale, zero_point):
    def make(at):
        values = at.rng.integers(0, 256, shape).astype(CODES[at.dtype])
        return QArray(values, QuantInfo(scale, zero_point))

    return make


def view(source, taken):
    return lambda at: taken(at.make(source))
