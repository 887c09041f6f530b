"""The device under test, and a record of what surrounds it."""

import contextlib
import os
import platform
import re
import sys
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np

from jaxval.core.encoding import JsonObject
from jaxval.core.errors import UsageError
from jaxval.core.version import VERSION
from jaxval.targets import configuration

Environment = JsonObject
"""The `device`, `versions` and `flags` that results depend on, as `run.json` has them."""

_PACKAGES = {"jax": ("jax", "jaxlib"), "numpy": (), "torch": ("torch", "triton")}
_FLAGS = ("XLA_FLAGS", "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")
_PLAIN_VALUE = re.compile(r"[\w,+-]*|-?[\d.e+-]+")


@dataclass(frozen=True)
class Device:
    platform: str
    """cpu or gpu."""
    name: str
    library: str
    """Whose arrays the kernel gets: jax, numpy or torch."""
    handle: Any = None
    """The library's own object for it."""

    def is_healthy(self) -> bool:
        """False once a kernel has left the GPU's context unusable."""
        if self.platform == "cpu" or self.library == "numpy":
            return True
        try:
            if self.library == "torch":
                return sys.modules["torch"].ones(1, device=self.handle).item() == 1
            return int(sys.modules["jax"].device_put(np.int32(1), self.handle) + 1) == 2
        except Exception:
            return False


def find_device(wanted: str | None, library: str) -> Device:
    """The best device that `library` has, or the `wanted` kind. Never a fallback."""
    if library == "torch":
        return _torch_device(wanted)
    if library == "numpy" and wanted != "gpu":
        return Device("cpu", cpu_name(), library)
    import jax

    try:
        handle = jax.devices(wanted)[0]
    except RuntimeError as error:
        hint = " It needs a driver and `pip install 'jaxval[cuda13]'`." if wanted == "gpu" else ""
        raise UsageError(f"JAX finds no {wanted or 'usable'} device.{hint} ({error})") from None
    name = cpu_name() if handle.platform == "cpu" else handle.device_kind
    return Device(handle.platform, name, library, handle)


def _torch_device(wanted: str | None) -> Device:
    try:
        import torch
    except ImportError as error:
        raise UsageError(f"arrays='torch' needs PyTorch: {error}") from None
    if wanted != "cpu" and torch.cuda.is_available():
        return Device("gpu", torch.cuda.get_device_name(), "torch", torch.device("cuda"))
    if wanted == "gpu":
        raise UsageError("PyTorch finds no gpu device")
    return Device("cpu", cpu_name(), "torch", torch.device("cpu"))


def cpu_name() -> str:
    return cpu_field("model name") or platform.processor() or platform.machine()


def cpu_field(name: str) -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")


def describe_environment(device: Device, packages: tuple[str, ...] = ()) -> Environment:
    versions = {"jaxval": VERSION, "python": platform.python_version()}
    for package in ("numpy", *_PACKAGES[device.library], *packages):
        with contextlib.suppress(PackageNotFoundError):
            versions[package] = version(package)
    flags = {name: _without_paths(os.environ[name]) for name in _FLAGS if name in os.environ}
    return {
        "device": {"platform": device.platform, "name": device.name},
        "versions": versions,
        "flags": flags | configuration.current(),
    }


def _without_paths(flags: str) -> str:
    """Numbers and single words stay. Any other value may be a path or an address."""
    words = []
    for name, equals, value in (word.partition("=") for word in flags.split(" ")):
        shown = value if _PLAIN_VALUE.fullmatch(value) else "..."
        words.append(name + equals + shown if _PLAIN_VALUE.fullmatch(name) else "...")
    return " ".join(words)
