"""Calls a kernel as one program asks, and watches over the health of the process meanwhile."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from jaxval.core.call import Call
from jaxval.core.case import CALL, IN_PLACE, Program
from jaxval.core.errors import KERNEL_ERRORS, Violation
from jaxval.core.handovers import DONATED, GIVEN, PLAIN, Handover
from jaxval.core.quantized import with_values
from jaxval.runner.health import Health
from jaxval.targets.direct import Target, fetch
from jaxval.targets.giant import Giant, giants
from jaxval.targets.handing import call_directly, in_jax

Turn = Callable[[], contextlib.AbstractContextManager[object]]
"""Is entered for as long as the kernel runs."""


class Caller:
    """It compiles when first needed, and then only once."""

    def __init__(
        self, target: Target, program: Program, health: Health, turn: Turn = contextlib.nullcontext
    ) -> None:
        self.target, self.health, self._program, self._turn = target, health, program, turn
        self.is_in_place = program.mode == IN_PLACE
        self.subject = f"a case of {program.id}"
        """What is blamed if a call leaves the process unusable."""
        self._is_jitted = program.mode != CALL and target.device.library == "jax"
        self._compiled: Callable[[Call], object] | BaseException | None = None

    def __call__(self, call: Call, handover: Handover = PLAIN) -> object:
        """The output, on the host."""
        with self._watched():
            output = self._output(call, handover)
        if handover == PLAIN:
            self.health.has_worked(lambda: self._output(call, handover), call.elements)
        return output

    def giants(self, call: Call, limits: Sequence[int]) -> Iterator[Giant]:
        def run(*arrays: Any) -> Any:
            return self.target.invoke(call.with_inputs(*map(with_values, call.inputs, arrays)))

        with self._watched():
            yield from giants(
                self.target, call, self._jitted(call) if self._is_jitted else run, limits
            )

    @property
    def has_given_views(self) -> bool:
        return bool(self.target.operator.strides)

    def forget_given_views(self) -> None:
        """From now on, arrays that the user gave as views are handed over as contiguous copies."""
        self.target = replace(self.target, operator=replace(self.target.operator, strides={}))

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        with self._turn():
            try:
                yield
            except (NotImplementedError, Violation):
                raise
            except KERNEL_ERRORS as error:
                self.health.has_raised(error, self.subject)
                raise

    def _output(self, call: Call, handover: Handover) -> object:
        if not self._is_jitted and handover.kind != DONATED:
            return call_directly(self.target, call, self.is_in_place, handover)
        if handover.kind != GIVEN:
            arrays = in_jax(self.target, call.inputs, handover)
            return fetch(self._jitted(call, handover.kind == DONATED)(*arrays))
        if self._compiled is None:
            from jaxval.targets.compiled import compile_alone  # it loads JAX

            try:
                self._compiled = compile_alone(self.target, self._program, call)
            except KERNEL_ERRORS as error:
                self._compiled = error
        if isinstance(self._compiled, BaseException):
            raise self._compiled
        return self._compiled(call)

    def _jitted(self, call: Call, donates: bool = False) -> Callable[..., Any]:
        from jaxval.targets.compiled import of_arrays  # it loads JAX

        return of_arrays(self.target, self._program, call, donates)
