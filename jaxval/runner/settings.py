"""Everything that a user can ask of a run, checked before anything compiles."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import index as as_integer
from os import PathLike
from pathlib import Path
from typing import Any, SupportsIndex

from jaxval import catalog
from jaxval.bounds.model import OPTIONS as _MODEL_OPTIONS
from jaxval.bounds.model import Model
from jaxval.catalog import Operator
from jaxval.catalog.arithmetics import takes_codes
from jaxval.core.attributes import AttrValue, parse_ints
from jaxval.core.call import Shapes
from jaxval.core.dtypes import dtype_name
from jaxval.core.encoding import JsonObject, to_json
from jaxval.core.errors import UsageError, choose, require, unknown
from jaxval.core.grounds import listing
from jaxval.core.privacy import public
from jaxval.runner.known import KnownFailure, load_known
from jaxval.suites.scope import ASSUMPTIONS, OPT_INS, SUITES, ModelLayers, Scope
from jaxval.targets import configuration
from jaxval.targets.configuration import Configuration
from jaxval.targets.libraries import LIBRARIES
from jaxval.targets.module_state import State
from jaxval.targets.naming import Kernel, kernel_address, kernel_name
from jaxval.targets.runtimes import load_runtime, runtime_kernel_name

DEFAULT_TIMEOUT = 60.0
_PLAIN_OPTIONS = ("target", "suite", "arrays", "device", "cache", "pack", "timeout", "workers")
OPTIONS = (
    *_MODEL_OPTIONS,
    *_PLAIN_OPTIONS,
    "dtypes",
    "seed",
    "opt_in",
    "known",
    "shapes",
    "model",
    "assume",
)
"""The keywords of `jaxval.check` that go into its settings."""
_NOT_RECORDED = ("address", "loaded", "switches", "module_state", "left_out", "judges_memory")


@dataclass(frozen=True, kw_only=True)
class Settings:
    ops: tuple[str | Operator, ...] = ()
    """If there are none, the whole catalogue."""
    kernel: Kernel | str | None = None
    """A function, `module:function`, or None for each operator's own implementation."""
    target: str | None = None
    """A runtime whose kernels are checked. It has its own operators and dtypes by default."""
    dtypes: tuple[str, ...] = ()
    layouts: tuple[str, ...] = ()
    pins: Mapping[str, AttrValue] = field(default_factory=dict)
    suite: str = "quick"
    size: int = 1
    """How many times `full` draws its varied programs."""
    seed: int = 0
    model: Model = field(default_factory=Model)
    arrays: str | None = None
    opt_in: tuple[str, ...] = ()
    shapes: tuple[Shapes, ...] = ()
    layers: ModelLayers | None = None
    """Those of a model, in place of the suite's programs."""
    assume: tuple[str, ...] = ()
    judges_memory: bool = True
    """False where the kernel never sees the arrays, but only copies of them."""
    device: str | None = None
    cache: bool = True
    pack: bool = True
    workers: int | None = None
    timeout: float = DEFAULT_TIMEOUT
    """Seconds that one case may take in a worker process."""
    known: tuple[KnownFailure, ...] = ()
    shard: tuple[int, int] | None = None
    """Which part of the run, counted from 1, and of how many."""
    address: str | None = None
    """What `--kernel` takes to get this very kernel. A worker's copy could no longer tell."""
    named_ops: tuple[str, ...] | None = None
    """Those of `ops` that the user named. It is worked out once, before `ops` is filled in."""
    module_state: State | None = None
    """The plain globals that the kernel reads, as the caller has them."""
    left_out: tuple[str, ...] = ()
    """What the caller knows that no case will try."""
    loaded: tuple[str, ...] = ()
    """The modules that `--load` named."""
    switches: Configuration = field(default_factory=configuration.current)
    """Those of JAX and PyTorch in the caller, for the workers."""

    def __post_init__(self) -> None:
        choose("suite", self.suite, SUITES)
        if self.arrays is not None:
            choose("arrays", self.arrays, LIBRARIES)
        if self.device is not None:
            choose("device", self.device, ("cpu", "gpu"))
        for name in self.opt_in:
            choose("opt_in", name, OPT_INS)
        for name in self.assume:
            choose("assume", name, ASSUMPTIONS)
        require(
            not (self.shapes and "acl" in self.suite), f"the {self.suite} suite has its own shapes"
        )
        require(type(self.seed) is int, f"seed must be an integer, got {self.seed!r}")
        require(self.size >= 1, f"size must be at least 1, got {self.size}")
        require(self.workers is None or self.workers >= 1, "workers must be at least 1")
        require(self.timeout > 0, f"timeout must be positive, got {self.timeout}")
        if self.shard:
            index, count = self.shard
            require(1 <= index <= count, f"shard {index}/{count} must be from 1/N to N/N")
        are_named = bool(self.ops)
        if self.layers and self.named_ops is None:
            self._adopt_layers(self.layers)
        if self.target is not None:
            self._adopt_target(self.target)
        elif self.kernel is None:
            require(self.arrays in (None, "jax"), f"arrays={self.arrays!r} needs a kernel")
        else:
            require(len(self.ops) == 1, "a kernel needs exactly one operator to be checked as")
            object.__setattr__(self, "address", self.address or kernel_address(self.kernel))
        # Our own operators travel to workers by name, and the others as whole records.
        operators = dict.fromkeys(self._selected())
        ops = tuple(op.name if catalog.is_builtin(op) else op for op in operators)
        object.__setattr__(self, "ops", ops)
        if self.named_ops is None:
            object.__setattr__(self, "named_ops", tuple(op.name for op in operators if are_named))
        object.__setattr__(self, "dtypes", tuple(dict.fromkeys(map(dtype_name, self.dtypes))))
        self._check_selection()
        require(are_named or not self.shapes, "shapes need an operator to be for")

    def operators(self) -> dict[str, Operator]:
        return {operator.name: operator for operator in map(catalog.lookup, self.ops)}

    def model_for(self, op: str, dtype: str) -> Model:
        return self.model.for_dtype(dtype, self.dtypes or self.operators()[op].dtypes)

    def kernel_for(self, op: str) -> Kernel | str | None:
        return runtime_kernel_name(self.target, op) if self.target else self.kernel

    def scopes(self, operator: Operator) -> list[Scope]:
        """What is asked of one operator: a scope for each layout, or none if it is left out."""
        if any(name not in operator.attribute_names for name in self.pins):
            return []
        # An arithmetic that no operator of the run has is refused below, when it is parsed.
        arithmetic = self.pins.get("arithmetic")
        is_of_the_run = any(arithmetic in each.arithmetics for each in self.operators().values())
        if is_of_the_run and arithmetic not in operator.arithmetics:
            return []
        pins, usual = operator.parse(self.pins), operator.dtypes
        if self.target:
            runtime = load_runtime(self.target)
            pins, usual = runtime.held(operator.name) | pins, runtime.dtypes(operator.name)
        layers = self.layers.layers if self.layers else ()
        usual = tuple(layer.dtype for layer in layers) or usual
        dtypes = [dtype for dtype in operator.suite_dtypes if dtype in (self.dtypes or usual)]
        if pins.get("arithmetic") or pins.get("out_qinfo"):
            dtypes = [d for d in dtypes if operator.gives_codes(d, operator.defaults | pins)]
            require(dtypes, "arithmetic and out_qinfo are for quantized dtypes")
        if arithmetic:
            dtypes, asked = [d for d in dtypes if takes_codes(arithmetic, [d])], " or ".join(dtypes)
            require(dtypes, f"arithmetic {arithmetic} is not for {asked}")
        suite = "quick" if self.suite == "fusion" else self.suite
        layouts = [{"layout": name} for name in self.layouts if name in operator.layouts]
        rest = frozenset(self.opt_in), self.size, self.shapes, frozenset(self.assume)
        return [
            Scope(suite, tuple(dtypes), pins | layout, *rest, self.judges_memory, layers)
            for layout in (layouts if self.layouts else [{}])
            if dtypes
        ]

    def to_json(self) -> JsonObject:
        described = {
            "ops": list(self.operators()),
            "kernel": None if self.kernel is None else public(kernel_name(self.kernel)),
            "pins": {name: self._as_parsed(name, value) for name, value in self.pins.items()},
            "model": self.model.declared(),
            "layers": self.layers and self.layers.source,
        }
        recorded = {n: v for n, v in vars(self).items() if n not in _NOT_RECORDED}
        return to_json(recorded | described)

    def _as_parsed(self, pin: str, value: AttrValue) -> AttrValue:
        """A pin may come as what no file can hold, such as `np.int8`."""
        for operator in self.operators().values():
            with contextlib.suppress(UsageError):
                return operator.parse({pin: value})[pin]
        return value

    def _selected(self) -> list[Operator]:
        """In the `fusion` suite, an operator stands for the chains that it is part of."""
        if self.suite != "fusion":
            return list(map(catalog.lookup, self.ops or catalog.operators()))
        names = {catalog.lookup(op).name for op in self.ops}
        chains = catalog.chains()
        is_chain = self.kernel is None or names <= {*chains}
        require(is_chain, f"a kernel in the fusion suite stands for one of {', '.join(chains)}")
        chosen = [op for n, op in chains.items() if not names or names & {n, *n.split("+")}]
        require(chosen, f"no chain of the fusion suite holds {' or '.join(sorted(names))}")
        return chosen

    def _adopt_layers(self, model: ModelLayers) -> None:
        """Unless operators are named, all that the model and the target or the kernel share."""
        require(
            self.suite == "quick" and not self.shapes, "a model brings its own suite and shapes"
        )
        offered = list(dict.fromkeys(layer.op for layer in model.layers))
        require(offered, "no layer of the model is an operator of the catalogue")
        ops = [choose("operator of the model", catalog.lookup(op).name, offered) for op in self.ops]
        if not ops and self.target:
            ops = [op for op in offered if op in load_runtime(self.target).builders]
            require(ops, f"target {self.target} has no kernel for {listing(offered)}")
        elif not ops and self.kernel and len(offered) > 1:
            ops = [op for op in offered if op in re.findall(r"\w+", kernel_name(self.kernel))[-1:]]
            require(ops, f"name the kernel's operator with --op: {', '.join(offered)}")
        others = [op for op in offered if ops and op not in ops]
        left_out = [f"the model's layers of {listing(others, len(others))}"] * bool(others)
        object.__setattr__(self, "ops", tuple(ops or offered))
        object.__setattr__(self, "left_out", (*self.left_out, *left_out, *model.left_out))

    def _adopt_target(self, target: str) -> None:
        runtime = load_runtime(target)
        require(self.kernel is None, f"target {target} brings its own kernels: name no other")
        require(self.device != "gpu", f"target {target} runs on the cpu only")
        require(self.arrays in (None, "numpy"), f"target {target} takes numpy arrays only")
        object.__setattr__(self, "arrays", "numpy")
        object.__setattr__(self, "judges_memory", False)
        object.__setattr__(self, "ops", self.ops or tuple(runtime.builders))
        object.__setattr__(self, "opt_in", tuple(dict.fromkeys(self.opt_in + runtime.opt_in)))

    def _check_selection(self) -> None:
        operators = list(self.operators().values())
        owner = f"{operators[0].name} " if len(operators) == 1 else ""
        for argument, wanted, offered in (
            ("dtype", self.dtypes, [op.suite_dtypes for op in operators]),
            ("layout", self.layouts, [op.layouts for op in operators]),
            ("attribute", self.pins, [op.attribute_names for op in operators]),
        ):
            valid = dict.fromkeys(name for names in offered for name in names)
            for name in wanted:
                if name not in valid:
                    raise unknown(owner + argument, name, valid)


def settings_from_arguments(
    ops: object, kernel: Kernel | str | None, arguments: Mapping[str, Any], **fields: Any
) -> Settings:
    """Takes the options of `jaxval.check` from `arguments`, and ignores anything else there.

    An entry point hands over its `locals()`, so that only its signature lists its options. Any
    other `fields` go into the settings as they are.
    """
    dtypes, seed = arguments.get("dtypes"), arguments.get("seed", 0)
    require(dtypes is None or listed(dtypes), "dtypes is empty")
    require(ops is None or listed(ops), "no operator is named")
    return Settings(
        ops=() if ops is None else listed(ops),
        kernel=kernel,
        dtypes=() if dtypes is None else listed(dtypes),
        seed=as_integer(seed) if isinstance(seed, SupportsIndex) else seed,
        model=Model.of(arguments),
        opt_in=listed(arguments.get("opt_in", ())),
        shapes=parse_shapes(arguments.get("shapes")),
        layers=_layers(arguments),
        assume=listed(arguments.get("assume", ())),
        known=load_known(arguments.get("known")),
        **{name: arguments[name] for name in _PLAIN_OPTIONS if name in arguments},
        **fields,
    )


def _layers(arguments: Mapping[str, Any]) -> ModelLayers | None:
    path = arguments.get("model")
    if path is None:
        return None
    from jaxval.runner.model_layers import layers_in  # few runs need the readers of models

    require(isinstance(path, str | PathLike), f"model must be the path of a file, got {path!r}")
    return layers_in(Path(path), arguments.get("model_inputs", {}), arguments.get("target"))


def parse_shapes(shapes: object) -> tuple[Shapes, ...]:
    """Each entry has a shape for each input. For a single input, it may be that shape itself."""
    if shapes is None:
        return ()
    example = "shapes must be a list such as [((5, 77), (77, 3))], with an entry for each program"
    if not (isinstance(shapes, list | tuple) and shapes):
        raise UsageError(f"{example}, got {shapes!r}")
    found = []
    for entry in shapes:
        require(isinstance(entry, list | tuple), f"{example}, got {shapes!r}")
        is_bare = not any(isinstance(each, list | tuple) for each in entry)
        for shape in (each := [entry] if is_bare else entry):
            require(isinstance(shape, list | tuple), f"{example}, got {shapes!r}")
        found.append(tuple(parse_ints(minimum=0)("each of shapes", shape) for shape in each))
    return tuple(dict.fromkeys(found))


def listed(value: object) -> tuple[Any, ...]:
    """An option that takes one value or several."""
    return tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)
