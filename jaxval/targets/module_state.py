"""The plain globals that a kernel reads, which a caller may have set since their module's import.

A worker imports the module afresh, and would otherwise run the kernel without `kernels.TILE = 8`.
"""

import sys
from types import FunctionType, ModuleType

from jaxval.targets.importing import file_of, is_installed
from jaxval.targets.libraries import names_in, reached_from
from jaxval.targets.naming import is_literal

State = dict[tuple[str, str], object]
"""By module and name."""


def read_by(kernel: object) -> State:
    """Leaves out a global that the kernel itself assigns, such as the flag of a lazy start."""
    reached = [item for item, library in reached_from(kernel) if not library]
    functions = [each for each in reached if isinstance(each, FunctionType)]
    uses = {use for each in functions for use in names_in(each.__code__)}
    names = {name for _, name in uses} - {name for how, name in uses if how == "STORE_GLOBAL"}
    modules = [sys.modules.get(each.__globals__.get("__name__", "")) for each in functions]
    modules += [each for each in reached if isinstance(each, ModuleType)]
    return {
        (module.__name__, name): value
        for module in set(filter(None, modules))
        if (file := file_of(module)) and not is_installed(file) and _is_imported_again(module)
        for name, value in vars(module).items()
        if name in names and not name.startswith("__") and is_literal(value)
    }


def restore(state: State) -> None:
    for (module, name), value in state.items():
        if module in sys.modules and getattr(sys.modules[module], name, None) != value:
            setattr(sys.modules[module], name, value)


def _is_imported_again(module: ModuleType) -> bool:
    """A script is not: cloudpickle sends its functions with their globals."""
    return module.__name__.partition(".")[0] not in ("__main__", "jaxval")
