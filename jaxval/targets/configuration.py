"""The switches of JAX and PyTorch that change what a kernel computes.

A run records those that are not at their defaults, and sets them wherever it calls the kernel
again: in a worker, while shrinking, in a replay and in a reproducer.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from operator import attrgetter
from types import ModuleType
from typing import ClassVar

from jaxval.core.encoding import Json, JsonObject
from jaxval.core.errors import UsageError, choose

Configuration = Mapping[str, Json]
"""By name, the switches that are not at their defaults. The values are plain ones."""

# There are three kinds of switch. Each can be read, written, and spelt as a line of a script.


@dataclass(frozen=True)
class _JaxOption:
    library: ClassVar[str] = "jax"
    name: str
    default: object

    def read(self, jax: ModuleType) -> object:
        value = jax.config.values[self.name]
        return getattr(value, "value", value)  # some are members of an enum

    def write(self, jax: ModuleType, value: Json) -> None:
        jax.config.update(self.name, value)

    def statement(self, value: Json) -> str:
        return f"jax.config.update({self.name!r}, {value!r})"


@dataclass(frozen=True)
class _TorchAttribute:
    library: ClassVar[str] = "torch"
    path: str
    default: object

    @property
    def name(self) -> str:
        return f"torch.backends.{self.path}"

    def read(self, torch: ModuleType) -> object:
        return attrgetter(self.path)(torch.backends)

    def write(self, torch: ModuleType, value: Json) -> None:
        owner, _, attribute = f"backends.{self.path}".rpartition(".")
        setattr(attrgetter(owner)(torch), attribute, value)

    def statement(self, value: Json) -> str:
        return f"{self.name} = {value!r}"


@dataclass(frozen=True)
class _TorchFunctions:
    library: ClassVar[str] = "torch"
    getter: str
    setter: str
    default: object
    arguments: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"torch.{self.getter}({', '.join(self.arguments)})"

    def read(self, torch: ModuleType) -> object:
        value = attrgetter(self.getter)(torch)(*self.arguments)
        return str(value) if isinstance(value, torch.dtype) else value

    def write(self, torch: ModuleType, value: Json) -> None:
        value = getattr(torch, _DTYPES[value]) if value in _DTYPES else value
        attrgetter(self.setter)(torch)(*self.arguments, value)

    def statement(self, value: Json) -> str:
        last = value if value in _DTYPES else repr(value)
        return f"torch.{self.setter}({', '.join([*map(repr, self.arguments), last])})"


_DTYPES = {f"torch.{name}": name for name in ("float64", "float32", "float16", "bfloat16")}
_JAX_DEFAULTS = {
    "jax_enable_x64": False,
    "jax_default_matmul_precision": None,
    "jax_numpy_dtype_promotion": "standard",
    "jax_numpy_rank_promotion": "allow",
    "jax_allow_f16_reductions": True,
    "jax_softmax_custom_jvp": False,
    "jax_default_prng_impl": "threefry2x32",
    "jax_threefry_partitionable": True,
    "jax_random_seed_offset": 0,
    "jax_disable_jit": False,
    "jax_debug_nans": False,
    "jax_debug_infs": False,
    "jax_disable_most_optimizations": False,
    "jax_optimization_level": "UNKNOWN",
    "jax_exec_time_optimization_effort": 0.0,
    "jax_pallas_use_mosaic_gpu": True,
    "jax_pallas_enable_debug_checks": False,
    "jax_pallas_poison_buffers": False,
}
_TORCH_DEFAULTS = {
    # PyTorch has older and newer switches for TF32. The older ones set the newer, so they go first.
    "cudnn.allow_tf32": True,
    "fp32_precision": "none",
    "cuda.matmul.fp32_precision": "none",
    "cudnn.fp32_precision": "none",
    "cudnn.conv.fp32_precision": "tf32",
    "cudnn.rnn.fp32_precision": "tf32",
    "mkldnn.matmul.fp32_precision": "none",
    "mkldnn.conv.fp32_precision": "none",
    "cuda.matmul.allow_fp16_accumulation": False,
    "cuda.matmul.allow_fp16_reduced_precision_reduction": True,
    "cuda.matmul.allow_bf16_reduced_precision_reduction": True,
    "cudnn.enabled": True,
    "cudnn.benchmark": False,
    "cudnn.deterministic": False,
    "mkldnn.enabled": True,
}
_IN_ORDER: tuple[_JaxOption | _TorchAttribute | _TorchFunctions, ...] = (
    *(_JaxOption(*entry) for entry in _JAX_DEFAULTS.items()),
    _TorchFunctions("get_float32_matmul_precision", "set_float32_matmul_precision", "highest"),
    *(_TorchAttribute(*entry) for entry in _TORCH_DEFAULTS.items()),
    _TorchFunctions("is_grad_enabled", "set_grad_enabled", True),
    _TorchFunctions("get_default_dtype", "set_default_dtype", "torch.float32"),
    _TorchFunctions("are_deterministic_algorithms_enabled", "use_deterministic_algorithms", False),
    *(
        _TorchFunctions(
            f"backends.cuda.{kind}_sdp_enabled", f"backends.cuda.enable_{kind}_sdp", True
        )
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    ),
    *(
        _TorchFunctions("is_autocast_enabled", "set_autocast_enabled", False, (device,))
        for device in ("cpu", "cuda")
    ),
    _TorchFunctions("get_autocast_dtype", "set_autocast_dtype", "torch.bfloat16", ("cpu",)),
    _TorchFunctions("get_autocast_dtype", "set_autocast_dtype", "torch.float16", ("cuda",)),
)
_SWITCHES = {switch.name: switch for switch in _IN_ORDER}
# A release may lack a switch, and PyTorch hides an older one that a newer one contradicts.
_UNREADABLE = (KeyError, AttributeError, RuntimeError, TypeError)


def current() -> JsonObject:
    """As this thread has it. A library that is not loaded is at its defaults."""
    found = {}
    for name, switch in _SWITCHES.items():
        if library := sys.modules.get(switch.library):
            with contextlib.suppress(*_UNREADABLE):
                found[name] = switch.read(library)
    return {name: value for name, value in found.items() if value != _SWITCHES[name].default}


def among(flags: JsonObject) -> JsonObject:
    """The switches among the recorded flags of a run."""
    return {name: value for name, value in flags.items() if name in _SWITCHES}


def adopt(configuration: Configuration) -> None:
    """Sets these switches, and puts the others back to their defaults."""
    for name in configuration:
        import_module(_SWITCHES[choose("switch", name, _SWITCHES)].library)
    for name, switch in _SWITCHES.items():
        library, wanted = sys.modules.get(switch.library), configuration.get(name, switch.default)
        try:
            if library is None or switch.read(library) == wanted:
                continue
        except _UNREADABLE:
            continue
        try:
            switch.write(library, wanted)
        except (ValueError, *_UNREADABLE) as error:
            raise UsageError(f"cannot set {name} to {wanted!r}: {error}") from None


@contextlib.contextmanager
def adopted(configuration: Configuration) -> Iterator[None]:
    before = current()
    if before == configuration:
        yield
        return
    try:
        adopt(configuration)
        yield
    finally:
        adopt(before)


def statements(configuration: Configuration, library: str) -> list[str]:
    """The lines of a script that set the switches of one library, once that is imported."""
    chosen = (s for name, s in _SWITCHES.items() if name in configuration and s.library == library)
    return [switch.statement(configuration[switch.name]) for switch in chosen]
