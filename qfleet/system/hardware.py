"""What this machine has, found without JAX."""

import os
import shutil
import subprocess

_SECONDS_TO_ANSWER = 20


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def nvidia_gpus() -> list[str]:
    """The name of each kind of GPU that NVIDIA's driver shows."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return []
    command = [program, "--query-gpu=name", "--format=csv,noheader"]
    try:
        names = subprocess.check_output(
            command, stderr=subprocess.DEVNULL, errors="replace", timeout=_SECONDS_TO_ANSWER
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return list(dict.fromkeys(names.strip().splitlines()))


def hiding_variables() -> str:
    """The environment variables that are set and can hide a device from JAX, as a phrase."""
    names = [name for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES") if name in os.environ]
    return " and ".join(f"{name}={os.environ[name]!r}" for name in names)


def remedy_for_unseen(platform: str) -> str:
    """What to try when JAX sees no device of this platform."""
    extra = "cuda" if platform == "gpu" else platform
    install = f'pip install ".[{extra}]"'
    if hiding := hiding_variables():
        return f"Check {hiding}, then: {install}"
    if platform == "gpu":
        return f"Update the driver, or run: {install}"
    return f"Run: {install}"
