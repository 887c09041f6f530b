"""The named arithmetics, and the calls that LiteRT and ONNX Runtime lack, and so do not define."""

from collections.abc import Sequence

from jaxval.core.activations import resolve_activation
from jaxval.core.attributes import Attrs
from jaxval.core.call import Call
from jaxval.core.dtypes import RARE_CODES
from jaxval.core.errors import require

ACL_ARITHMETICS = ("acl", "acl-2023", "acl-opencl")
RUNTIME_ARITHMETICS = ("litert", "onnxruntime")
ALL_ARITHMETICS = ACL_ARITHMETICS + RUNTIME_ARITHMETICS
SINGLE_ROUNDING = "single-rounding"
_IDENTITY = resolve_activation(None)
_CLAMPS = (_IDENTITY, *map(resolve_activation, ("relu", "relu6", "lu_bounded_relu")))
_FUSED = {"litert": _CLAMPS, SINGLE_ROUNDING: _CLAMPS, "onnxruntime": (_IDENTITY,)}


def takes_codes(arithmetic: str, dtypes: Sequence[str]) -> bool:
    """Whether it defines inputs of these `dtypes`. All have 8-bit codes."""
    rare = set(dtypes).intersection(RARE_CODES)
    has_16x8 = arithmetic in ("litert", SINGLE_ROUNDING)
    return not rare or (has_16x8 and rare == {dtypes[0]} == {"qsymm16"})


def check_activation(attrs: Attrs) -> None:
    name, activation = attrs.get("arithmetic"), attrs.get("activation")
    is_fused = name not in _FUSED or resolve_activation(activation) in _FUSED[name]
    require(is_fused, f"arithmetic {name} has no fused activation {activation!r}")


def check_pooling(attrs: Attrs, requantizes: bool) -> None:
    name, kind = attrs.get("arithmetic"), attrs.get("kind")
    if name in RUNTIME_ARITHMETICS:
        require(kind != "l2", f"arithmetic {name} has no pooling of kind 'l2'")
        require(set(attrs["dilation"]) == {1}, f"arithmetic {name} has no pooling with dilation")
        require(
            not requantizes or (name, kind) == ("onnxruntime", "avg"),
            f"arithmetic {name} has no {kind} pooling whose out_qinfo differs from the input's",
        )


def check_pooled_quantization(call: Call) -> None:
    if call.attrs["arithmetic"] in RUNTIME_ARITHMETICS:
        given, out = call.lead.qinfo, call.attrs["out_qinfo"]
        if out and not (given.is_traced or out.is_traced):
            check_pooling(call.attrs, requantizes=out != given)
