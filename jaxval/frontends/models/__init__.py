"""Model files as networks of layers, each of which can be read as an operator with a bound."""

from importlib import import_module
from pathlib import Path

from jaxval.core.errors import require
from jaxval.frontends.models.network import LARGEST_MODEL, Network
from jaxval.targets.runtimes import TARGETS, require_installed

# By suffix, the package that reads such a file and the target that runs it by default.
_FORMATS = {".onnx": ("onnx", "onnxruntime"), ".tflite": ("tflite", "litert-xnnpack")}
_LFS_POINTER = b"version https://git-lfs"


def target_for(path: Path, named: str | None) -> str:
    """The target that was `named`, if it runs such files, or else the usual one."""
    suffix = path.suffix.lower()
    require(suffix in _FORMATS, f"a model is an {' or a '.join(_FORMATS)} file, not {path}")
    usual = _FORMATS[suffix][1]
    require_installed(target := named or usual)
    fitting = [name for name in TARGETS if TARGETS[name][0] == TARGETS[usual][0]]
    require(target in fitting, f"{target} runs no {suffix} file: use {', '.join(fitting)}")
    return target


def open_model(path: Path) -> Network:
    target_for(path, None)
    require(path.is_file(), f"cannot read {path}: there is no such file")
    size = path.stat().st_size
    require(size, f"cannot read {path}: it is empty")
    require(size <= LARGEST_MODEL, f"{path} has {size:,} bytes, of {LARGEST_MODEL:,} at most")
    with path.open("rb") as file:
        is_pointer = file.read(len(_LFS_POINTER)) == _LFS_POINTER
    require(not is_pointer, f"{path} is only a pointer to the model: fetch that with git lfs pull")
    package, _ = _FORMATS[path.suffix.lower()]
    network: Network = import_module(f"{__name__}.{package}.network").opened(path)
    require(network.layers, f"{path} has no node that its runtime computes")
    return network
