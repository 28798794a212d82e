"""Imports RLax without Distrax.

RLax imports Distrax for functions that we never call. That takes seconds, and fails once Reverb
has loaded its old TensorFlow. So RLax gets a stand-in that imports the real thing on first use.
"""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any


class _DeferredDistrax(ModuleType):
    rlax_is_loading = True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if self.rlax_is_loading:
            return Any  # While it loads, RLax names Distrax in annotations only.
        return getattr(importlib.import_module("distrax"), name)


@functools.cache
def import_rlax() -> Any:
    if "rlax" in sys.modules or "distrax" in sys.modules:
        return importlib.import_module("rlax")
    stand_in = sys.modules["distrax"] = _DeferredDistrax("distrax")
    try:
        return importlib.import_module("rlax")
    finally:
        stand_in.rlax_is_loading = False
        del sys.modules["distrax"]
