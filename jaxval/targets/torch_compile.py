"""Keeps `torch.compile` from running the original function in place of the compiled one."""

import contextlib
import sys

_NO_LIMIT = 2**20


def compiling_every_shape() -> contextlib.AbstractContextManager[object]:
    """By default it goes eager after 8 recompiles, and after an error if those are suppressed."""
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo is None:
        return contextlib.nullcontext()
    limits = ("recompile_limit", "accumulated_recompile_limit")
    if not hasattr(dynamo.config, limits[0]):  # before PyTorch 2.7
        limits = ("cache_size_limit", "accumulated_cache_size_limit")
    return dynamo.config.patch(**dict.fromkeys(limits, _NO_LIMIT), suppress_errors=False)


def forget_compiled() -> None:
    """Otherwise a function that has reached the limit earlier in this process stays eager."""
    if "torch._dynamo" in sys.modules:
        sys.modules["torch"].compiler.reset()
