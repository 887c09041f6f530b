"""`bootstrap.py`. Nothing is installed: pip, nvidia-smi and the Pythons it starts are stand-ins."""

import contextlib
import io
import json
import os
import subprocess
import sys
import zipfile
from unittest import mock

from absl.testing import absltest, parameterized

import bootstrap
from tests import support

GPU = "echo 'GPU 0: NVIDIA H100 (UUID: GPU-1)'"
NO_GPU = "echo 'No devices were found'; exit 6"
PYTHON = """
case "$*" in
*--dry-run*) echo '{{"install": []}}'; exit {lacks_dependencies};;
*"pip install"*) echo "{name} install ${{7#"{root}"}}" >> "{log}"; exit {is_offline};;
*jax.devices*) echo "{name} probe" >> "{log}"; echo 'no driver' >&2; exit {lacks_gpu};;
*pytest*) echo "{name} pytest in $(pwd)" >> "{log}";;
*) echo "{name} run $JAX_PLATFORMS" >> "{log}"; exit {status};;
esac
"""
KERNELS = """
import jaxval

def twice(x):
    return x + x

jaxval.register(jaxval.define(twice, ("n",), dtypes=("float32",)))
"""


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@absltest.skipUnless(sys.platform == "linux", "only Linux has JAX for NVIDIA GPUs")
class ChoiceOfPythonTest(support.TestCase):
    def setUp(self):
        self.home = self.folder()
        self.log = self.home / "log"
        self.pythons = {"own": self.home / "python", "venv": self.home / "venv/bin/python"}
        write_script(self.home / "nvidia-smi", GPU)
        self.python("own", lacks_gpu=True)
        self.python("venv")
        self.enter_context(mock.patch.dict(os.environ, PATH=str(self.home), clear=True))
        self.enter_context(mock.patch.object(sys, "executable", str(self.pythons["own"])))
        self.enter_context(mock.patch.object(sys, "path", [str(self.home)]))
        self.enter_context(
            mock.patch.multiple(bootstrap, ENVIRONMENT=self.home / "venv", DEVICES=self.home)
        )

    def python(self, name, **faults):
        names = ("lacks_dependencies", "is_offline", "lacks_gpu", "status")
        statuses = {fault: int(faults.get(fault, 0)) for fault in names}
        script = PYTHON.format(name=name, log=self.log, root=support.ROOT, **statuses)
        write_script(self.pythons[name], script)

    def add_cuda_plugin(self):
        folder = self.home / "jax_cuda12_pjrt-0.10.0.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text("Name: jax-cuda12-pjrt\n")
        (folder / "entry_points.txt").write_text("[jax_plugins]\nxla_cuda12 = jax_plugins.xla\n")

    def outcome(self, *arguments, **environment):
        """The exit status, and what the Pythons were asked to do."""
        with (
            mock.patch.object(sys, "argv", ["bootstrap.py", *arguments]),
            mock.patch.dict(os.environ, environment),
            contextlib.redirect_stderr(io.StringIO()) as told,
        ):
            status = bootstrap.main()
        self.told = told.getvalue()
        return status, [line.strip() for line in self.log.read_text().splitlines()]

    @parameterized.parameters(
        ((), {}),
        (("--device", "gpu"), {}),
        (("--device", "cpu", "--device", "gpu"), {}),
        (("--out", "cpu", "--arrays", "jax"), {}),
        ((), {"CUDA_VISIBLE_DEVICES": "1"}),
        ((), {"CUDA_VISIBLE_DEVICES": "GPU-1"}),
        ((), {"JAX_PLATFORMS": ""}),
        ((), {"JAX_PLATFORMS": "cuda,cpu"}),
    )
    def test_a_jax_for_the_cpu_is_not_used_beside_a_gpu(self, options, environment):
        steps = ["own probe", "venv install [cuda12]", "venv probe", "venv run cuda,cpu"]
        self.assertEqual(self.outcome("run", *options, **environment), (0, steps))

    @parameterized.parameters(
        (("--device", "cpu"), {}),
        (("--device=cpu",), {}),
        (("--target", "litert"), {}),
        (("--arrays", "torch"), {}),
        (("--cluster", "ADDRESS"), {}),
        (("--help",), {}),
        ((), {"JAX_PLATFORMS": "cpu"}),
        ((), {"JAX_PLATFORM_NAME": "cpu"}),
        ((), {"CUDA_VISIBLE_DEVICES": ""}),
        ((), {"CUDA_VISIBLE_DEVICES": "-1"}),
    )
    def test_a_run_that_keeps_jax_off_the_gpu_needs_nothing(self, options, environment):
        step = f"own run {environment.get('JAX_PLATFORMS', '')}".strip()
        self.assertEqual(self.outcome("run", *options, **environment), (0, [step]))

    def test_a_choice_of_the_cpu_installs_no_cuda(self):
        self.python("own", lacks_dependencies=True)
        self.assertEqual(self.outcome("run", "--device", "cpu"), (0, ["venv install", "venv run"]))

    def test_nvidia_smi_alone_is_no_gpu(self):
        write_script(self.home / "nvidia-smi", NO_GPU)
        self.assertEqual(self.outcome("run"), (0, ["own run"]))

    def test_a_gpu_is_found_without_nvidia_smi(self):
        (self.home / "nvidia-smi").rename(self.home / "nvidia3")
        self.assertIn("venv run cuda,cpu", self.outcome("run")[1])

    @parameterized.parameters(0, 1)
    def test_a_jax_for_the_gpu_starts_at_once(self, status):
        self.add_cuda_plugin()
        self.python("own", status=status)
        self.assertEqual(self.outcome("run"), (status, ["own run cuda,cpu"]))

    def test_a_jax_that_reaches_the_gpu_without_a_plugin_is_used(self):
        self.python("own")
        self.assertEqual(self.outcome("run"), (0, ["own probe", "own run cuda,cpu"]))

    def test_bad_usage_installs_nothing(self):
        self.add_cuda_plugin()
        self.python("own", status=2)
        self.assertEqual(self.outcome("run"), (2, ["own run cuda,cpu", "own probe"]))

    def test_a_broken_plugin_gives_way_to_a_new_one(self):
        self.add_cuda_plugin()
        self.python("own", status=2, lacks_gpu=True)
        status, steps = self.outcome("run")
        self.assertEqual((status, steps[-1]), (0, "venv run cuda,cpu"))

    @parameterized.parameters(("is_offline", "could not install"), ("lacks_gpu", "no driver"))
    def test_with_no_way_to_use_the_gpu_nothing_runs(self, fault, message):
        self.python("venv", **{fault: True})
        status, steps = self.outcome("run")
        self.assertEqual((status, [step for step in steps if " run" in step]), (2, []))
        self.assertRegex(self.told, rf"(?s){message}.*JAX_PLATFORMS=cpu")

    def test_the_tests_run_in_the_clone(self):
        with contextlib.chdir(self.home):
            outcome = self.outcome("test")
        steps = ["venv install [test,cuda12]", f"venv pytest in {support.ROOT}"]
        self.assertEqual(outcome, (0, steps))


class OwnPythonTest(support.TestCase):
    def setUp(self):
        self.home = self.folder()
        if subprocess.run([sys.executable, "-m", "pip", "-V"], capture_output=True).returncode:
            self.skipTest("this Python has no pip")

    def run_at_home(self, options):
        with (
            contextlib.chdir(self.home),
            mock.patch.dict(os.environ, PYTHONPATH=""),
            mock.patch.object(bootstrap, "installed", side_effect=AssertionError("no install")),
        ):
            return bootstrap.run(options.split())

    def test_the_jaxval_that_runs_is_the_one_in_the_clone(self):
        (self.home / "jaxval.py").write_text("raise SystemExit(3)")
        clone = self.folder()
        (clone / "jaxval.py").write_text("raise SystemExit(4)")
        (clone / "pyproject.toml").write_text("[project]\ndependencies = ['pip']\n")
        with mock.patch.object(bootstrap, "ROOT", clone):
            self.assertEqual(self.run_at_home("--device cpu"), 4)

    def test_paths_and_modules_are_those_of_the_working_directory(self):
        (self.home / "my_operators.py").write_text(KERNELS)
        (self.home / "kernels").mkdir()
        (self.home / "kernels/mine.py").write_text("def double(x):\n    return 2 * x\n")
        (self.home / "known.txt").write_text("# format: 1\nexp  overflows early\n")
        options = "--load my_operators --op twice --kernel kernels/mine.py:double --known known.txt"
        self.assertEqual(self.run_at_home(f"{options} --device cpu --workers 1 --out out"), 0)
        results = (self.home / "out/results.jsonl").read_text().splitlines()
        self.assertEqual({json.loads(line)["op"] for line in results}, {"twice"})

    def test_a_wheel_that_pip_could_install_is_not_a_dependency_at_hand(self):
        (self.home / "pyproject.toml").write_text("[project]\ndependencies = ['absent']\n")
        with zipfile.ZipFile(self.home / "absent-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr("absent-1.dist-info/WHEEL", "Wheel-Version: 1.0\n")
            wheel.writestr(
                "absent-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: absent\nVersion: 1\n"
            )
        with (
            mock.patch.object(bootstrap, "ROOT", self.home),
            mock.patch.dict(os.environ, PIP_FIND_LINKS=str(self.home)),
        ):
            self.assertFalse(bootstrap.has_dependencies())


if __name__ == "__main__":
    absltest.main()
