"""ONNX's backend node cases, as calls of jaxval's operators.

gaps.json lists the cases that have no such call, by what they need.
"""

import functools
import json
import warnings
from pathlib import Path

from tests.onnx_cases import elementwise, layers, shaping
from tests.onnx_cases.node import Lacking, Node

TRANSLATORS = elementwise.TRANSLATORS | layers.TRANSLATORS | shaping.TRANSLATORS
GAPS = json.loads((Path(__file__).parent / "gaps.json").read_text())
TRANSLATED = 757


@functools.cache
def translated():
    """The calls by case name, and the names of the other cases by what they need."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    calls, gaps = {}, {}
    for case in cases:
        first, *others = case.model.graph.node
        # An expanded case is another case again, as a graph of simpler operators.
        if others or first.domain or first.op_type not in TRANSLATORS or "_expanded" in case.name:
            continue
        name = case.name.removeprefix("test_")
        try:
            calls[name] = Node(case).translated(TRANSLATORS[first.op_type])
        except Lacking as lacking:
            gaps.setdefault(str(lacking), []).append(name)
    return calls, {need: sorted(gaps[need]) for need in sorted(gaps)}
