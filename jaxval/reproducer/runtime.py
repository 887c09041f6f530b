"""The definitions that reproducers are made of. Each script gets a copy of those that it uses."""

import ast
import base64
import contextlib
import functools
import importlib.util
import inspect
import linecache
import re
import sys
import types
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxval.targets.guards import in_torch


class QuantInfo(NamedTuple):
    """real = scale * (code - zero_point)"""

    scale: Any
    zero_point: Any = 0

    @property
    def per_channel(self) -> bool:
        return np.ndim(self.scale) == 1


class BlockInfo(NamedTuple):
    """The same, with a scale and a zero point for each block."""

    scale: Any
    zero_point: Any = 0
    block: tuple[int, ...] = ()
    tensor_scale: float | None = None


class QArray(NamedTuple):
    values: Any
    qinfo: QuantInfo

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)


SOURCES: dict[str, str] = {}


def copied(name: str) -> types.ModuleType:
    """The module whose text is in SOURCES."""
    label, source = f"<copy of {name}>", SOURCES.get(name, "")
    if label in sys.modules:
        return sys.modules[label]

    def submodule(attribute: str) -> types.ModuleType:
        if f"{name}.{attribute}" not in SOURCES:
            raise AttributeError(f"the copy of {name} has no {attribute}")
        return copied(f"{name}.{attribute}")

    module = sys.modules[label] = types.ModuleType(label)
    vars(module).update(copied=copied, __getattr__=submodule, __file__=label)
    linecache.cache[label] = (0, None, source.splitlines(True), label)  # Triton reads its source
    exec(compile(source, label, "exec"), vars(module))
    return module


def unpacked(text: str, dtype: type, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype).reshape(shape).copy()


def imported(name: str, /, **bound: object) -> Any:
    """What MODULE:FUNCTION or FILE.py:FUNCTION names. FUNCTION(tile=8) binds keywords.

    So does `bound`, if the function takes them and binds none itself.
    """
    try:
        parts = re.fullmatch(r"(.+?):([\w.]+)(\(.*\))?", name)
        if not parts:
            raise ValueError("it names no function")
        sys.path.insert(0, "")
        load = module_in if parts[1].endswith(".py") else importlib.import_module
        found: Any = functools.reduce(getattr, parts[2].split("."), load(parts[1]))
        call: Any = ast.parse(f"f{parts[3] or '()'}", mode="eval").body
        keywords = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
    except (Exception, SystemExit) as error:
        print(f"cannot import {name}: {type(error).__name__}: {error}", file=sys.stderr)
        print("Give the kernel as an argument: FILE.py:FUNCTION", file=sys.stderr)
        sys.exit(2)
    if not parts[3] and not isinstance(found, functools.partial):
        with contextlib.suppress(TypeError, ValueError):
            inspect.signature(found).bind_partial(**bound)
            keywords = bound
    return functools.partial(found, **keywords) if keywords else found


def module_in(file: str) -> types.ModuleType:
    """That very file, from the working directory or from beside this script."""
    places = [path for path in (Path(file), Path(__file__).parent / file) if path.is_file()]
    if not places:
        raise FileNotFoundError(f"{file} is neither in the working directory nor beside the script")
    start = places[0].resolve()
    root, names = start.parent, [] if start.name == "__init__.py" else [start.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        start, root, names = root / "__init__.py", root.parent, [root.name, *names]
    sys.path.insert(0, str(root))
    if names[0] in (*sys.modules, *sys.stdlib_module_names) or not names[0].isidentifier():
        names[0] = "given_module"
    spec = importlib.util.spec_from_file_location(names[0], start)
    assert spec and spec.loader
    sys.modules[names[0]] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[names[0]])
    return importlib.import_module(".".join(names))


def to_torch(x: np.ndarray, device: str) -> Any:
    return in_torch(x).to(device)


def from_torch(x: object) -> np.ndarray:
    import torch

    if not isinstance(x, torch.Tensor):
        return np.asarray(x)
    bits = x.detach().view(getattr(torch, f"int{8 * x.element_size()}"))
    return bits.cpu().numpy().view(str(x.dtype).removeprefix("torch."))


def is_right(
    got: np.ndarray,
    dtypes: list[type],
    expected: np.ndarray,
    allowed: Any,
    zero_sign: Any = 0,
    stands_out: Any = None,
) -> bool:
    """`allowed` lists (low, high) ranges, one of which must hold each element. NaN allows NaN.

    Where `zero_sign` is 1 or -1, a zero must have that sign. `stands_out` judges all together.
    """
    if got.shape != expected.shape or got.dtype not in dtypes:
        print(f"got {got.dtype} {got.shape}, expected {np.dtype(dtypes[0])} {expected.shape}")
        return False
    got = got.view(dtypes[0]) if got.dtype == np.uint8 else got  # the bits of a narrow float
    got, right = got.astype(np.float64), np.zeros(got.shape, bool)
    ranges = [np.array(ends, np.float64) for ends in allowed]
    for low, high in ranges:
        right |= ((low <= got) & (got <= high)) | (np.isnan(low) & np.isnan(got))
    right &= (got != 0) | (np.copysign(1, got) != -zero_sign)
    if stands_out and right.all():
        with np.errstate(all="ignore"):
            right = ~stands_out(got)
    print(f"{np.sum(~right)} of {right.size} elements are wrong")
    for index in np.argwhere(~right)[:20].tolist():
        at = tuple(index)
        low, high, value = float(ranges[0][0][at]), float(ranges[0][1][at]), float(expected[at])
        print(
            f"  {index}: got {got[at]:.10g}, expected {value:.10g}, "
            f"bound {max(value - low, high - value):.3g} (from {low:.10g} to {high:.10g})"
        )
    return bool(right.all())
