"""What several test files share."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from absl.testing import parameterized

ROOT = Path(__file__).resolve().parent.parent


def python(*arguments, cwd=None, **environment):
    """Runs Python on the checkout in a process of its own."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        capture_output=True,
        text=True,
        check=False,
    )


def cli(*arguments, **options):
    return python("-m", "jaxval", *arguments, **options)


class TestCase(parameterized.TestCase):
    def folder(self):
        return Path(self.enter_context(tempfile.TemporaryDirectory()))
