"""An array that lives on JAX's device and answers NumPy's functions, and never leaves unasked."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


def _unwrapped(tree):
    return jax.tree.map(lambda x: x.array if isinstance(x, OnDevice) else x, tree)


def _called(function, *args, **kwargs):
    result = function(*_unwrapped(args), **_unwrapped(kwargs))
    return jax.tree.map(lambda x: OnDevice(x) if isinstance(x, jax.Array) else x, result)


def _sliding_window_view(x, extents):
    starts = np.indices([n - e + 1 for n, e in zip(x.shape, extents)] + list(extents), sparse=True)
    return x[tuple(a + b for a, b in zip(starts[: x.ndim], starts[x.ndim :]))]


_NOT_IN_JAX = {
    "copy": lambda x, order: x,
    "sliding_window_view": _sliding_window_view,
    "full_like": lambda x, fill, shape, order: jnp.full_like(x, fill, shape=shape),
}


class OnDevice(NDArrayOperatorsMixin):
    def __init__(self, array):
        self.array = jnp.asarray(array)

    def __array_function__(self, function, types, args, kwargs):
        name = function.__name__
        return _called(_NOT_IN_JAX.get(name) or getattr(jnp, name), *args, **kwargs)

    def __array_ufunc__(self, ufunc, method, *args, out=None, **kwargs):
        function = getattr(jnp, ufunc.__name__)
        if method == "at":
            args[0].array = _called(function.at, *args, inplace=False).array
            return None
        # `a += b` then binds a new array, which is all that the rules may count on.
        return _called(
            function if method == "__call__" else getattr(function, method), *args, **kwargs
        )

    def __array__(self, *args, **kwargs):
        raise TypeError("a rule has copied a tensor to the host")

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self.array, name)
        return (lambda *a, **k: _called(found, *a, **k)) if callable(found) else found

    @property
    def flat(self):
        return OnDevice(self.array.ravel())

    def __getitem__(self, index):
        return _called(lambda x, at: x[at], self, index)

    def __setitem__(self, index, value):
        self.array = _called(lambda x, at, new: x.at[at].set(new), self, index, value).array

    def __len__(self):
        return len(self.array)

    def __bool__(self):
        return bool(self.array)

    def __float__(self):
        return float(self.array)

    def __int__(self):
        return int(self.array)
