"""What the tests of reproducers share."""

import subprocess
import sys
import textwrap
import uuid
from unittest import mock

from jaxval.runner import saved_cases
from jaxval.runner.plan import make_plan
from jaxval.runner.session import Session
from jaxval.runner.settings import Settings
from jaxval.targets.importing import load_module
from tests import support

COPIED, IMPORTED = "source is copied below", "imported by name"
EXPORTED, RECORDED = "is StableHLO", "out of reach"
_WITHOUT_JAXVAL = (
    "import runpy, sys; sys.modules['jaxval'] = None; del sys.argv[0]; "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


def first_failure(**options):
    """The session, and its first failing case shrunk."""
    session = Session(Settings(**options))
    plan = make_plan(session.settings, session.interfaces)
    failure = next(r for case in plan.cases() for r in session.results([(case,)]) if r.failed)
    return session, saved_cases.shrunk(session, failure)


def neg_failure(kernel, **options):
    return first_failure(ops=("neg",), kernel=kernel, dtypes=("float32",), **options)


def neg_script(kernel, **options):
    return neg_failure(kernel, **options)[1].reproducer


class TestCase(support.TestCase):
    def setUp(self):
        super().setUp()
        self.modules, self.elsewhere = self.folder(), self.folder()
        self.enter_context(mock.patch.object(sys, "path", list(sys.path)))

    def module(self, source, name=None):
        path = self.modules / (name or f"module_{uuid.uuid4().hex}.py")
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(source), "utf-8")
        return path

    def loaded(self, source):
        return load_module(str(self.module(source)))

    def run_script(self, text, *arguments, folder=None):
        path = self.elsewhere / "reproducer.py"
        path.write_text(text, "utf-8")
        words = [sys.executable, "-c", _WITHOUT_JAXVAL, path, *arguments]
        return subprocess.run(words, cwd=folder or self.elsewhere, capture_output=True, text=True)

    def assert_shows_wrong_values(self, text, way, *arguments, folder=None):
        self.assertIn(way, text)
        shown = self.run_script(text, *arguments, folder=folder)
        self.assertEqual(shown.returncode, 1, text + shown.stderr)
        self.assertRegex(shown.stdout, r"^[1-9]\d* of \d+ elements are wrong", text + shown.stderr)
