"""Keeps what the command compiles, so that a repeated run starts at once."""

import contextlib
import os
import platform
from pathlib import Path

_MOST_BYTES = 2**28


def keep_compilations() -> None:
    """Gives JAX a cache folder, unless the user has. One that cannot be written is done without."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    import jax

    with contextlib.suppress(OSError, RuntimeError):
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        # Machines that share a home may not share a kind of CPU.
        folder = home / "qfleet" / (platform.node() or "compiled")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK) and folder.stat().st_uid == os.getuid():  # It holds code.
            _trim(folder.parent)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _trim(folder: Path) -> None:
    """Deletes the oldest programs of any host until the rest fit.

    JAX's own `jax_compilation_cache_max_size` reads the whole folder for each program that it
    stores, and in JAX 0.6 stores none once a kill has left an entry without its time stamp.
    """
    files = {path: path.stat() for path in folder.glob("*/*-cache")}
    total = 0
    for path in sorted(files, key=lambda path: -files[path].st_mtime):
        total += files[path].st_size
        if total > _MOST_BYTES:
            path.unlink(missing_ok=True)
