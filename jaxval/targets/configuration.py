"""The switches of JAX and PyTorch that change what a kernel computes.

A run records those that are not at their defaults, and sets them wherever it calls the kernel
again: in a worker, while shrinking, in a replay and in a reproducer.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from enum import Enum
from importlib import import_module
from operator import attrgetter
from types import ModuleType
from typing import NamedTuple

from jaxval.core.encoding import Json, JsonObject
from jaxval.core.errors import UsageError, choose

Configuration = Mapping[str, Json]
"""By name, the switches that are not at their defaults. The values are plain ones."""


class _Switch(NamedTuple):
    """It is read and set by two functions of its library, or else it is an attribute."""

    library: str
    name: str
    default: object
    """Or a function of the library, if its releases differ."""
    getter: str
    """The dotted path of the function, or of the attribute."""
    setter: str = ""
    arguments: tuple[str, ...] = ()
    """What both functions take first."""

    def read(self, library: ModuleType) -> object:
        found = attrgetter(self.getter)(library)
        value = found(*self.arguments) if self.setter else found
        if isinstance(value, Enum):
            return value.value
        return str(value) if type(value).__name__ == "dtype" else value

    def write(self, library: ModuleType, value: Json) -> None:
        if self.setter:
            value = getattr(library, _DTYPES[value]) if value in _DTYPES else value
            attrgetter(self.setter)(library)(*self.arguments, value)
        else:
            owner, _, attribute = self.getter.rpartition(".")
            setattr(attrgetter(owner)(library), attribute, value)

    def statement(self, value: Json) -> str:
        """`write`, as a line of a script."""
        if not self.setter:
            return f"{self.name} = {value!r}"
        words = [*map(repr, self.arguments), value if value in _DTYPES else repr(value)]
        return f"{self.library}.{self.setter}({', '.join(words)})"


def _jax_option(name: str, default: object) -> _Switch:
    return _Switch("jax", name, default, "config.values.__getitem__", "config.update", (name,))


def _torch_attribute(path: str, default: object) -> _Switch:
    return _Switch("torch", f"torch.backends.{path}", default, f"backends.{path}")


def _torch_pair(getter: str, setter: str, default: object, *arguments: str) -> _Switch:
    name = f"torch.{getter}({', '.join(arguments)})"
    return _Switch("torch", name, default, getter, setter, arguments)


_DTYPES = {f"torch.{name}": name for name in ("float64", "float32", "float16", "bfloat16")}
_JAX_DEFAULTS = {
    "jax_enable_x64": False,
    "jax_default_matmul_precision": None,
    "jax_numpy_dtype_promotion": "standard",
    "jax_numpy_rank_promotion": "allow",
    "jax_allow_f16_reductions": True,
    "jax_softmax_custom_jvp": lambda jax: jax.__version_info__ >= (0, 12),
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
_IN_ORDER = (
    *(_jax_option(*entry) for entry in _JAX_DEFAULTS.items()),
    _torch_pair("get_float32_matmul_precision", "set_float32_matmul_precision", "highest"),
    *(_torch_attribute(*entry) for entry in _TORCH_DEFAULTS.items()),
    _torch_pair("is_grad_enabled", "set_grad_enabled", True),
    _torch_pair("get_default_dtype", "set_default_dtype", "torch.float32"),
    _torch_pair("are_deterministic_algorithms_enabled", "use_deterministic_algorithms", False),
    *(
        _torch_pair(f"backends.cuda.{kind}_sdp_enabled", f"backends.cuda.enable_{kind}_sdp", True)
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    ),
    _torch_pair("is_autocast_enabled", "set_autocast_enabled", False, "cpu"),
    _torch_pair("is_autocast_enabled", "set_autocast_enabled", False, "cuda"),
    _torch_pair("get_autocast_dtype", "set_autocast_dtype", "torch.bfloat16", "cpu"),
    _torch_pair("get_autocast_dtype", "set_autocast_dtype", "torch.float16", "cuda"),
)
_SWITCHES = {switch.name: switch for switch in _IN_ORDER}
# A release may lack a switch, and PyTorch hides an older one that a newer one contradicts.
_UNREADABLE = (KeyError, AttributeError, RuntimeError, TypeError)


def _readings() -> Iterator[tuple[_Switch, object, object]]:
    """Each switch that can be read, with its value at that moment and its default."""
    for switch in _SWITCHES.values():
        if library := sys.modules.get(switch.library):
            with contextlib.suppress(*_UNREADABLE):
                default = switch.default(library) if callable(switch.default) else switch.default
                yield switch, switch.read(library), default


def current() -> JsonObject:
    """As this thread has it. A library that is not loaded is at its defaults."""
    return {switch.name: value for switch, value, default in _readings() if value != default}


def among(flags: JsonObject) -> JsonObject:
    """The switches among the recorded flags of a run."""
    return {name: value for name, value in flags.items() if name in _SWITCHES}


def adopt(configuration: Configuration) -> None:
    """Sets these switches, and puts the others back to their defaults."""
    for name in configuration:
        import_module(_SWITCHES[choose("switch", name, _SWITCHES)].library)
    for switch, value, default in _readings():
        if value != (wanted := configuration.get(switch.name, default)):
            try:
                switch.write(sys.modules[switch.library], wanted)
            except (ValueError, *_UNREADABLE) as error:
                raise UsageError(f"cannot set {switch.name} to {wanted!r}: {error}") from None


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


@contextlib.contextmanager
def jax_options(options: Mapping[str, object]) -> Iterator[None]:
    """Sets any of JAX's options for a while, be they switches or not."""
    config = import_module("jax").config
    with contextlib.ExitStack() as stack:
        for name, value in options.items():
            stack.callback(config.update, name, config.values[name])
            config.update(name, value)
        yield


def statements(configuration: Configuration, library: str) -> list[str]:
    """The lines of a script that set the switches of one library, once that is imported."""
    chosen = (s for name, s in _SWITCHES.items() if name in configuration and s.library == library)
    return [switch.statement(configuration[switch.name]) for switch in chosen]
