"""Makes an entry from the faulty code path of a kernel.

A path takes `op`, the reference with the call's attributes bound, and then the kernel's own
parameters. It returns None on calls that do not take it. The twin is the kernel without the path.
"""

import functools
import inspect

import ml_dtypes
import numpy as np
import torch

import jaxval
from jaxval import QArray, QuantInfo
from tests.blind_corpus.entry import Entry

F32, F16, BF16, I32, U8, S8 = "float32", "float16", "bfloat16", "int32", "qasymm8", "qasymm8_signed"
STORAGE = {BF16: ml_dtypes.bfloat16, U8: np.uint8, S8: np.int8}
NO_PADDING, SAME = ((0, 0), (0, 0)), ((1, 1), (1, 1))


def rounded(x, dtype):
    return np.asarray(x).astype(STORAGE.get(dtype, dtype))


def wide(x):
    return np.array(x, np.float64)


def as_codes(steps, qinfo, dtype):
    limits = np.iinfo(STORAGE[dtype])
    codes = np.clip(np.rint(steps) + qinfo.zero_point, limits.min, limits.max)
    return QArray(rounded(codes, dtype), qinfo)


def to_numpy(x):
    if not isinstance(x, torch.Tensor):
        return x
    x = x.detach().cpu()
    if x.dtype == torch.bfloat16:
        return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return x.numpy().astype(np.int32) if x.dtype == torch.int64 else x.numpy()


def to_torch(x):
    if x.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(x.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(x.copy())


def stored(y, dtype, arrays):
    """A result as the kernel returns it: unrounded floats are rounded once."""
    if isinstance(y, tuple):
        return tuple(stored(each, dtype, arrays) for each in y)
    if isinstance(y, QArray | torch.Tensor):
        return y
    y = np.asarray(y)
    y = rounded(y, dtype) if y.dtype == np.float64 else y
    return to_torch(y) if arrays == "torch" else y


def normal(*shape, mean=0.0, deviation=1.0):
    return lambda rng: rng.normal(mean, deviation, shape)


def uniform(low, high, *shape):
    return lambda rng: rng.uniform(low, high, shape)


def integers(low, high, *shape):
    return lambda rng: rng.integers(low, high, shape, np.int32)


def codes(dtype, scale, zero_point, *shape):
    limits = np.iinfo(STORAGE[dtype])
    return lambda rng: QArray(
        rounded(rng.integers(limits.min, limits.max + 1, shape), dtype),
        QuantInfo(scale, zero_point),
    )


def call(*makers, **attrs):
    """One call as a witness. A shape stands for normal values, a function makes its own."""

    def witness(kernel, is_right, store):
        rng = np.random.default_rng(0)
        made = (rng.normal(size=m) if isinstance(m, tuple) else m(rng) for m in makers)
        inputs = [store(each) for each in made]
        return is_right(kernel(*inputs, **attrs), *inputs, **attrs)

    return witness


def attention(q, k, v, mask=None, **attrs):
    """If the keys that a query sees all score -inf, compare wants NaN and the reference gives 0."""
    attend = functools.partial(jaxval.reference.attention, **attrs)
    y = attend(q, k, v, mask)
    if np.isinf(q).any() or np.isinf(k).any():
        ones = np.ones_like(v)
        sees = attend(np.zeros_like(q), np.zeros_like(k), ones, mask) > 0
        return np.where(sees & (attend(q, k, ones, mask) == 0), np.nan, y)
    return y


def fault(kind, subject, dtype, witness, /, arrays="numpy", **pins):
    def decorate(path):
        reference = getattr(jaxval.reference, subject)
        known = inspect.signature(reference).parameters
        signature = inspect.Signature(
            [
                p.replace(default=known[p.name].default) if p.kind is p.KEYWORD_ONLY else p
                for p in list(inspect.signature(path).parameters.values())[1:]
            ]
        )

        result_dtype = F32 if subject == "dequantize" else dtype

        def on_any_arrays(*inputs, **attrs):
            compute = attention if subject == "attention" else reference
            return compute(*map(to_numpy, inputs), **attrs)

        def build(is_faulty):
            def kernel(*args, **kwargs):
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                attrs = pins | bound.kwargs
                op = functools.partial(on_any_arrays, **attrs)
                with np.errstate(all="ignore"):
                    y = path(op, *bound.args, **bound.kwargs) if is_faulty else None
                    y = op(*bound.args) if y is None else y
                    return stored(y, attrs.get("to") or result_dtype, arrays)

            kernel.__signature__ = signature
            kernel.__name__ = kernel.__qualname__ = subject
            return kernel

        def is_right(output, *inputs, **attrs):
            return bool(jaxval.compare(subject, output, *inputs, **pins | attrs))

        store = functools.partial(stored, dtype=dtype, arrays=arrays)
        return Entry(
            path.__name__,
            kind,
            subject,
            build(True),
            build(False),
            lambda kernel: witness(kernel, is_right, store),
            {"dtypes": [dtype], "arrays": arrays, **pins},
        )

    return decorate
