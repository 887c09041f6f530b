"""The source by which a script hands over its inputs as they were when the kernel failed."""

from jaxval.cases.saved import SavedCase
from jaxval.catalog import Operator
from jaxval.core.case import IN_PLACE
from jaxval.core.handovers import DONATED, FAR, POISONED, REUSED, Handover
from jaxval.reproducer.kernels import KernelSource
from jaxval.reproducer.literals import array_source
from jaxval.targets.handing import earlier_values, layouts_of, viewed_inputs, written_inputs

PLAIN_CALL = "run(*inputs)"


def handing_source(
    operator: Operator, saved: SavedCase, source: KernelSource, platform: str, codes: list[str]
) -> tuple[list[str], str]:
    """Of each array, or of its `Guarded`, and of the call. With no `platform`, nothing runs."""
    result, call, library = saved.result, saved.call, source.library
    # The plain call has guards too, which a script needs only if the kernel wrote to them.
    plain = Handover() if result.reason == "stray write" and library != "jax" else None
    handover = (result.handover or plain) if platform else None
    values = [f"INPUTS[{i}]{suffix}" for i, suffix in enumerate(codes)]
    device = repr("cuda" if platform == "gpu" else "cpu") if library == "torch" else "None"
    copy = {
        "numpy": "{}.copy()",
        "jax": f"jax.device_put({{}}.copy(), jax.devices({platform!r})[0])",
        "torch": f"to_torch({{}}.copy(), {device})",
    }[library]
    is_donated = handover and handover.kind == DONATED
    if library == "jax" and (is_donated or result.reason == "not in place"):
        copy = f"jax.device_put({copy}, may_alias=False)"
    arrays = list(map(copy.format, values))
    if not handover:
        return arrays, PLAIN_CALL
    if is_donated:
        return arrays, f"jax.jit(run, donate_argnums={tuple(range(len(arrays)))})(*inputs)"
    in_place = bool(result.case and result.case.program.mode == IN_PLACE)
    if library == "jax" or handover.kind == FAR:
        view = (
            "in_xla_layout({0}, {2})" if library == "jax" else f"far_apart({{1}}, {device}, {{2}})"
        )
        for i, layout in viewed_inputs(operator, handover, call.shapes).items():
            arrays[i] = view.format(arrays[i], values[i], layout.strides)
        return arrays, PLAIN_CALL
    first, calling = values, f"call_guarded(lambda *_: {PLAIN_CALL}, guarded"
    if handover.kind == REUSED:
        first = list(map(array_source, earlier_values(operator, source.inputs)))
        calling = f"call_twice(lambda *_: {PLAIN_CALL}, guarded, [{', '.join(values)}]"
    elif handover.kind == POISONED:
        calling += f", {handover.poison}"
    written = written_inputs(operator, in_place)
    return [
        f"Guarded({operator.input_name(i)!r}, {x}, {device}, strides={strides}, offset={offset}, "
        f"poison={handover.poison}, is_mutable={i in written})"
        for i, (x, (strides, offset)) in enumerate(
            zip(first, layouts_of(operator, handover, call.shapes, in_place))
        )
    ], f"{calling})"
