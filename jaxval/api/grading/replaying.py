"""The kernel that `jaxval replay` runs, which may be a class that has to be built."""

from dataclasses import dataclass
from typing import Any

from jaxval.api.grading.classes import built, import_libraries, imported, load_spec
from jaxval.api.grading.task import Task
from jaxval.cases.saved import SavedCase
from jaxval.core.errors import require
from jaxval.targets.importing import attempt_to
from jaxval.targets.naming import Kernel, load_kernel


def replayed_kernel(
    saved: SavedCase, kernel: str | None, spec: str | None, device: str | None
) -> Any:
    """What `replay_case` takes. As with its kernel, a saved case never has its spec imported."""
    if spec is not None:
        return _BuiltOnArrival(Task(spec, kernel), device)
    advice = f"add --spec {saved.spec_address}"
    require(not (kernel and saved.spec_address), f"this case's kernel has to be built: {advice}")
    return kernel


@dataclass(frozen=True)
class _BuiltOnArrival:
    """Is unpickled as the kernel itself, so that only a worker imports its file."""

    task: Task
    device: str | None

    def __reduce__(self) -> tuple[object, ...]:
        return _kernel_of, (self.task, self.device)


def _kernel_of(task: Task, device: str | None) -> Kernel:
    import_libraries(task)
    problem = imported(task.sources[0])
    spec = load_spec(task.spec_name, problem, device)
    imported(task.sources[1])
    with attempt_to(f"build {task.kernel_name}"):
        return built(load_kernel(task.kernel_name), problem, device, like=spec)
