"""Loops that Numba compiles."""

from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compiles a function to run without the GIL, and keeps it on disk where that is possible."""
    try:
        return numba.njit(function, cache=True, nogil=True, **options)
    except RuntimeError:  # Neither the package's folder nor the user's cache can be written.
        return numba.njit(function, nogil=True, **options)
