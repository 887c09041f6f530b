"""Arm Compute Library's precommit and nightly cases: its shapes, attributes and fills."""

import functools
import itertools
import json
from collections.abc import Iterator
from importlib.resources import files

from jaxval.catalog.record import Attrs, Shapes
from jaxval.catalog.record.contract import Contract
from jaxval.core.attributes import weight_layout
from jaxval.core.call import Shape
from jaxval.core.case import FITTED, Fill, Program, Series
from jaxval.core.dtypes import element_type
from jaxval.core.encoding import Json, JsonObject, attributes_from_json
from jaxval.suites.scope import Scope
from jaxval.targets.interface import Interface


@functools.cache
def _matrix() -> JsonObject:
    return json.loads(files("jaxval.suites").joinpath("acl_matrix.json").read_bytes())


def acl_cases(suite: str) -> Iterator[tuple[JsonObject, JsonObject]]:
    """Each (group, case) of `acl` or `acl-nightly`, in the matrix's own terms."""
    for group in _matrix()["groups"]:
        axes = group["product"]
        if suite == "acl-nightly":
            if "nightly" not in group:
                continue
            axes = axes | group["nightly"]["replace"]
        choices = [_matrix()["shape_sets"][v] if isinstance(v, str) else v for v in axes.values()]
        for values in itertools.product(*choices):
            case = group["fixed"] | dict(zip(axes, values))
            yield group, case | case.pop("config", {})


def acl_series(operator: Contract, interface: Interface, scope: Scope) -> Iterator[Series]:
    """A pin selects among the cases. An attribute that the kernel lacks goes to its default."""
    fixed = scope.fixed(operator, interface)
    recipes: dict[Program, list[tuple[tuple[str, Json], ...]]] = {}
    for group, raw in acl_cases(scope.suite):
        if group["op"] != operator.name or group["dtype"] not in scope.dtypes:
            continue
        case = attributes_from_json(raw)
        attrs = operator.defaults | {n: case[n] for n in operator.attribute_names if n in case}
        if any(attrs[name] != pin for name, pin in scope.pins.items() if name != "arithmetic"):
            continue
        if element_type(group["dtype"]).is_quantized and "arithmetic" in attrs:
            attrs["arithmetic"] = case.get("arithmetic", "acl") if interface.own else None
            attrs["out_qinfo"] = FITTED
        attrs |= fixed
        shapes = _shapes(case, attrs, interface)
        if operator.admits(shapes, attrs):
            program = scope.program(operator, interface, group["dtype"], shapes, attrs)
            recipes.setdefault(program, []).append(_recipe(group, case))
    for program, known in recipes.items():
        names = (f"acl-{i + 1}" if i else "acl" for i in range(len(known)))
        yield Series(program, tuple(map(Fill, names, dict.fromkeys(known))))


def _shapes(case: JsonObject, attrs: Attrs, interface: Interface) -> Shapes:
    def moved(shape: Shape, given: str, wanted: str) -> Shape:
        return tuple(shape[given.index(axis)] for axis in wanted)

    if "shape_nchw" in case:
        return (moved(case["shape_nchw"], "NCHW", attrs["layout"]),)
    if "w_shape" not in case:
        return (case["shape"],)
    x = moved(case["shape"], "NDHWC", attrs["layout"])
    w = moved(case["w_shape"], "DHWIO", weight_layout(attrs["layout"]))
    has_bias = case["has_bias"] or interface.required_inputs > 2
    return (x, w, case["w_shape"][-1:]) if has_bias else (x, w)


def _recipe(group: JsonObject, case: JsonObject) -> tuple[tuple[str, Json], ...]:
    (limits,) = group["fill"].values()
    recipe: JsonObject = {"range": tuple(limits)}
    if "qinfo" in case:
        recipe["qinfos"] = tuple(case[name] for name in ("qinfo", "w_qinfo") if name in case)
        recipe["out_qinfo"] = case.get("out_qinfo", case["qinfo"])
    if "bias_fill" in group:
        recipe["bias_range"] = tuple(group["bias_fill"]["uniform_int"])
    return tuple(recipe.items())
