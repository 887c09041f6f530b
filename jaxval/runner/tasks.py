"""What a pool asks of a worker. These run in the worker, on its one session."""

import contextlib
import pickle
import sys
from collections.abc import Callable
from typing import NamedTuple

from jaxval.core.result import Result
from jaxval.runner.plan import Batch
from jaxval.runner.session import Session
from jaxval.runner.settings import Settings
from jaxval.runner.sources import source_digest
from jaxval.runner.worker import announce_case
from jaxval.targets import configuration, module_state
from jaxval.targets.configuration import Configuration
from jaxval.targets.device import Environment
from jaxval.targets.interface import Interface
from jaxval.targets.naming import split_name
from jaxval.verdict.matching import Matcher


class Description(NamedTuple):
    """What a worker has found on loading the kernel and opening the device."""

    interfaces: dict[str, Interface]
    environment: Environment


_session: Session
_for_life = contextlib.ExitStack()
"""Never closed: a worker ends by being killed."""


def open_session(argv: list[str], switches: Configuration, pickled: bytes) -> Description:
    global _session
    # Unpickling imports the kernel's module. That may read the command line and the switches, and
    # it may set switches that the caller has changed again since.
    sys.argv = argv
    configuration.adopt(switches)
    settings: Settings = pickle.loads(pickled)
    configuration.adopt(switches)
    module_state.restore(settings.module_state or {})
    _session = Session(settings)
    _for_life.enter_context(_session.surroundings())
    return Description(_session.interfaces, _session.environment | _kernel_source(settings))


def run_batch(batch: Batch, pack: bool) -> tuple[list[Result], bool]:
    """The results, and whether the process is still usable. If it is not, they stop short."""
    packed = _session.packed(batch) if pack else {}
    if _session.health.is_lost:
        return [], False
    results = list(_session.judged(batch, packed, Matcher(), announce_case))
    return results, not _session.health.is_lost


def with_session[T](function: Callable[..., T], *args: object) -> tuple[T, bool]:
    """What `function(session, *args)` returns, and whether the process is still usable."""
    return function(_session, *args), not _session.health.is_lost and _session.device.is_healthy()


def _kernel_source(settings: Settings) -> dict[str, str]:
    """A checksum of the code that `--kernel` and `--load` name, which `--resume` compares."""
    modules, member = list(settings.loaded), []
    if isinstance(settings.kernel, str):
        # The function's name goes in too, as the name that a run records may have been censored.
        module, path, keywords = split_name(settings.kernel)
        modules, member = [module, *modules], [path, keywords]
    return {"kernel_source": source_digest(modules, repr(member))} if modules else {}
