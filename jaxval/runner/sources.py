"""A checksum of the code behind a kernel, which tells that it has been edited."""

import ast
import contextlib
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path

import psutil

from jaxval.targets.importing import file_of, is_installed, load_module

# A run records the versions of these, and they are large.
_RECORDED = {"jax", "jaxlib", "jaxval", "numpy", "torch", "triton", "__main__", "__mp_main__"}
_IMPORTER = re.compile(r"(import_module|__import__|spec_from_file_location|run_path)$")


def source_digest(modules: Iterable[str], member: str) -> str:
    """Of these modules or files, of all that they import, and of the libraries built beside them.

    An import inside a function has not run yet, so the user's own files are also read for theirs.
    `member` says which function of the first module is the kernel.
    """
    starts = [file for name in modules if (file := file_of(load_module(name)))]
    loaded = {  # the top package and the file of each module
        (name.partition(".")[0], file)
        for name, module in [*sys.modules.items()]
        if (file := file_of(module)) and name.partition(".")[0] not in _RECORDED
    }
    pending = [*starts, *(file for _, file in loaded if not is_installed(file))]
    files: set[Path] = set()
    while pending:
        if (file := pending.pop()) in files:
            continue
        files.add(file)
        if not is_installed(file):
            pending += _imported_by(file)
    # An installed package that the user's code imports counts with all of its loaded modules.
    packages = {package for package, file in loaded if file in files}
    files |= {file for package, file in loaded if package in packages}
    files |= _libraries_in({Path.cwd(), *(file.parent for file in starts)})
    # No folder goes in, so that a checkout may move.
    sums = sorted(zlib.crc32(file.read_bytes()) for file in files if file.is_file())
    return f"{zlib.crc32(repr([member, [file.name for file in starts], sums]).encode()):08x}"


def _imported_by(file: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # a compiled module, say
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from _files_along(alias.name, None)
            elif isinstance(node, ast.Call) and _IMPORTER.search(ast.unparse(node.func)):
                # The module's name may be computed, so take every file beside this one too.
                yield from file.parent.glob("*.py")
                for name in (n.value for n in node.args if isinstance(n, ast.Constant)):
                    yield from _files_along(str(name), None)
            elif isinstance(node, ast.ImportFrom):
                folder = str(file.parents[node.level - 1]) if node.level else None
                for alias in node.names:
                    yield from _files_along(f"{node.module or ''}.{alias.name}".strip("."), folder)


def _files_along(dotted: str, folder: str | None) -> Iterator[Path]:
    """The files of `a`, `a.b` and `a.b.c`, found without running any of them."""
    parts = dotted.split(".")
    if folder is None and (parts[0] in _RECORDED or parts[0] in sys.stdlib_module_names):
        return
    folders = [folder] if folder else sys.path
    for part in parts:
        spec = PathFinder.find_spec(part, folders)
        if spec and spec.origin:
            yield Path(spec.origin).resolve()
        folders = [str(Path(each, part)) for each in folders]


def _libraries_in(folders: set[Path]) -> set[Path]:
    """Those that ctypes or an FFI has loaded from the user's folders. Only Linux lists them."""
    maps = psutil.Process().memory_maps() if sys.platform == "linux" else []
    files = (Path(each.path) for each in maps if each.path.endswith(".so"))
    own = folders - {Path("/")}
    return {file for file in files if own.intersection(file.parents) and not is_installed(file)}
