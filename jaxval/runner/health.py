"""Notices that a case has left this process unable to run the kernel.

After an illegal address on a GPU, every later call fails too, and none of those is to blame.
"""

import re
from collections.abc import Callable
from typing import ClassVar

from jaxval.core.errors import KERNEL_ERRORS, UsageError
from jaxval.targets.device import Device

ADVICE = (
    "Start a new process (in a notebook, restart its kernel), and pass isolate=True so that such "
    "a fault costs one case"
)
# The errors after which, by CUDA's documentation, a process has to be started again. An error's
# text is read only while no call has worked, since there is then none to repeat.
_STICKY = re.compile(
    r"illegal[ _](memory access|address|instruction)|misaligned[ _]address|device-side assert"
    r"|unspecified launch failure|LAUNCH_FAILED",
    re.IGNORECASE,
)


class Health:
    """After a kernel has raised, tests the device and repeats a call that worked before."""

    _culprit: ClassVar[str] = ""
    """The last case that did it, for the checks that come later in this process."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._control: tuple[int, Callable[[], object]] | None = None
        """The smallest call that has worked, and its size."""
        self.is_lost = self.was_lost_before = False
        self.last_case = ""
        """The id of the case in which it was lost."""

    def require(self) -> None:
        if self.is_lost or not self._device.is_healthy():
            culprit = Health._culprit or "something that ran earlier"
            raise UsageError(f"{culprit} has left this process unable to run the kernel. {ADVICE}")

    def has_worked(self, call: Callable[[], object], size: int) -> None:
        if size and (self._control is None or size < self._control[0]):
            self._control = size, call

    def has_raised(self, error: BaseException, subject: str) -> None:
        """Finds out whether `error` has left the process unusable. `subject` was being run."""
        if self.is_lost:
            return
        is_sticky = self._control is None and _STICKY.search(str(error))
        if is_sticky and Health._culprit:
            self.is_lost = self.was_lost_before = True
        elif is_sticky or not self._device.is_healthy() or self._control_fails():
            self.is_lost, Health._culprit = True, subject

    def _control_fails(self) -> bool:
        try:
            if self._control:
                self._control[1]()
        except KERNEL_ERRORS:
            return True
        return False
