"""Marks the slow tests, which `pytest -m "not slow"` leaves out, and shortens some of them."""

from pathlib import Path

import pytest

from jaxval.suites import sketches

# Whatever starts processes, compiles many programs or scores many kernels. A folder counts whole.
SLOW = """
    api/test_audit api/test_check api/test_check_function api/test_check_function_gpu
    api/test_describing api/test_memory suites/test_coverage
    api/test_grounds api/test_own_operator bounds/test_strategies catalog/test_elementwise_ops
    catalog/test_fusion catalog/test_normalization_ops catalog/test_per_axis
    catalog/test_spatial_ops cli core/test_privacy graph/test_narrow_floats
    graph/test_random_programs graph/test_rules ops reference/test_acl_goldens
    reference/test_against_onnx reproducer runner/test_cluster runner/test_crashes
    runner/test_process runner/test_runs sweeps targets/test_cache targets/test_identity
    targets/test_runtimes testing verdict/test_arithmetics verdict/test_corpus_verdicts
    verdict/test_blind_verdicts verdict/test_second_judge verdict/test_trades
    frontends large models test_bootstrap test_docs test_notebooks
"""
# These run many whole checks to test bounds and verdicts, so each check gets fewer programs.
SHORTENED = """
    api/test_check api/test_check_function catalog/test_elementwise_ops catalog/test_fusion
    api/test_grounds api/test_own_operator catalog/test_reduction_ops targets/test_handing
    reproducer/test_reproducer_kernel targets/test_identity outside/test_outside
    outside/test_header api/test_describing quant/test_quant targets/test_runtimes
    catalog/test_catalog reproducer/test_reproducer
    frontends/test_torch_specs catalog/test_per_axis verdict/test_arithmetics verdict/test_trades
"""
# In these, only the tests of right kernels do. Those of faults must see the real suite.
SHORTENED_IF_RIGHT = """
    catalog/test_spatial_ops catalog/test_normalization_ops catalog/test_movement_ops
"""


def paths(names):
    listed = {Path(__file__).parent / name for name in names.split()}
    missing = [path for path in listed if not (path.is_dir() or path.with_suffix(".py").is_file())]
    if missing:
        raise pytest.UsageError(f"tests/conftest.py lists what is gone: {missing}")
    return listed


def shorten(patch):
    less = {"largest": 1.5e5, "total": 1e5}
    patch.setattr(sketches, "CALLED", sketches.CALLED._replace(programs=80, alone=0, **less))
    patch.setattr(sketches, "COMPILED", sketches.COMPILED._replace(programs=16, **less))


@pytest.fixture(autouse=True, scope="module")
def fewer_programs(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.path.with_suffix("") in paths(SHORTENED):
            shorten(patch)
        yield


@pytest.fixture(autouse=True)
def fewer_programs_for_a_right_kernel(request, monkeypatch):
    is_right = request.node.name.startswith(("test_passes", "test_right_kernel_passes"))
    if is_right and request.path.with_suffix("") in paths(SHORTENED_IF_RIGHT):
        shorten(monkeypatch)


def pytest_collection_modifyitems(items):
    slow = paths(SLOW)
    for item in items:
        if item.path.with_suffix("") in slow or item.path.parent in slow:
            item.add_marker(pytest.mark.slow)
