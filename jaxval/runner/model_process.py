"""Runs models in a worker process, so that a runtime which aborts leaves a message."""

import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from jaxval.core.errors import UsageError
from jaxval.frontends.models.network import Network, Rewritable, Runnable, Values
from jaxval.runner.process import Crash, WorkerProcess
from jaxval.targets import sessions

_SECONDS = 600
"""For the runtime to load a model and run it."""
_LONGEST_MESSAGE = 600


class Ran(NamedTuple):
    values: dict[str, np.ndarray]
    """The outputs that are tensors of numbers."""
    rewritten: bytes
    """The model that the runtime made of this one, if that was asked for and it tells."""


class ModelProcess:
    def __init__(self, target: str) -> None:
        self.target = target
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = WorkerProcess({}, output=self._log.fileno())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.close()
        self._log.close()

    def begun(
        self, model: Runnable, values: Values, level: str = sessions.USUAL, rewrites: bool = False
    ) -> Callable[[], Ran]:
        """Starts a run, and gives the function that waits for it."""
        function, arguments = sessions.runner_of(self.target, level)
        is_told = rewrites and function is sessions.run_onnx
        function = sessions.with_rewritten if is_told else function
        inputs = [values[key] for key in model.inputs]
        self._process.begin(_SECONDS, function, model.data, inputs, *arguments)

        def outcome() -> Ran:
            found = self._outcome()
            outputs, rewritten = found if is_told else (found, b"")
            pairs = zip(model.outputs, outputs, strict=True)
            return Ran({key: y for key, y in pairs if _holds_numbers(y)}, rewritten)

        return outcome

    def exposing(self, network: Network, feeds: Values, level: str = sessions.USUAL) -> Values:
        """Every tensor of the network: its constants, its inputs and what its layers give."""
        fed = {port.key: feeds[port.key] for port in network.ports}
        return {**network.constants, **fed, **self.begun(network.exposed(), fed, level)().values}

    def fused(self, network: Rewritable, feeds: Values) -> bytes:
        """What the runtime makes of it before it changes layouts, which renames the tensors."""
        model = network.untouched()
        assert model
        return self.begun(model, feeds, sessions.FUSING, rewrites=True)().rewritten

    def _outcome(self) -> Any:
        try:
            return self._process.outcome()
        except Crash as crash:
            # A traceback ends with the runtime's own words.
            words = str(crash).rpartition(f"{crash.reason}: ")[2][:_LONGEST_MESSAGE]
            raise UsageError(f"{self.target} cannot run the model: {words}") from None


def _holds_numbers(output: object) -> bool:
    return isinstance(output, np.ndarray) and output.dtype.kind not in "OUSc"
