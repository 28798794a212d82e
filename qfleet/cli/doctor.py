"""Reports what this installation can do, and what to install for the rest.

Imports are tried in child processes, because a broken native library can kill its process.
"""

import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

import qfleet
from qfleet.system.hardware import hiding_variables, nvidia_gpus, remedy_for_unseen, usable_cores

_PACKAGES = ("jax", "jaxlib", "dm-haiku", "optax", "rlax", "gymnasium", "numpy", "numba")
_TIMEOUT_SECONDS = 90
_LIST_DEVICES = """
import collections, jax
jax.numpy.ones(1).block_until_ready()
kinds = collections.Counter((device.platform, device.device_kind) for device in jax.devices())
print(", ".join(f"{n} {p}" if kind == p else f"{n} {p} ({kind})" for (p, kind), n in kinds.items()))
"""
_IMPORT_LAUNCHPAD = """
from qfleet.launch.launchpad.extra import import_launchpad_module
for module in ("reverb", "launchpad", "acme"):
    import_launchpad_module(module)
"""


class _Answer(NamedTuple):
    """How some code fared in a child process."""

    succeeded: bool
    text: str  # The output, or else the cause of the failure.


class _Extra(NamedTuple):
    purpose: str
    modules: tuple[str, ...]
    trial: str = ""  # Code that fails if the extra is broken; by default it imports the modules.


_EXTRAS = {
    "launchpad": _Extra(
        "Launchpad and Reverb", ("launchpad", "reverb", "acme", "tensorflow"), _IMPORT_LAUNCHPAD
    ),
    "ray": _Extra("launch=ray", ("ray",)),
    "compiled": _Extra("launch=compiled", ("flashbax", "gymnax")),
    "atari": _Extra("Atari", ("ale_py",)),
    "minatar": _Extra("MinAtar", ("minatar",)),
    "box2d": _Extra("LunarLander", ("Box2D", "pygame")),
    "data": _Extra("logs in CSV or Parquet files", ("pyarrow",)),
    "minari": _Extra("Minari datasets", ("minari", "h5py")),
    "onnx": _Extra("qfleet export", ("onnx",)),
    "tune": _Extra("qfleet tune", ("optuna",)),
    "video": _Extra("MP4, and drawing Gymnasium's environments", ("av", "pygame")),
}


class _Accelerator(NamedTuple):
    purpose: str
    platform: str
    plugins: tuple[str, ...]  # Any one will do.


_ACCELERATORS = {
    "cuda": _Accelerator("NVIDIA GPUs", "gpu", ("jax_cuda12_plugin", "jax_cuda13_plugin")),
    "tpu": _Accelerator("TPUs", "tpu", ("libtpu",)),
}


def report() -> str:
    """The text of `qfleet doctor`."""
    with ThreadPoolExecutor(2) as pool:
        listing = pool.submit(_run_python, _LIST_DEVICES)
        extras = dict(zip(_EXTRAS, pool.map(_extra_status, _EXTRAS), strict=True))
    devices, gpus = listing.result(), nvidia_gpus()
    extras["cuda"] = _accelerator_status("cuda", devices, has_hardware=bool(gpus))
    extras["tpu"] = _accelerator_status("tpu", devices, has_hardware=False)
    sections = {
        f"qfleet {qfleet.__version__}": _system(),
        "Packages": {name: _version(name) for name in _PACKAGES},
        "Devices": _devices(devices, gpus),
        "Extras (install them from a checkout of qfleet)": extras,
    }
    return "\n\n".join(
        "\n".join([title, *(f"  {name:12}{text}" for name, text in lines.items())])
        for title, lines in sections.items()
    )


def _system() -> dict[str, str]:
    memory, cores, usable = psutil.virtual_memory(), os.cpu_count(), usable_cores()
    return {
        "Python": f"{platform.python_version()} ({sys.executable})",
        "Platform": platform.platform(),
        "Cores": f"{cores}" if usable == cores else f"{usable} usable, of {cores}",
        "Memory": f"{memory.total / 1e9:.1f} GB, of which {memory.available / 1e9:.1f} GB is free",
    }


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return f"missing: pip install {package}"


def _devices(devices: _Answer, gpus: list[str]) -> dict[str, str]:
    lines = {"JAX": devices.text}
    if not devices.succeeded:
        lines["JAX"] = f"broken ({devices.text}). Try: pip install --force-reinstall jax jaxlib"
    if gpus and not _sees(devices, "gpu"):
        lines["Hint"] = (
            f"nvidia-smi shows {', '.join(gpus)}, which JAX does not see. "
            f"{remedy_for_unseen('gpu')}"
        )
    elif hiding_variables() and not devices.succeeded:
        lines["Hint"] = f"Check {hiding_variables()} first."
    return lines


def _extra_status(name: str) -> str:
    extra = _EXTRAS[name]
    remedy = _install(name)
    is_launchpad_host = (sys.version_info[:2], sys.platform) == ((3, 10), "linux")
    if name == "launchpad" and not (is_launchpad_host and platform.machine() == "x86_64"):
        remedy += " (only with Python 3.10 on Linux x86-64)"
    if not all(map(_is_installed, extra.modules)):
        return f"missing. For {extra.purpose}: {remedy}"
    answer = _run_python(extra.trial or f"import {', '.join(extra.modules)}")
    return "present" if answer.succeeded else f"broken ({answer.text}). Reinstall it: {remedy}"


def _accelerator_status(name: str, devices: _Answer, has_hardware: bool) -> str:
    accelerator = _ACCELERATORS[name]
    if not any(map(_is_installed, accelerator.plugins)):
        return f"missing. For {accelerator.purpose}: {_install(name)}"
    if _sees(devices, accelerator.platform):
        return "present"
    unseen = f"JAX sees no {accelerator.platform.upper()}"
    if has_hardware or not devices.succeeded:
        return f"broken ({unseen}). Reinstall it: {_install(name)}"
    return f"present, but {unseen}"


def _install(extra: str) -> str:
    return f'pip install ".[{extra}]"'


def _is_installed(module: str) -> bool:
    found = importlib.util.find_spec(module)
    return found is not None and found.origin is not None  # A bare folder has no origin.


def _sees(devices: _Answer, kind: str) -> bool:
    return devices.succeeded and kind in devices.text.replace(",", " ").split()


def _run_python(code: str) -> _Answer:
    # With this process's search path: `-c` alone would look in the working directory first.
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}\n{code}"]
    # JAX would otherwise claim most of a GPU's memory, which a run may be using.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    try:
        child = subprocess.run(
            command,
            capture_output=True,
            errors="replace",
            env=environment,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return _Answer(False, f"no answer in {_TIMEOUT_SECONDS} s")
    except OSError as error:
        return _Answer(False, str(error))
    if child.returncode == 0:
        return _Answer(True, child.stdout.strip())
    if child.returncode < 0:
        return _Answer(False, f"killed by signal {-child.returncode}")
    # In a traceback, the error is the first line that is not indented.
    traceback = child.stderr.rpartition("Traceback (most recent call last):")[2]
    causes = [line for line in traceback.splitlines() if line[:1].strip()]
    return _Answer(False, causes[0][:400] if causes else f"exit status {child.returncode}")
