"""Marks the steps that a right kernel may rearrange, and untangles correlated comparisons."""

from collections import defaultdict
from collections.abc import Iterator

from jaxval.bounds.grid import is_power_of_two
from jaxval.core.call import Shape
from jaxval.core.dtypes import FLOAT32, FloatFormat
from jaxval.graph.program import Program, Slot, Step, summed_terms
from jaxval.graph.stored_casts import mark_stored_casts

PRODUCTS = ("dot_general", "conv_general_dilated")
_CASTS = ("convert_element_type",)
_RESHAPES = ("reshape", "broadcast_in_dim")
_TRANSPARENT = (
    *_RESHAPES,
    *("transpose", "squeeze", "slice", "dynamic_slice", "rev", "concatenate", "stack", "split"),
    *("convert_element_type", "reduce_precision", "copy", "stop_gradient", "select_n", "neg"),
    *("max", "min", "clamp"),
)
ADDITIONS = ("add", "add_any", "sub")
_EXPONENTIALS = ("exp", "exp2", "logistic")


def analysed(program: Program) -> Program:
    mark_stored_casts(program, program.outputs)
    return _with_rearrangements(program)


def _with_rearrangements(program: Program) -> Program:
    for step in program.steps:
        for body in step.bodies:
            _with_rearrangements(body)
    _compare_with_rivals(program)
    _mark_scaled_sums(program)
    _mark_additions(program)
    _find_softmax(program)
    return program


def _mark_scaled_sums(program: Program) -> None:
    """A factor may be moved inside a sum: q may be scaled first, or a mean kept running."""
    scalings: defaultdict[Slot, list[tuple[FloatFormat, bool]]] = defaultdict(list)
    for step in reversed(program.steps):
        later = [each for slot in step.outputs for each in scalings[slot]]
        step.scaled = max((format for format, _ in later), key=lambda f: f.unit, default=None)
        step.scales_exactly = all(is_exact for _, is_exact in later)
        for slot, format, is_exact in _scaled_operands(program, step):
            scalings[slot].append((format, is_exact))


def _scaled_operands(program: Program, step: Step) -> Iterator[tuple[Slot, FloatFormat, bool]]:
    """Each with the format in which it may be scaled, and whether that is by a power of two."""
    if not step.is_float:
        return
    wide = min(FLOAT32, step.format, key=lambda format: format.unit)
    if step.name in ("mul", "div"):
        pairs = [step.inputs, step.inputs[::-1]] if step.name == "mul" else [step.inputs]
        for slot, factor in pairs:
            constant = None if factor.shape else program.constants.get(factor)
            is_exact = constant is not None and is_power_of_two(float(constant))
            yield slot, wide if factor.shape or is_exact else step.format, is_exact
    elif step.name in _EXPONENTIALS:
        yield step.inputs[0], wide, False
    elif step.scaled and step.name in (*_TRANSPARENT, *ADDITIONS):
        yield from ((slot, step.scaled, step.scales_exactly) for slot in step.inputs)


def _mark_additions(program: Program) -> None:
    """An addition may be regrouped with the next one, or start the accumulator of a long sum."""
    units: dict[Slot, float] = {}
    for step in reversed(program.steps):
        step.regrouped = max((units.get(slot, 0.0) for slot in step.outputs), default=0.0)
        unit = step.regrouped * (step.name in _TRANSPARENT)
        if step.is_float and step.name in ADDITIONS:
            unit = step.format.unit
        elif step.is_float and summed_terms(step) > 1:
            unit = min(step.format.unit, FLOAT32.unit)
        units |= {slot: max(unit, units.get(slot, 0.0)) for slot in step.inputs}
    terms: dict[Slot, int] = {}
    for step in program.steps:
        counts = tuple(terms.get(slot, 1) for slot in step.inputs)
        if step.name in ("add", "add_any"):
            step.terms, count = counts, sum(counts)
        elif step.name in _TRANSPARENT or (step.name == "mul" and not _all_shaped(step)):
            count = max(counts)
        else:
            count = summed_terms(step)
        terms |= dict.fromkeys(step.outputs, count)


def _all_shaped(step: Step) -> bool:
    return all(slot.shape for slot in step.inputs)


def _find_softmax(program: Program) -> None:
    """exp(x - shift), where nothing reads the result but its sum and the division by that."""
    readers: defaultdict[Slot, list[Step | None]] = defaultdict(list)
    for step in program.steps:
        for slot in step.inputs:
            readers[slot].append(step)
    for slot in program.outputs:
        readers[slot].append(None)

    def uses(step: Step, through: tuple[str, ...]) -> Iterator[tuple[Step, Slot]]:
        for reader in readers[step.outputs[0]]:
            if reader and reader.name in through:
                yield from uses(reader, through)
            else:
                yield reader or Step("output", (), (), {}), step.outputs[0]

    def is_shift(step: Step) -> bool:
        exps = [use for use, _ in uses(step, _CASTS)]
        if [use.name for use in exps] != ["exp"]:
            return False
        pairs = sorted(uses(exps[0], _CASTS), key=lambda pair: pair[0].name)
        if [use.name for use, _ in pairs] != ["div", "reduce_sum"]:
            return False
        (division, numerator), (total, _) = pairs
        kept = _kept(step.shape, total.params["axes"])
        return (
            list(uses(total, (*_CASTS, *_RESHAPES))) == [(division, division.inputs[1])]
            and division.inputs[0] == numerator
            and division.inputs[1].shape == step.inputs[1].shape == kept
        )

    for step in program.steps:
        if step.name == "sub" and step.is_float and is_shift(step):
            step.name = "softmax_shift"


def _kept(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _compare_with_rivals(program: Program) -> None:
    """The derivative of a maximum asks whether x equals it. Both carry the same error."""
    makers = {slot: step for step in program.steps for slot in step.outputs}

    def maker(slot: Slot, through: tuple[str, ...]) -> Step | None:
        step = makers.get(slot)
        return maker(step.inputs[0], through) if step and step.name in through else step

    for step in program.steps:
        if step.name == "eq":
            x, extreme = step.inputs[0], maker(step.inputs[1], _RESHAPES)
            if extreme is None or x not in extreme.inputs:
                continue
            if extreme.name in ("max", "min") and extreme.outputs[0] == step.inputs[1]:
                rival = extreme.inputs[1 - extreme.inputs.index(x)]
                step.name, step.inputs = "ge" if extreme.name == "max" else "le", (x, rival)
            elif extreme.name in ("reduce_max", "reduce_min"):
                axes = extreme.params["axes"]
                if step.inputs[1].shape == _kept(x.shape, axes):
                    step.name, step.inputs = "is_extreme", (x,)
                    step.params = {"axes": axes, "sign": 1 if extreme.name == "reduce_max" else -1}
        elif step.name == "reduce_sum" and step.is_float:
            found = maker(step.inputs[0], _CASTS)
            if found and found.name == "is_extreme" and found.params["axes"] == step.params["axes"]:
                step.name = "count_extremes"
