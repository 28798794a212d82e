"""Names and modules that load on first use, so that a command waits only for what it needs."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any


def lazy_attributes(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A module `__getattr__` that takes each name from the module that `homes` gives for it."""

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = importlib.import_module(homes[name])
        return home if homes[name] == f"{package}.{name}" else getattr(home, name)

    return load


class _Deferred(ModuleType):
    """A stand-in for a module, which imports the real one when an attribute is first used."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            return Any  # For annotations.
        return getattr(importlib.import_module(self.__name__), name)


@contextlib.contextmanager
def deferring(name: str) -> Iterator[None]:
    """Puts off the import of a heavy module that some library imports, until it is first used.

    While it loads, that library may use the module in annotations only.
    """
    if name in sys.modules:
        yield
        return
    sys.modules[name] = _Deferred(name)
    try:
        yield
    finally:
        del sys.modules[name]
