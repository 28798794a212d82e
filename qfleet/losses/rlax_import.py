"""Imports RLax without Distrax.

RLax imports Distrax for functions that we never call. That takes seconds, and fails once Reverb
has loaded its old TensorFlow.
"""

import functools
import importlib
from typing import Any

from qfleet.system.lazy import deferring


@functools.cache
def import_rlax() -> Any:
    with deferring("distrax"):
        return importlib.import_module("rlax")
