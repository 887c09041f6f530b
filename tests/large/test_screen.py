"""A screen that is broken on purpose can neither fail a right kernel nor pass a wrong one."""

import contextlib
import gc
import operator
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxval
from jaxval.targets import screeners

RNG = np.random.default_rng(0)
INPUTS = [RNG.standard_normal(shape, np.float32) for shape in [(96, 24), (24, 80)]]
LAYERS = [RNG.standard_normal((48, 48)).astype(jnp.bfloat16) / 6 for _ in range(5)]


class InNumPy:
    """Has small tiles, and passes each result through `fault(name, result)`."""

    name, least_work, tile = "test", 0, 2**12
    put = fetch = staticmethod(np.array)
    dtype = operator.attrgetter("dtype")
    in_use = contextlib.nullcontext

    def __init__(self, fault):
        self.fault = fault

    def free_bytes(self):
        return 2**30

    def function(self, name):
        def setitem(x, index, value):
            x[index] = value
            return x

        own = {"getitem": operator.getitem, "setitem": setitem, "view": np.ndarray.view}
        function = own.get(name) or getattr(np, name)
        return lambda *args, **kwargs: np.asarray(self.fault(name, function(*args, **kwargs)))


def spec(a, b):
    return jnp.exp(jnp.dot(a, b, precision="highest") / 8)


def right(a, b):
    return np.exp(a @ b / 8)


def one_element_off(a, b):
    y = right(a, b)
    y[70, 3] *= 1.01
    return y


def all_off(a, b):
    return right(a, b) * np.float32(1.001)


def sound(name, result):
    return result


def spoiling(spoiled, change):
    return lambda name, result: change(result) if name == spoiled else result


def out_of_memory(result):
    raise MemoryError("no room")


def blind(name, result):
    """Its values and bounds are right, but each comparison with an output comes out well."""
    return np.ones_like(result) if name == "less_equal" else result


def one_value_off(result):
    result.flat[result.size // 2] *= 2
    return result


FAULTS = {
    "all values off, as the wrong kernel's are": spoiling("exp", lambda y: y * 1.001),
    "one value in each tile off": spoiling("exp", one_value_off),
    "products of zero": spoiling("matmul", np.zeros_like),
    "bounds far too wide": spoiling("absolute", lambda y: y * 1e5),
    "NaN": spoiling("exp", lambda y: y * np.nan),
    "comparisons that pass everything": blind,
    "out of memory": spoiling("matmul", out_of_memory),
}


def checked(kernel, fault, spec=spec, inputs=INPUTS):
    with (
        mock.patch.dict("os.environ", JAXVAL_SCREEN="jax" if fault else "off"),
        mock.patch.object(screeners, "opened", lambda *_: InNumPy(fault)),
    ):
        return jaxval.check_function(kernel, spec, *inputs, assume="contiguous")


@pytest.mark.parametrize("kernel", [right, one_element_off, all_off])
def test_a_sound_screen_finds_what_the_host_does(kernel, caplog):
    used = mock.Mock(side_effect=sound)
    (ours,), (theirs,) = checked(kernel, used).results, checked(kernel, None).results
    assert used.called and not caplog.records
    assert (ours.status, ours.failed) == (theirs.status, kernel is not right)
    if ours.mismatch:
        assert ours.mismatch.wrong == theirs.mismatch.wrong


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_screen_changes_no_verdict(fault, caplog):
    assert checked(right, FAULTS[fault]).verdict == "right"
    assert "The host judges a case" in caplog.text
    for kernel in (one_element_off, all_off):
        assert checked(kernel, FAULTS[fault]).verdict == "wrong"


def deep(x, *weights, gain=1.0):
    for w in weights:
        x = jnp.tanh(x @ w)
    return x * gain


@pytest.mark.parametrize("fault", [sound, spoiling("square", lambda y: y * 1e4), blind])
def test_the_second_judge_is_screened_too(fault, caplog):
    assert checked(jax.jit(deep), fault, deep, LAYERS).verdict == "right"
    assert bool(caplog.records) == (fault is not sound)
    (result,) = checked(lambda *xs: deep(*xs, gain=1.1), fault, deep, LAYERS).results
    assert result.failed and result.is_statistical


def test_a_screen_cannot_silence_the_second_judge():
    unsteady = spoiling("square", lambda y: y * np.inf)
    assert checked(lambda *xs: deep(*xs, gain=1.1), unsteady, deep, LAYERS).verdict == "wrong"


def test_the_screen_leaves_nothing_on_the_device():
    made = []

    def watching(name, result):
        made.extend([weakref.ref(result)] if name == "exp" else [])
        return result

    gc.disable()  # a cycle would hold gigabytes until it runs
    try:
        assert checked(right, watching).ok
        assert made and all(reference() is None for reference in made)
    finally:
        gc.enable()


def test_an_unknown_screen_is_refused(monkeypatch):
    monkeypatch.setenv("JAXVAL_SCREEN", "gpu")
    with pytest.raises(jaxval.UsageError, match="JAXVAL_SCREEN"):
        jaxval.check_function(right, spec, *INPUTS)
