"""Builds a spec and a kernel that are classes, as KernelBench does."""

import importlib.util
import inspect
import random
import sys
from types import ModuleType
from typing import Any

import numpy as np

from jaxval.api.grading.task import GET_INIT_INPUTS, Task
from jaxval.core.errors import require
from jaxval.targets.device import find_device
from jaxval.targets.importing import attempt_to, load_module
from jaxval.targets.libraries import is_module
from jaxval.targets.naming import Kernel, load_kernel

# The same in every run, so that a replay gets the parameters that the failure was found with.
_SEED_OF_PARAMETERS = 42


def import_libraries(task: Task) -> None:
    """PyTorch can be seeded only once it is there."""
    if task.mentions_torch and importlib.util.find_spec("torch"):
        importlib.import_module("torch")


def imported(source: str) -> ModuleType:
    """Whatever the module draws as it is imported is the same in every process."""
    seed_everything(_SEED_OF_PARAMETERS)
    return load_module(source)


def needs_building(found: object) -> bool:
    """Whether `built` may give something else than its name alone would."""
    return _is_class(found) or is_module(found)


def load_spec(name: str, problem: object, device: str | None) -> Kernel:
    with attempt_to(f"build {name}"):
        return built(load_kernel(name), problem, device)


def built(found: Any, problem: object, device: str | None, like: object = None) -> Kernel:
    """A class as an instance, and a PyTorch module on the device. Anything else stays as it is.

    Args:
        problem: the spec's module, whose `get_init_inputs` gives the arguments.
        like: the spec. A new module takes over its state, where name and shape are the same.
    """
    if _is_class(found):
        seed_everything(_SEED_OF_PARAMETERS)
        given: Any = getattr(problem, GET_INIT_INPUTS, list)()
        kind = type(given).__name__
        require(isinstance(given, list | tuple), f"{GET_INIT_INPUTS} must give a list, not {kind}")
        arguments = [on_device(each, device) for each in given]
        seed_everything(_SEED_OF_PARAMETERS)
        found = found(*arguments)
        if is_module(found) and is_module(like):
            _copy_state(like, found)
    return on_device(found, device)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed % 2**64)


def _is_class(found: object) -> bool:
    """Keywords may be bound to it."""
    return inspect.isclass(getattr(found, "func", found))


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def on_device(value: Any, device: str | None) -> Any:
    is_movable = is_module(value) or _is_tensor(value)
    return value.to(find_device(device, "torch").handle) if is_movable else value


def _copy_state(source: Any, target: Any) -> None:
    shapes = {name: x.shape for name, x in target.state_dict().items() if _is_tensor(x)}
    state = source.state_dict().items()
    shared = {n: x for n, x in state if _is_tensor(x) and shapes.get(n) == x.shape}
    target.load_state_dict(shared, strict=False)
