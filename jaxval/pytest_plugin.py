"""The pytest plugin. It loads in every session, so it imports nothing until a test uses jaxval."""

import inspect
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from jaxval.core.errors import UsageError

if TYPE_CHECKING:
    from xdist.workermanage import WorkerController

    from jaxval.testing.feed import Feed, ProgramTest

_FEEDS = pytest.StashKey[list["Feed"]]()
_WORKER_HEADINGS = pytest.StashKey[list[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("jaxval", "defaults for the tests that jaxval.testing makes")
    group.addoption("--jaxval-device", choices=("cpu", "gpu"), help="by default, the best present")
    group.addoption("--jaxval-suite", metavar="SUITE", help="quick, full, acl or acl-nightly")
    group.addoption("--jaxval-seed", type=int, metavar="N", help="decides every input")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_FEEDS], config.stash[_WORKER_HEADINGS] = [], []
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for name in ("device", "suite", "seed"):
        if (value := config.getoption(f"jaxval_{name}")) is not None:
            patch.setenv(f"JAXVAL_{name.upper()}", str(value))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    """Tells each feed which of its tests are left after selection."""
    if "jaxval.testing" not in sys.modules:
        return
    from jaxval.testing.supply import Sharing

    config = session.config
    tests = [(test, item) for item in session.items if (test := _program_test(item))]
    names = {test.feed: item.nodeid for test, item in tests}
    config.stash[_FEEDS] = list(names)
    for feed, name in names.items():
        feed.supply.selected.clear()
        if worker := getattr(config, "workerinput", None):
            base = config.option.basetemp if worker.get("jaxval_shares") else None
            folder = base and Path(base).parent / f"jaxval-{worker['testrunuid']}"
            feed.supply.run_under_xdist(Sharing(folder, name) if folder else None)
    for test, _ in tests:
        test.feed.supply.select(test.id)


def pytest_report_collectionfinish(config: pytest.Config, items: list[pytest.Item]) -> list[str]:
    """The header. Only now is it known whether any test needs the device."""
    feeds = config.stash[_FEEDS]
    if not feeds or config.option.collectonly or hasattr(config, "workerinput"):
        return []
    supply, is_next = feeds[0].supply, _program_test(items[0]) is not None
    try:
        supply.open(only_to_ask=not is_next)
    except UsageError as refusal:
        return [f"jaxval: {refusal}"]
    if not is_next:
        supply.close()
    return _lines([supply.heading])


def pytest_sessionfinish(session: pytest.Session) -> None:
    feeds = session.config.stash[_FEEDS]
    for feed in feeds:
        feed.supply.close()
    if hasattr(session.config, "workeroutput"):
        headings = [feed.supply.heading for feed in feeds]
        session.config.workeroutput["jaxval"] = headings + _closing_lines(feeds)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: "WorkerController") -> None:
    # Under `--dist each` the point is that every worker gives its own verdict.
    is_local = bool(node.gateway.spec.popen)
    node.workerinput["jaxval_shares"] = is_local and node.config.option.dist != "each"


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: "WorkerController") -> None:
    node.config.stash[_WORKER_HEADINGS] += getattr(node, "workeroutput", {}).get("jaxval", ())


def pytest_terminal_summary(
    terminalreporter: "pytest.TerminalReporter", config: pytest.Config
) -> None:
    """Under xdist only the workers see the device, so it is named at the end."""
    for line in _lines([*config.stash[_WORKER_HEADINGS], *_closing_lines(config.stash[_FEEDS])]):
        terminalreporter.write_line(line)


def _closing_lines(feeds: Iterable["Feed"]) -> list[str]:
    return [line for feed in feeds for line in feed.closing_lines]


def _lines(headings: Iterable[str]) -> list[str]:
    lines = (line for heading in headings for line in heading.splitlines())
    return [f"jaxval: {line}" for line in dict.fromkeys(lines)]


def _program_test(item: pytest.Item) -> "ProgramTest | None":
    from jaxval.testing.feed import ProgramTest

    if hasattr(item, "callspec"):
        found = item.callspec.params.get("program")
    else:
        method = inspect.getattr_static(getattr(item, "cls", None), item.name, None)
        found = getattr(method, "program", None)
    return found if isinstance(found, ProgramTest) else None
