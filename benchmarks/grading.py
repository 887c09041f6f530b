"""Times `jaxval run --spec` on many kernels: a command for each, against one command for all.

python -m benchmarks.grading [KERNELS]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

TORCH = """
import torch

class {name}(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = torch.nn.Linear(width, width)

    def forward(self, x):
        return torch.softmax(self.layer(x), -1)

def get_init_inputs():
    return [64]

def get_inputs():
    return [torch.randn(16, 64)]
"""
JAX = """
import jax
import jaxval

def {name}(x, w):
    return jax.nn.softmax(x @ w)

def get_inputs():
    return [jaxval.Input((16, 64)), jaxval.Input((64, 64))]
"""
SEPARATE_COMMANDS = 5


def seconds_for(kernels, folder, *options):
    (folder / "pairs.txt").write_text("".join(f"problem.py {each}\n" for each in kernels))
    return timed(folder, "--pairs", "pairs.txt", *options)


def timed(folder, *options):
    started = time.perf_counter()
    command = [sys.executable, "-m", "jaxval", "run", *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return time.perf_counter() - started


def main(count="40"):
    kernels = [f"answer{index}.py" for index in range(int(count))]
    for library, source in (("PyTorch", TORCH), ("JAX", JAX)):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "problem.py").write_text(source.format(name="Model"))
            for kernel in kernels:
                (folder / kernel).write_text(source.format(name="ModelNew"))
            few = kernels[:SEPARATE_COMMANDS]
            alone = [timed(folder, "--spec", "problem.py", "--kernel", each) for each in few]
            first = seconds_for(kernels[:1], folder)
            in_turn, side_by_side = (
                (seconds_for(kernels, folder, *options) - first) / (len(kernels) - 1)
                for options in (["--workers", "1"], [])
            )
        print(
            f"{library}: {sorted(alone)[len(few) // 2]:.1f} s a command. In one command, "
            f"{first:.1f} s for the first kernel and {in_turn:.2f} s for each further one, "
            f"or {side_by_side:.2f} s side by side"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
