"""Imports the user's modules, by name or by file. A file is always that very file, as it is now."""

import contextlib
import importlib.util
import os
import sys
import sysconfig
import traceback
import zlib
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType

from jaxval.core.errors import UsageError, require

_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
_versions: dict[Path, tuple[int, int]] = {}
"""The time and size of each of the user's files when a kernel was last loaded from beside it."""


class MissingModule(UsageError):
    """The name leads to no code, so no code is at fault."""


def load_module(source: str) -> ModuleType:
    """A module by name, the working directory included, or by the path of its file."""
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise MissingModule(f"there is no file {source}")
    with attempt_to(f"import {source}"):
        return _from_file(Path(source).resolve()) if is_file else _by_name(source)


@contextlib.contextmanager
def attempt_to(action: str) -> Iterator[None]:
    """Turns what the user's code raises into a UsageError that tells the place."""
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        stack = traceback.extract_tb(error.__traceback__)
        frames = [f for f in stack if "importlib" not in f.filename and f.filename != __file__]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        cause = f"{type(error).__name__}: {error}{place}"
        raise UsageError(f"cannot {action}: {cause}") from error


def _by_name(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise MissingModule(f"cannot import {name}: ModuleNotFoundError: {error}") from None
        raise
    local = Path(*name.split(".")).with_suffix(".py")
    require(
        not local.is_file() or file_of(module) == local.resolve(),
        f"{name} is the name of another module too: write {local} for yours",
    )
    return module


def _from_file(path: Path) -> ModuleType:
    """Imports it under its usual name if that leads to this file, so that it is not run twice."""
    root, name = import_route(path)
    _forget_outdated(root)
    if str(root) in sys.path:
        sys.path.remove(str(root))
    sys.path.insert(0, str(root))  # for the modules that lie beside it
    top, dot, rest = name.partition(".")
    start = root / top / "__init__.py" if dot or path.name == "__init__.py" else path
    if _found_at(top) != start:  # the name is taken, or is none that `import` accepts
        top = f"{top if top.isidentifier() else 'kernel'}_{zlib.crc32(bytes(start)):08x}"
        if top not in sys.modules:
            _execute(top, start)
    module = import_module(top + dot + rest)
    _versions.update((file, _version(file)) for file in _loaded_from(root).values())
    return module


def _forget_outdated(root: Path) -> None:
    """Unloads all the modules of a folder if one has been edited.

    It also unloads those from elsewhere that have the name of a file in it, and would hide that.
    """
    own = _loaded_from(root)
    edited = [f for f in own.values() if _versions.get(f, _version(f)) != _version(f)]
    for file in edited:
        # Python takes bytecode for fresh if the size and the second of the last edit are the same.
        Path(importlib.util.cache_from_source(str(file))).unlink(missing_ok=True)
    outdated = list(own) if edited else []
    for name, file in _loaded_from(Path(root.anchor)).items():
        top = root / name.partition(".")[0]
        has_twin = top.with_suffix(".py").is_file() or (top / "__init__.py").is_file()
        if has_twin and not file.is_relative_to(root):
            outdated.append(name)
    for name in outdated:
        del sys.modules[name]


def _loaded_from(folder: Path) -> dict[str, Path]:
    """The user's modules that lie in a folder, by name."""
    loaded = {}
    for name, module in [*sys.modules.items()]:
        is_exempt = name.partition(".")[0] in ("__main__", "jaxval", *sys.builtin_module_names)
        # To resolve the path of each of the thousands of installed modules would be slow.
        written = str(getattr(module, "__dict__", {}).get("__file__"))
        if is_exempt or "-packages" in written or written.startswith(_STANDARD_LIBRARY):
            continue
        if (file := file_of(module)) and file.is_relative_to(folder) and not is_installed(file):
            loaded[name] = file
    return loaded


def _version(file: Path) -> tuple[int, int]:
    return (file.stat().st_mtime_ns, file.stat().st_size) if file.exists() else (0, 0)


def _found_at(name: str) -> Path | None:
    if name in sys.modules:
        return file_of(sys.modules[name])
    importlib.invalidate_caches()
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    return Path(spec.origin).resolve() if spec and spec.has_location and spec.origin else None


def _execute(name: str, path: Path) -> None:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise


def import_route(path: Path) -> tuple[Path, str]:
    """The folder from which a file is imported, and its dotted name there."""
    root, parts = path.parent, [] if path.name == "__init__.py" else [path.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    return root, ".".join(part.replace(".", "-") for part in parts)


def file_of(module: object) -> Path | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    return Path(file).resolve() if isinstance(file, str) else None


def is_installed(path: Path) -> bool:
    """Whether a file belongs to Python or to an installed package, and not to the user."""
    in_packages = {"site-packages", "dist-packages"} & {*path.parts}
    return bool(in_packages) or path.is_relative_to(Path(_STANDARD_LIBRARY).resolve())
