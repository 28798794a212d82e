"""Tells glibc's allocator what to do with freed memory. Does nothing with another C library."""

import ctypes
import platform

_KEEPING = {-1: 2**27, -2: 2**26, -3: 2**25}  # Trim threshold, top pad and mmap threshold.
_ARENA_MAX = -8


def keep_freed_memory() -> None:
    """XLA allocates its scratch space for each call, and glibc would unmap it after each.

    For large convolutions, mapping those pages again takes a tenth of the time.
    """
    if _is_glibc():
        for option, size in _KEEPING.items():
            ctypes.CDLL(None).mallopt(option, size)


def release_freed_memory() -> None:
    """glibc keeps the most that each thread's arena ever held, so many threads make memory creep.

    Compiling leaves tens of megabytes there, and Reverb a copy of its item records for each save.
    """
    if _is_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def use_one_arena() -> None:
    """Only the first arena can give all its freed memory back. Call this before any thread starts.

    Reverb saves in whichever thread took the call, so each arena in turn would keep some megabytes.
    """
    if _is_glibc():
        ctypes.CDLL(None).mallopt(_ARENA_MAX, 1)


def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
