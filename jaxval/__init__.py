"""Is this tensor kernel right, on this device?

Names load on first use, so that `jaxval.reference` and `jaxval --help` never import JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from jaxval.api import check, compare
    from jaxval.catalog import Operator, register
    from jaxval.core.errors import UsageError
    from jaxval.core.quantized import QArray, QuantInfo
    from jaxval.core.result import Result
    from jaxval.functions.auditing import audit
    from jaxval.functions.check import check_function
    from jaxval.functions.defining import define
    from jaxval.functions.inputs import Input
    from jaxval.probes import probe
    from jaxval.report.report import Report
    from jaxval.sweeps.api import sweep

__all__ = [
    "Input",
    "Operator",
    "QArray",
    "QuantInfo",
    "Report",
    "Result",
    "UsageError",
    "audit",
    "check",
    "check_function",
    "compare",
    "define",
    "probe",
    "register",
    "sweep",
]

_HOMES = {
    "Input": "functions.inputs",
    "Operator": "catalog",
    "QArray": "core.quantized",
    "QuantInfo": "core.quantized",
    "Report": "report.report",
    "Result": "core.result",
    "UsageError": "core.errors",
    "audit": "functions.auditing",
    "check": "api",
    "check_function": "functions.check",
    "compare": "api",
    "define": "functions.defining",
    "probe": "probes",
    "register": "catalog",
    "sweep": "sweeps.api",
}
_SUBMODULES = ("catalog", "ops", "quant", "reference", "testing")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"jaxval.{_HOMES[name]}"), name)
    if name in _SUBMODULES:
        return import_module(f"jaxval.{name}")
    raise AttributeError(f"module 'jaxval' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBMODULES])
