"""A compiled program is a right kernel for its own source, whatever the program."""

from collections import Counter

import jax
import numpy as np
import pytest

from jaxval.frontends.primitives import step_name
from jaxval.graph.rules import RULES
from tests.random_programs import Program, Step, cut_down, random_program

SEEDS = range(90)


@pytest.fixture(scope="module")
def programs():
    return [random_program(seed) for seed in SEEDS]


def test_a_jitted_program_never_fails_against_itself(programs):
    # On the CPU, where XLA has no fault of its own on these seeds.
    reports = [program.check("cpu") for program in programs]
    failures = [
        f"seed {seed}\n{program.source}\n{failure}"
        for seed, program, report in zip(SEEDS, programs, reports)
        for failure in report.failures
    ]
    assert not failures, "\n\n".join(failures)
    statuses = Counter(report.results[0].status for report in reports)
    assert statuses["pass"] >= 0.75 * len(SEEDS), statuses


# Each was a false alarm in a long run, cut down to one line and its inputs.
FALSE_ALARMS = {
    "remainder of an overflow": ("lax.rem(x0 * x0, x1)", np.float16([300]), np.float16([7])),
    "doubtful index that may be out of range": (
        "x1.at[jnp.argmax(jnp.exp(x0))].get(mode='fill')",
        np.float32([0, 1e-9]),
        np.float32([5]),
    ),
    "reduce_precision flushes beside an overflow": (
        "lax.reduce_precision(x0, 5, 4)",
        np.float32([5.2e-5, 1e6, 1]),
    ),
    "power that underflows float64": ("jnp.log(x0**x1)", np.float32([100]), np.float32([-200])),
    "minimum of a doubtful infinity": (
        "jnp.minimum(jnp.log(x0**x1), -0.5)",
        np.float32([100]),
        np.float32([-200]),
    ),
    "sort that compares subnormals as zeros": ("jnp.sort(x0)", np.float32([2e-40, 1e-40, 1])),
}


@pytest.mark.parametrize("name", FALSE_ALARMS)
def test_a_false_alarm_of_a_long_run_is_gone(name):
    expression, *arrays = FALSE_ALARMS[name]
    inputs = {f"x{i}": array for i, array in enumerate(arrays)}
    report = Program("ordinary", inputs, (Step("v0", expression),), ("v0",)).check("cpu")
    assert not report.failures, str(report.failures[0])


def primitives_of(jaxpr):
    names = {equation.primitive.name for equation in jaxpr.eqns}
    for equation in jaxpr.eqns:
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                names |= primitives_of(inner)
    return names


def test_the_programs_use_most_of_the_supported_primitives(programs):
    used = set()
    for program in programs:
        used |= primitives_of(jax.make_jaxpr(program.function())(*program.inputs.values()))
    assert used >= {"scan", "cond", "while"}
    assert len(set(map(step_name, used)) & set(RULES)) > len(RULES) / 2


def test_a_script_repeats_its_seed(programs):
    for seed, program in zip(SEEDS[:8], programs):
        namespace = {}
        exec(random_program(seed).script, namespace)
        assert program.source in random_program(seed).script
        for name, array in program.inputs.items():
            assert namespace[name].dtype == array.dtype
            np.testing.assert_array_equal(namespace[name].astype(float), array.astype(float))


def test_a_failing_program_is_cut_down_to_the_step_at_fault():
    expressions = ("x0 + 1", "-x1", "lax.sqrt(v0)", "v1 * v2")
    steps = tuple(Step(f"v{i}", expression) for i, expression in enumerate(expressions))
    program = Program("ordinary", {"x0": np.float32([3]), "x1": np.float32([5])}, steps, ("v3",))
    smaller = cut_down(program, lambda candidate: "sqrt" in candidate.source)
    assert smaller.source == "def spec(v0):\n    v2 = lax.sqrt(v0)\n    return v2"
    assert smaller.inputs["v0"].tolist() == [4]
