"""Is this tensor kernel right, on this device?

Names load on first use, so that `jaxval.reference` and `jaxval --help` never import JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxval.core.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from jaxval.api.auditing import audit
    from jaxval.api.checking import check, compare
    from jaxval.api.functions import check_function
    from jaxval.api.sweeping import sweep
    from jaxval.cases.inputs import Input
    from jaxval.catalog import Operator, register
    from jaxval.core.errors import TranslationError, UsageError
    from jaxval.core.quantized import BlockInfo, QArray, QuantInfo
    from jaxval.core.result import Result
    from jaxval.frontends.defining import define
    from jaxval.probes import probe
    from jaxval.report.report import Report

__all__ = [
    "BlockInfo",
    "Input",
    "Operator",
    "QArray",
    "QuantInfo",
    "Report",
    "Result",
    "TranslationError",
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
    "BlockInfo": "core.quantized",
    "Input": "cases.inputs",
    "Operator": "catalog",
    "QArray": "core.quantized",
    "QuantInfo": "core.quantized",
    "Report": "report.report",
    "Result": "core.result",
    "TranslationError": "core.errors",
    "UsageError": "core.errors",
    "audit": "api.auditing",
    "check": "api.checking",
    "check_function": "api.functions",
    "compare": "api.checking",
    "define": "frontends.defining",
    "probe": "probes",
    "register": "catalog",
    "sweep": "api.sweeping",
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
