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
from types import ModuleType

from qfleet.errors import InputError

_REMEDY = (
    "Install the launchpad extra in a Python 3.10 environment on Linux x86-64: "
    'pip install ".[launchpad]" in a checkout of qfleet. Or use launch=local with replay=embedded.'
)


def require_installed(*modules: str) -> None:
    """Checks cheaply, without importing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            here = f"Python {platform.python_version()} on {sys.platform} {platform.machine()}"
            raise InputError(f"{module} is not installed (this is {here}). {_REMEDY}")


@functools.cache
def import_launchpad_module(module: str) -> ModuleType:
    """Imports `reverb`, `launchpad`, `courier` or `tensorflow`; a failure names its remedy."""
    require_installed(module)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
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
def _load_libpython() -> None:
    """The wheels need libpython, which uv's and conda's Pythons keep off the search path."""
    name = f"libpython{sysconfig.get_python_version()}.so.1.0"
    folder = os.path.join(sys.base_prefix, "lib")
    try:
        ctypes.CDLL(name)
    except OSError:
        with contextlib.suppress(OSError):
            ctypes.CDLL(os.path.join(folder, name))
            # Launchpad's nodes load those wheels before any of our code runs in them.
            paths = filter(None, [os.environ.get("LD_LIBRARY_PATH"), folder])
            os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(paths)
