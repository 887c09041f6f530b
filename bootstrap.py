"""Sets up what it needs, then runs jaxval or its tests. It takes nothing but Python.

python bootstrap.py run [options of `jaxval run`]    paths are relative to where you are
python bootstrap.py test [options of pytest]         paths are relative to the clone
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import entry_points
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
DEVICES = Path("/dev")
PYTEST = ("-m", "pytest", "-n", "auto", "--maxprocesses", "4", "--dist", "loadfile")
BAD_USAGE_OR_NO_DEVICE = 2
USE_THE_CPU = "To leave the GPU out, set JAX_PLATFORMS=cpu."


class CannotSetUp(Exception):
    """Ends in status 2, since 1 would say that a kernel or a test has failed."""


def has_dependencies() -> bool:
    """Whether this interpreter can run jaxval as it is, as on a machine with no network."""
    import tomllib

    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    options = ["--dry-run", "--no-index", "--quiet", "--report", "-"]
    command = [sys.executable, "-P", "-m", "pip", "install", *options, *needed]
    done = subprocess.run(command, capture_output=True)
    # pip also succeeds if it could install them, from a folder of wheels that it knows.
    return done.returncode == 0 and not json.loads(done.stdout)["install"]


def has_gpu() -> bool:
    """Whether there is an NVIDIA GPU that the environment does not keep from JAX."""
    platforms = os.environ.get("JAX_PLATFORMS") or os.environ.get("JAX_PLATFORM_NAME") or "cuda"
    first_visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    is_chosen = platforms.partition(",")[0] in ("cuda", "gpu")
    if sys.platform != "linux" or not is_chosen:
        return False
    if not first_visible.isdecimal() and not first_visible.startswith(("GPU-", "MIG-")):
        return False
    if not shutil.which("nvidia-smi"):
        return any(DEVICES.glob("nvidia[0-9]*"))
    # Login nodes and container images have nvidia-smi without a GPU.
    return b"GPU 0:" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout


def runs_jax_on_best_device(options: list[str]) -> bool:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--device", "--arrays", "--target", "--cluster", "--help"):
        parser.add_argument(name, nargs="?", const=True)
    chosen = parser.parse_known_args(options)[0]
    is_elsewhere = chosen.device == "cpu" or chosen.target or chosen.cluster
    return not (is_elsewhere or chosen.help or chosen.arrays in ("numpy", "torch"))


def has_cuda_plugin() -> bool:
    return any("cuda" in plugin.name for plugin in entry_points(group="jax_plugins"))


def gpu_fault(python: str) -> str:
    """Why the JAX of `python` cannot use the GPU, or nothing if it can. This takes seconds."""
    done = subprocess.run(
        [python, "-P", "-c", "import jax; jax.devices('gpu')"],
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        capture_output=True,
        text=True,
    )
    last_line = done.stderr.strip().rpartition("\n")[2]
    return (last_line or f"exit status {done.returncode}") if done.returncode else ""


def installed(extras: list[str], on_gpu: bool) -> str:
    """The Python of `.venv`, with the checkout installed in it."""
    python = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    extras = [*extras, "cuda12"] if on_gpu else extras
    print(f"Installing into {ENVIRONMENT}", file=sys.stderr)
    project = f"{ROOT}[{','.join(extras)}]" if extras else str(ROOT)
    if subprocess.call([python, "-P", "-m", "pip", "install", "--quiet", "--editable", project]):
        raise CannotSetUp("pip could not install jaxval" + f" for the GPU. {USE_THE_CPU}" * on_gpu)
    return str(python)


def run_with(python: str, options: list[str], on_gpu: bool) -> int:
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": path}
    if on_gpu and not environment.get("JAX_PLATFORMS"):
        # JAX fails on a named platform that does not start, and never falls back to the next.
        environment["JAX_PLATFORMS"] = "cuda,cpu"
    # With -P, nothing in the working directory is taken for jaxval or a library.
    return subprocess.call([python, "-P", "-m", "jaxval", "run", *options], env=environment)


def run(options: list[str]) -> int:
    with ThreadPoolExecutor() as pool:  # pip and nvidia-smi can take a second each
        is_ready = pool.submit(has_dependencies)
        on_gpu = runs_jax_on_best_device(options) and has_gpu()
    if is_ready.result():
        if not on_gpu or has_cuda_plugin() or not gpu_fault(sys.executable):
            status = run_with(sys.executable, options, on_gpu)
            # A plugin is taken on trust until a run stops, so that a good one costs no time.
            if not (on_gpu and status == BAD_USAGE_OR_NO_DEVICE and gpu_fault(sys.executable)):
                return status
        print(f"The JAX of {sys.executable} cannot use the GPU. {USE_THE_CPU}", file=sys.stderr)
    python = installed([], on_gpu)
    if on_gpu and (fault := gpu_fault(python)):
        raise CannotSetUp(f"The JAX in {ENVIRONMENT} cannot use the GPU: {fault}\n{USE_THE_CPU}")
    return run_with(python, options, on_gpu)


def test(options: list[str]) -> int:
    return subprocess.call([installed(["test"], has_gpu()), *PYTEST, *options], cwd=ROOT)


def main() -> int:
    commands = {"run": run, "test": test}
    try:
        if sys.version_info < (3, 12):  # noqa: UP036
            raise CannotSetUp("jaxval needs Python 3.12 or newer")
        if len(sys.argv) < 2 or sys.argv[1] not in commands:
            raise CannotSetUp(__doc__)
        return commands[sys.argv[1]](sys.argv[2:])
    except CannotSetUp as error:
        print(error, file=sys.stderr)
        return BAD_USAGE_OR_NO_DEVICE


if __name__ == "__main__":
    sys.exit(main())
