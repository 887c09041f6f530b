"""What several test files share."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

from absl.testing import absltest, parameterized

ROOT = Path(__file__).resolve().parent.parent
needs_torch = absltest.skipUnless(importlib.util.find_spec("torch"), "needs PyTorch")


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

    def module(self, name, source, folder=None):
        """Writes a user's file, and undoes what importing it will do to this process."""
        path = (folder or self.folder()) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        self.enter_context(mock.patch.object(sys, "path", list(sys.path)))
        self.addCleanup(_forget_modules_in, folder or path.parent)
        return path


def _forget_modules_in(folder):
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
            del sys.modules[name]
