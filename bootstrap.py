"""Sets up what it needs, then runs jaxval or its tests. It takes nothing but Python.

python bootstrap.py run [options of `jaxval run`]
python bootstrap.py test [options of pytest]
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
COMMANDS = {
    "run": ([], ["-m", "jaxval", "run"]),
    "test": (["test"], ["-m", "pytest", "-n", "auto", "--maxprocesses", "4", "--dist", "loadfile"]),
}


def has_dependencies() -> bool:
    """Whether this interpreter can run jaxval as it is, as on a machine with no network."""
    import tomllib

    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-index", *needed]
    return subprocess.run(command, capture_output=True).returncode == 0


def installed(extras: list[str]) -> Path:
    """The Python of `.venv`, with the checkout installed in it."""
    python = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    if sys.platform == "linux" and shutil.which("nvidia-smi"):
        extras = [*extras, "cuda12"]
    print(f"Installing into {ENVIRONMENT}", file=sys.stderr)
    project = f"{ROOT}[{','.join(extras)}]" if extras else str(ROOT)
    if subprocess.call([python, "-m", "pip", "install", "--quiet", "--editable", project]):
        sys.exit("pip could not install jaxval")
    return python


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("jaxval needs Python 3.11 or newer")
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    extras, arguments = COMMANDS[sys.argv[1]]
    python = sys.executable if not extras and has_dependencies() else installed(extras)
    return subprocess.call([python, *arguments, *sys.argv[2:]], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
