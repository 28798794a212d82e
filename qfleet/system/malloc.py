"""Tells glibc's allocator what to do with freed memory. Does nothing with another C library."""

import ctypes
import platform

_KEEPING = {-1: 2**27, -2: 2**26, -3: 2**25}  # Trim threshold, top pad and mmap threshold.
_ARENA_MAX = -8


def keep_freed_memory() -> None:
    """Keeps freed memory mapped, for the rest of this process's life.

    XLA allocates its scratch space for each call, and glibc would unmap it after each. For large
    convolutions, mapping those pages again takes a tenth of the time.
    """
    if _is_glibc():
        for option, size in _KEEPING.items():
            ctypes.CDLL(None).mallopt(option, size)


def release_freed_memory() -> None:
    """Gives freed memory back to the system.

    glibc keeps the most that each thread's arena ever held, so many threads make memory creep.
    Compiling leaves tens of megabytes there.
    """
    if _is_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def use_one_arena() -> None:
    """Makes all threads share one arena. Call this before any of them starts.

    Only the first arena can give all its freed memory back. In a server that does large jobs in
    whichever thread took the call, each arena in turn would keep some megabytes.
    """
    if _is_glibc():
        ctypes.CDLL(None).mallopt(_ARENA_MAX, 1)


def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
