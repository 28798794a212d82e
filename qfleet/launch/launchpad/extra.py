"""Imports the packages of the launchpad extra, with the mends that their last wheels need."""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import os
import platform
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any

from qfleet.errors import InputError

_REMEDY = (
    "Install the launchpad extra in a Python 3.10 environment on Linux x86-64: "
    'pip install ".[launchpad]" in a checkout of qfleet. Or use launch=local with replay=embedded.'
)
# The wheels need it, and uv's and conda's Pythons keep it off the search path.
_LIBPYTHON = Path(sys.base_prefix, "lib", f"libpython{sysconfig.get_python_version()}.so.1.0")


def require_installed(*modules: str) -> None:
    """Refuses modules that are not installed. It imports none of them."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            here = f"Python {platform.python_version()} on {sys.platform} {platform.machine()}"
            raise InputError(f"{module} is not installed (this is {here}). {_REMEDY}")


@functools.cache
def import_launchpad_module(module: str) -> ModuleType:
    """Imports `reverb`, `launchpad`, `courier` or `grpc`; a failure names its remedy."""
    require_installed(module)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # Or it warns when a simulator starts.
    _load_libpython()
    try:
        return importlib.import_module(module)
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{module} is installed but does not import ({type(error).__name__}: {cause}). "
            f"{_REMEDY}"
        ) from None


@functools.cache
def reverb_library() -> ModuleType:
    """Reverb's C++ classes. `import reverb` would also import TensorFlow, which takes seconds."""
    _load_libpython()
    name = "reverb.libpybind"
    try:
        if name not in sys.modules:
            tensorflow_library()
            path = _folder_of("reverb") / "libpybind.so"
            spec: Any = importlib.util.spec_from_file_location(name, path)
            sys.modules[name] = importlib.util.module_from_spec(spec)  # For a later full import.
        return sys.modules[name]
    except (ImportError, OSError):
        return import_launchpad_module("reverb").pybind  # If this fails too, it says why.


def tensorflow_library() -> ctypes.CDLL:
    """The part of TensorFlow that Reverb is linked to."""
    return ctypes.CDLL(str(_folder_of("tensorflow") / "libtensorflow_framework.so.2"))


def export_libpython() -> None:
    """Puts libpython on the search path: `lp.launch`'s processes need it before our code runs."""
    if _LIBPYTHON.exists():
        paths = [*os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep), str(_LIBPYTHON.parent)]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, dict.fromkeys(paths)))


@functools.cache
def _load_libpython() -> None:
    with contextlib.suppress(OSError):  # The system's own Python has it on the search path.
        ctypes.CDLL(str(_LIBPYTHON))


def _folder_of(package: str) -> Path:
    require_installed(package)
    spec: Any = importlib.util.find_spec(package)
    return Path(spec.origin).parent
