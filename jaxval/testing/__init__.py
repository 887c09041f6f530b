"""Turns a kernel, or jaxval's own operators, into tests for pytest and absltest.

There is one test for each program: an operator at one dtype, shape and set of attributes. It
judges every fill of that program. `feed.py` decides a test's outcome, and `supply.py` gets it its
results.
"""

import os
import re
import sys
import unittest
from collections.abc import Callable, Iterable

from jaxval.catalog import Operator
from jaxval.core.errors import require
from jaxval.runner.settings import OPTIONS, settings_from_arguments
from jaxval.targets.naming import Kernel
from jaxval.testing.feed import Feed, KnownToFail, ProgramTest

__all__ = ["for_absl", "for_pytest", "main"]

Operators = str | Operator | Iterable[str | Operator] | None


def for_pytest(
    op: Operators = None, kernel: Kernel | str | None = None, **options: object
) -> Callable[..., None]:
    """A parametrized test function. Assign it to a name that starts with `test`.

    The arguments are those of `jaxval.check`. Without a kernel, `op` may be several operators, or
    None for all.
    """
    import pytest

    feed = _feed(op, kernel, options)

    @pytest.mark.parametrize("program", feed.tests, ids=[test.id for test in feed.tests])
    def test(program: ProgramTest, request: pytest.FixtureRequest) -> None:
        __tracebackhide__ = True
        try:
            feed.run(program, request.node.parent.addfinalizer)
        except KnownToFail as known:
            pytest.xfail(str(known))
        except unittest.SkipTest as skip:
            pytest.skip(str(skip))

    return test


def for_absl(op: Operators = None, kernel: Kernel | str | None = None, **options: object) -> object:
    """Test methods for a TestCase. In its body, assign them to a name that starts with `test`.

    The arguments are those of `for_pytest`.
    """
    return _Methods(_feed(op, kernel, options))


def main(*classes: type[unittest.TestCase]) -> unittest.TestResult | None:
    """`absltest.main()`. In a notebook, or given `classes`, it returns in place of exiting."""
    from absl import flags
    from absl.testing import absltest

    shell = sys.modules.get("IPython")
    if not classes and not (shell and shell.get_ipython()):
        absltest.main()
        return None
    # A notebook's command line is not meant for absl, whose TestCase reads flags.
    flags.FLAGS.mark_as_parsed()
    loader = absltest.TestLoader()
    suites = [loader.loadTestsFromTestCase(each) for each in classes]
    tests = unittest.TestSuite(suites or [loader.loadTestsFromModule(sys.modules["__main__"])])
    return unittest.TextTestRunner(sys.stdout).run(tests)


def _feed(op: Operators, kernel: Kernel | str | None, options: dict[str, object]) -> Feed:
    defaults: dict[str, object] = {}
    for name in ("device", "suite"):
        if value := os.environ.get(f"JAXVAL_{name.upper()}"):
            defaults[name] = value
    if seed := os.environ.get("JAXVAL_SEED"):
        require(re.fullmatch(r"-?\d+", seed), f"JAXVAL_SEED must be an integer, got {seed!r}")
        defaults["seed"] = int(seed)
    isolate = bool(options.pop("isolate", kernel is None))
    pins = {name: value for name, value in options.items() if name not in OPTIONS}
    return Feed(settings_from_arguments(op, kernel, defaults | options, pins=pins), isolate)


class _Methods:
    """Replaces itself, in the class that it is assigned in, with a method for each program."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    def __set_name__(self, owner: type, prefix: str) -> None:
        require(prefix.startswith("test"), f"{prefix} must start with 'test' to be run")
        require(issubclass(owner, unittest.TestCase), f"{owner.__name__} must be a TestCase")
        delattr(owner, prefix)
        for test in self._feed.tests:
            # With m for minus and p for point, so that -1, 1 and 0.1 get different names.
            name = f"{prefix}_" + re.sub(r"\W+", "_", test.id.replace("-", "m").replace(".", "p"))
            while name in vars(owner):
                name += "_"
            setattr(owner, name, _Method(test, name))


class _Method:
    """A test method that notices being selected: only then does a loader bind it to an instance."""

    def __init__(self, test: ProgramTest, name: str) -> None:
        def method(case: unittest.TestCase) -> None:
            __tracebackhide__ = True
            test.feed.run(test, case.addClassCleanup)

        method.__name__ = name
        self.program, self._function = test, method

    def __get__(self, instance: object, owner: type) -> Callable[..., None]:
        if instance is not None:
            self.program.feed.supply.select(self.program.id)
        return self._function.__get__(instance, owner)
