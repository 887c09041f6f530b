"""Everything that a user can ask of a run, checked before anything compiles."""

import operator as builtin_operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxval import catalog
from jaxval.bounds.model import Model
from jaxval.catalog import Operator
from jaxval.core.dtypes import dtype_name
from jaxval.core.encoding import to_json
from jaxval.core.errors import choose, require, unknown
from jaxval.core.privacy import public
from jaxval.runner.known import KnownFailure, load_known
from jaxval.suites.scope import OPT_INS, SUITES, Scope
from jaxval.targets import configuration
from jaxval.targets.configuration import Configuration
from jaxval.targets.libraries import LIBRARIES
from jaxval.targets.module_state import State
from jaxval.targets.naming import Kernel, kernel_address, kernel_name
from jaxval.targets.runtimes import load_runtime, runtime_kernel_name

DEFAULT_TIMEOUT = 60.0
_NOT_RECORDED = ("address", "loaded", "switches", "module_state", "left_out")


@dataclass(frozen=True, kw_only=True)
class Settings:
    ops: tuple[str | Operator, ...] = ()
    """None at all is the whole catalogue."""
    kernel: Kernel | str | None = None
    """A function, `module:function`, or None for each operator's own implementation."""
    target: str | None = None
    """A runtime whose kernels are checked. It has its own operators and dtypes by default."""
    dtypes: tuple[str, ...] = ()
    layouts: tuple[str, ...] = ()
    pins: Mapping[str, Any] = field(default_factory=dict)
    suite: str = "quick"
    size: int = 1
    """How many times `full` draws its varied programs."""
    seed: int = 0
    model: Model = field(default_factory=Model)
    arrays: str | None = None
    opt_in: tuple[str, ...] = ()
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
        for argument, value, valid in (
            ("arrays", self.arrays, LIBRARIES),
            ("device", self.device, ("cpu", "gpu")),
            *(("opt_in", name, OPT_INS) for name in self.opt_in),
        ):
            if value is not None:
                choose(argument, value, valid)
        require(type(self.seed) is int, f"seed must be an integer, got {self.seed!r}")
        require(self.size >= 1, f"size must be at least 1, got {self.size}")
        require(self.workers is None or self.workers >= 1, "workers must be at least 1")
        require(self.timeout > 0, f"timeout must be positive, got {self.timeout}")
        if self.shard:
            index, count = self.shard
            require(1 <= index <= count, f"shard {index}/{count} must be from 1/N to N/N")
        are_named = bool(self.ops)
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

    def operators(self) -> dict[str, Operator]:
        return {operator.name: operator for operator in map(catalog.lookup, self.ops)}

    def kernel_for(self, op: str) -> Kernel | str | None:
        return runtime_kernel_name(self.target, op) if self.target else self.kernel

    def scopes(self, operator: Operator) -> list[Scope]:
        """What is asked of one operator: a scope for each layout, or none if it is left out."""
        if any(name not in operator.attribute_names for name in self.pins):
            return []
        named = self.pins.get("arithmetic")
        if named not in operator.arithmetics and any(
            named in other.arithmetics for other in self.operators().values()
        ):
            return []
        pins, usual = operator.parse(self.pins), operator.dtypes
        if self.target:
            runtime = load_runtime(self.target)
            pins, usual = runtime.held(operator.name) | pins, runtime.dtypes(operator.name)
        dtypes = [dtype for dtype in operator.dtypes if dtype in (self.dtypes or usual)]
        if pins.get("arithmetic") or pins.get("out_qinfo"):
            dtypes = [d for d in dtypes if operator.gives_codes(d, operator.defaults | pins)]
            require(dtypes, "arithmetic and out_qinfo are for quantized dtypes")
        suite = "quick" if self.suite == "fusion" else self.suite
        layouts = [{"layout": name} for name in self.layouts if name in operator.layouts]
        return [
            Scope(suite, tuple(dtypes), pins | layout, frozenset(self.opt_in), self.size)
            for layout in (layouts if self.layouts else [{}])
            if dtypes
        ]

    def to_json(self) -> dict[str, Any]:
        described = {
            "ops": list(self.operators()),
            "kernel": None if self.kernel is None else public(kernel_name(self.kernel)),
            "pins": dict(self.pins),
            "model": self.model.declared(),
        }
        recorded = {n: v for n, v in vars(self).items() if n not in _NOT_RECORDED}
        return to_json(recorded | described)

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

    def _adopt_target(self, target: str) -> None:
        runtime = load_runtime(target)
        require(self.kernel is None, f"target {target} brings its own kernels: name no other")
        require(self.device != "gpu", f"target {target} runs on the cpu only")
        require(self.arrays in (None, "numpy"), f"target {target} takes numpy arrays only")
        object.__setattr__(self, "arrays", "numpy")
        object.__setattr__(self, "ops", self.ops or tuple(runtime.builders))
        object.__setattr__(self, "opt_in", tuple(dict.fromkeys(self.opt_in + runtime.opt_in)))

    def _check_selection(self) -> None:
        operators = list(self.operators().values())
        owner = f"{operators[0].name} " if len(operators) == 1 else ""
        for argument, wanted, offered in (
            ("dtype", self.dtypes, [op.dtypes for op in operators]),
            ("layout", self.layouts, [op.layouts for op in operators]),
            ("attribute", self.pins, [op.attribute_names for op in operators]),
        ):
            valid = dict.fromkeys(name for names in offered for name in names)
            for name in wanted:
                if name not in valid:
                    raise unknown(owner + argument, name, valid)


def settings_from_keywords(
    ops: Any, kernel: Kernel | str | None, keywords: dict[str, Any]
) -> Settings:
    """`keywords` are those of `jaxval.check`. Any that it does not name pin an attribute."""
    pins = dict(keywords)

    def taken(*names: str) -> dict[str, Any]:
        return {name: pins.pop(name) for name in names if name in pins}

    dtypes, seed = pins.pop("dtypes", None), pins.pop("seed", 0)
    require(dtypes is None or _listed(dtypes), "dtypes is empty")
    require(ops is None or _listed(ops), "no operator is named")
    return Settings(
        ops=() if ops is None else _listed(ops),
        kernel=kernel,
        dtypes=() if dtypes is None else _listed(dtypes),
        seed=builtin_operator.index(seed) if hasattr(seed, "__index__") else seed,
        model=Model(**taken("subnormals", "operands", "algorithm")),
        opt_in=_listed(pins.pop("opt_in", ())),
        known=load_known(pins.pop("known", None)),
        **taken("target", "suite", "arrays", "device", "cache", "pack", "timeout", "workers"),
        pins=pins,
    )


def _listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)
