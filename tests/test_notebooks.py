"""The notebooks run from top to bottom. They assert their own claims."""

import contextlib
import importlib.util
import json
import os
import subprocess
from importlib import metadata
from unittest import mock

from absl.testing import absltest, parameterized

from tests import support

NOTEBOOKS = sorted((support.ROOT / "notebooks").glob("*.ipynb"))


def install_cell(path):
    cells = json.loads(path.read_text())["cells"]
    return next("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


class NotebookTest(support.TestCase):
    @parameterized.named_parameters((path.stem, path) for path in NOTEBOOKS)
    def test_runs(self, path):
        if not all(map(importlib.util.find_spec, ("nbclient", "ipykernel"))):
            self.skipTest("needs the notebooks extra")
        import nbclient
        import nbformat

        notebook = nbformat.read(path, 4)
        nbformat.validate(notebook)
        client = nbclient.NotebookClient(notebook, resources={"metadata": {"path": self.folder()}})
        shared = {"PYTHONPATH": str(support.ROOT), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        client.execute(env=os.environ | shared)
        for cell in notebook.cells:
            if cell.source.endswith("\nreport"):
                self.assertIn('class="verdict', cell.outputs[-1]["data"]["text/html"])

    def test_installing_holds_jax_at_its_version(self):
        (source,) = set(map(install_cell, NOTEBOOKS))
        folder = self.folder().resolve()
        wheel = folder / "jaxval-0.1.0-py3-none-any.whl"
        wheel.touch()
        with (
            contextlib.chdir(folder),
            mock.patch("importlib.util.find_spec", return_value=None),
            mock.patch("subprocess.run", return_value=subprocess.CompletedProcess([], 0)) as run,
        ):
            exec(source, {})
        self.assertContainsSubset([wheel, f"jax=={metadata.version('jax')}"], run.call_args.args[0])


if __name__ == "__main__":
    absltest.main()
