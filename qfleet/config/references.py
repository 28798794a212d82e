"""`module:callable`, the way that settings name the user's code."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from qfleet.errors import InputError, unknown_name

# Stands for an object that was passed in Python and that a file cannot hold or name.
GIVEN_IN_PYTHON = "<given in Python>"


def import_module(name: str) -> ModuleType:
    """Imports from the working directory too. A fault inside the module keeps its traceback."""
    importlib.invalidate_caches()
    missing = InputError(
        f"No module named {name!r} is installed or in the working directory. "
        "Give a module's name, as in my_package.my_env:make, not a path."
    )
    if not all(name.split(".")):
        raise missing
    # Only if need be: from then on, any library's optional import may find a file there.
    if os.getcwd() not in sys.path and not _is_installed(name.partition(".")[0]):
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise missing from None
        raise


def _is_installed(package: str) -> bool:
    """A bare folder of that name does not count."""
    if package in sys.modules:
        return True
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None


def resolve(reference: Any, setting: str) -> Callable[..., Any]:
    """The callable that a setting holds or names."""
    if callable(reference):
        return reference
    module_name, colon, attribute = reference.partition(":")
    if not colon:
        raise InputError(
            f"{setting} is {reference!r}. Give it as module:callable, or in Python as the "
            "callable itself."
        )
    module = import_module(module_name)
    try:
        found = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        public = (name for name in dir(module) if not name.startswith("_"))
        raise unknown_name(f"name in {module_name}:", attribute, public) from None
    if not callable(found):
        raise InputError(f"{setting} names {reference}, which is not a class or function.")
    return found


def name_of(function: Callable[..., Any]) -> str | None:
    """The `module:callable` by which another process would find this very object, if any."""
    module, name = (getattr(function, key, "") for key in ("__module__", "__qualname__"))
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is function:
        return f"{module}:{name}"
    return None
