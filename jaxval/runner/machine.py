"""What this machine has to share among workers: cores, memory and GPUs."""

import math
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from jaxval.core.errors import require
from jaxval.core.memory import container_limit, total_memory

_MOST_WORKERS = 16
_BYTES_PER_WORKER = 2**30
"""Roughly what one takes once it has loaded JAX and compiled a pack."""
_SHARE_OF_MEMORY = 0.8
_DEVICES = Path("/dev")


def usable_cores() -> int:
    """The cores that this process may use, a container's quota included."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    quota = container_limit("cpu.max")
    return min(cores, math.ceil(quota[0] / quota[1])) if quota else cores


def default_workers() -> int:
    fitting = min(psutil.virtual_memory().available, total_memory()) // _BYTES_PER_WORKER
    return max(min(usable_cores(), fitting, _MOST_WORKERS), 1)


def worker_memory_limit() -> int:
    """The bytes at which a worker is stopped, before the system stops something else."""
    megabytes = os.environ.get("JAXVAL_WORKER_MB")
    if megabytes is None:
        return int(_SHARE_OF_MEMORY * total_memory())
    require(megabytes.isdecimal(), f"JAXVAL_WORKER_MB must be a whole number, got {megabytes!r}")
    return int(megabytes) * 2**20


def worker_variables(
    device: str | None, gpus: Sequence[str] = (), index: int = 0, threads: int = 1
) -> dict[str, str]:
    """What the worker of that index has in its environment. Workers take turns at `gpus`.

    The `threads` are NumPy's. Those of PyTorch spin as they wait, which is slow on a busy machine.
    """
    # Workers share the cores and the GPU's memory. The user's own values win over these.
    defaults = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "OPENBLAS_NUM_THREADS": str(threads),
        "OMP_NUM_THREADS": "1",
    }
    variables = {name: os.getenv(name, value) for name, value in defaults.items()}
    jax = sys.modules.get("jax")
    if jax and (platforms := jax.config.jax_platforms):
        variables["JAX_PLATFORMS"] = platforms
    if device == "cpu":
        variables["JAX_PLATFORMS"] = "cpu"
    elif gpus:
        variables["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
    return variables


def gpus_to_share() -> list[str]:
    """A value of CUDA_VISIBLE_DEVICES for each GPU. It may be empty if there is only one."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA reads the list up to its first invalid entry.
        return [name.strip() for name in visible.partition("-1,")[0].split(",") if _is_gpu(name)]
    if len(list(_DEVICES.glob("nvidia[0-9]*"))) == 1:
        return []  # nvidia-smi can take a second
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return listing.stdout.split()


def has_idle_gpu() -> bool:
    """Whether there is an NVIDIA GPU that the environment has not ruled out."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    is_declined = is_hidden or os.environ.get("JAX_PLATFORMS") == "cpu"
    return not is_declined and any(_DEVICES.glob("nvidia[0-9]*"))


def _is_gpu(name: str) -> bool:
    return name.strip().isdecimal() or name.strip().startswith(("GPU-", "MIG-"))
