"""Marks the slow tests. Those that are left take under a minute: `pytest -m "not slow"`."""

from pathlib import Path

import pytest

# Whatever starts processes, compiles many programs or scores many kernels. A folder counts whole.
SLOW = """
    api/test_audit api/test_check api/test_check_function api/test_check_function_gpu
    api/test_describing api/test_memory suites/test_coverage
    api/test_grounds api/test_own_operator bounds/test_strategies catalog/test_elementwise_ops
    catalog/test_fusion catalog/test_normalization_ops catalog/test_per_axis
    catalog/test_spatial_ops cli core/test_privacy graph/test_narrow_floats graph/test_on_device
    graph/test_random_programs graph/test_rules ops reference/test_acl_goldens
    reference/test_against_onnx reproducer runner/test_cluster runner/test_crashes
    runner/test_process runner/test_runs sweeps targets/test_cache targets/test_identity
    targets/test_runtimes testing verdict/test_arithmetics verdict/test_corpus_verdicts
    verdict/test_blind_verdicts verdict/test_second_judge verdict/test_trades
    test_bootstrap test_docs test_notebooks
"""


def pytest_collection_modifyitems(items):
    slow = {Path(__file__).parent / name for name in SLOW.split()}
    missing = [path for path in slow if not (path.is_dir() or path.with_suffix(".py").is_file())]
    if missing:
        raise pytest.UsageError(f"tests/conftest.py lists what is gone: {missing}")
    for item in items:
        if item.path.with_suffix("") in slow or item.path.parent in slow:
            item.add_marker(pytest.mark.slow)
