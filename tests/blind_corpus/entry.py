"""A faulty kernel, its right twin, and a call that tells them apart."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jaxval


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str
    """shape, attribute, values, precision or memory."""
    subject: str | Callable
    """The name of an operator, or a spec."""
    faulty: Callable
    right: Callable
    witness: Callable
    """Takes a kernel, calls it as a real program would, and says whether it was right there."""
    options: dict = field(default_factory=dict, hash=False)
    """The keywords of the check: `dtypes` with one dtype, `arrays`, and any pins."""
    inputs: tuple = ()
    """For a spec, its `jaxval.Input`s."""

    def check(self, kernel, **more):
        if isinstance(self.subject, str):
            return jaxval.check(self.subject, kernel, **self.options | more)
        options = {name: value for name, value in self.options.items() if name != "dtypes"}
        return jaxval.check_function(kernel, self.subject, *self.inputs, **options | more)
