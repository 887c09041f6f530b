"""A large case is judged in tiles, within the memory that there is, and says how far it is."""

import collections
import time
import tracemalloc
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxval
from jaxval.bounds import sharpness
from jaxval.cases import spec_inputs
from jaxval.cases.draw import Draw
from jaxval.cases.saved import SavedCase
from jaxval.core import memory, threads
from jaxval.frontends import stored
from jaxval.frontends.tracing import trace
from jaxval.graph import tiling
from jaxval.graph.analysis import prepare
from jaxval.graph.stages import Room
from jaxval.runner import pace
from jaxval.runner.replay import replay_case

RNG = np.random.default_rng(0)
X = RNG.standard_normal((1200, 1000), np.float32)


def plan_of(function, *shapes, total=2**30):
    structs = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    return prepare(trace(function, *structs).graph).plan(Room(2**16, total))


def attention(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def attention_gradients(q, k, v):
    return jax.vjp(attention, q, k, v)[1](q)


def test_the_scores_of_attention_are_never_whole():
    plan = plan_of(attention, *[(1, 8192, 32, 128)] * 3)
    assert plan.footprint < 32 * 8192**2 / 32


def test_what_does_not_fit_is_computed_again():
    shapes, scores = [(1, 2048, 32, 64)] * 3, 32 * 2048**2
    assert plan_of(attention_gradients, *shapes).footprint > scores
    assert plan_of(attention_gradients, *shapes, total=scores // 2).footprint < scores / 2


def test_no_layer_of_a_residual_stack_is_computed_twice():
    def stack(x, *weights):
        for w in weights:
            x = x + jnp.tanh(x @ w)
        return x

    plan = plan_of(stack, (2048, 1024), *[(1024, 1024)] * 6)
    stages = (*plan.inner, *plan.outputs)
    counts = collections.Counter(step.name for stage in stages for step in stage.graph.steps)
    assert counts["dot"] == counts["tanh"] == 6


def test_a_case_that_cannot_fit_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(memory, "total_memory", lambda: 2**30)
    with pytest.raises(jaxval.UsageError, match=r"needs about [\d.]+ GiB"):
        jaxval.check_function(np.exp, jnp.exp, jaxval.Input((2**15, 2**15)))


def normalized(x):
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True))


def right(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True))


def one_wrong(x):
    y = right(x)
    y[1101, 77] += 0.01
    return y


def test_a_check_takes_only_a_few_copies_of_its_input(monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda: 2)
    x = np.tile(X, (4, 1))
    tracemalloc.start()
    report = jaxval.check_function(np.negative, jnp.negative, x, assume="contiguous")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.ok and peak < 12 * x.nbytes


def test_one_wrong_element_is_found_and_saved_with_a_patch_of_its_bound(monkeypatch, tmp_path):
    monkeypatch.setattr(stored, "_MOST_ELEMENTS_SAVED", 2**20)
    report = jaxval.check_function(one_wrong, normalized, X, assume="contiguous")
    (failure,) = report.failures
    assert (failure.mismatch.wrong, failure.mismatch.index) == (1, (1101, 77))
    report._unshrunk(failure).save(tmp_path / "case.npz")
    saved = SavedCase.load(tmp_path / "case.npz")
    assert saved.attachment.arrays["value0"].size < X.size / 16
    assert replay_case(saved, one_wrong).mismatch.index == (1101, 77)
    mended = replay_case(saved, right)
    assert mended.status == "pass"
    assert "only a patch" in str(mended)


def test_tiles_are_graded_all_over_and_not_at_their_first_elements(monkeypatch):
    def resolution():
        kernel, spec = (partial(f, axis=1) for f in (np.cumsum, jnp.cumsum))
        report = jaxval.check_function(kernel, spec, X[:128, :200], assume="contiguous")
        return report.results[0].resolution

    whole = resolution()
    monkeypatch.setattr(tiling, "BLOCK", 200)
    monkeypatch.setattr(sharpness, "_SAMPLE", 128)
    assert resolution() == pytest.approx(whole, rel=0.5)


def test_one_step_below_a_power_of_two_is_wrong_in_a_large_block():
    x = np.tile(np.float32([1 + 2**-8, 1]), 2048)  # the first is a tie, and so a close call

    def kernel(x):
        return np.where(x == 1, np.float32(1 - 2**-8), x).astype(jnp.bfloat16)

    assert jaxval.check_function(kernel, lambda x: x.astype(jnp.bfloat16), x).failures


def test_a_slow_check_says_how_far_it_is(monkeypatch, capsys):
    jaxval.check_function(right, normalized, X[:4])
    assert not capsys.readouterr().err
    monkeypatch.setattr(pace, "_PAUSE", 0)
    jaxval.check_function(right, normalized, X, assume="contiguous")
    assert "judging spec_normalized in float32: case 1 of 1, block 2 of" in capsys.readouterr().err


def test_the_time_spent_judging_is_no_timeout_of_the_kernel():
    def slow_to_judge(x):
        from jaxval.verdict import comparison, elements

        def compare(*arguments):
            time.sleep(0.1)
            return elements.compare_elements(*arguments)

        comparison.compare_elements, threads.thread_count = compare, lambda: 1
        return -x

    options = {"isolate": True, "timeout": 2, "assume": "contiguous", "arrays": "numpy"}
    assert jaxval.check_function(slow_to_judge, jnp.negative, X, **options).ok


def drawn(fill, shape):
    draw = Draw(np.random.default_rng(1), shape, "float32", terms=shape[-1])
    return spec_inputs.filled(fill, replace(draw, phase=1), (-np.inf, np.inf))


@pytest.mark.parametrize("shape", [(3, 400, 50), (2, 30, 1000)])
@pytest.mark.parametrize("fill", sorted(spec_inputs._drawn_by_rows() - {"scales"}))
def test_a_fill_drawn_by_rows_is_like_one_drawn_whole(fill, shape, monkeypatch):
    whole = drawn(fill, shape)
    monkeypatch.setattr(spec_inputs, "_LARGE", 0)
    monkeypatch.setattr(spec_inputs, "_SLAB", 2000)
    by_rows = {}
    for count in (1, 3):
        monkeypatch.setattr(threads, "thread_count", lambda count=count: count)
        by_rows[count] = drawn(fill, shape)
    np.testing.assert_array_equal(by_rows[1], by_rows[3])
    if fill in ("comb", "one_high_row", "ramp", "abyss"):  # where their values lie is not random
        np.testing.assert_allclose(by_rows[1], whole, rtol=0.1, atol=1 if fill == "ramp" else 9)
    assert np.mean(by_rows[1] == 0) == pytest.approx(np.mean(whole == 0), abs=0.01)
    assert np.abs(by_rows[1]).mean() == pytest.approx(np.abs(whole).mean(), rel=0.35)
