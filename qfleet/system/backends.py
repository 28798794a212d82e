"""Keeps all but the learner off the accelerator.

JAX opens every device at its first computation, and then claims most of a GPU's memory.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import xla_bridge  # The public way to stop JAX also drops all that it compiled.

_holding = threading.Lock()
_holders = 0
_usual_platforms: str | None = None


@contextlib.contextmanager
def cpu_only() -> Iterator[None]:
    """Computes on the CPU and opens nothing else. Afterwards JAX is as free to start as before."""
    global _holders, _usual_platforms
    with _holding:
        if is_holding := bool(_holders) or not xla_bridge.backends_are_initialized():
            if not _holders:
                _usual_platforms = jax.config.values["jax_platforms"]
                jax.config.update("jax_platforms", "cpu")
            _holders += 1
    try:
        with jax.default_device("cpu"):
            yield
    finally:
        with _holding:
            _holders -= is_holding
            if is_holding and not _holders:
                _forget_backends()
                jax.config.update("jax_platforms", _usual_platforms)


def has_opened_accelerator() -> bool:
    return xla_bridge.backends_are_initialized() and set(xla_bridge.backends()) != {"cpu"}


def start_without_async_dispatch() -> None:
    """Makes CPU computations run in the thread that asks for them.

    JAX reads this setting when it first computes, so this does nothing if it already has.
    """
    name = "jax_cpu_enable_async_dispatch"
    original = jax.config.values[name]
    jax.config.update(name, False)
    try:
        with cpu_only():
            jax.devices()
    finally:
        jax.config.update(name, original)


def start_on_one_cpu_thread() -> None:
    """For good. It must come before the user's modules are imported, since they may compute."""
    jax.config.update("jax_platforms", "cpu")
    os.environ.update(PJRT_NPROC="1", JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    start_without_async_dispatch()


def host_cpu() -> Any:
    return jax.local_devices(backend="cpu")[0]


def _forget_backends() -> None:
    """The CPU's client is kept for the next start, so that its arrays and programs stay valid."""
    if xla_bridge.backends_are_initialized():
        client = xla_bridge.get_backend("cpu")
        xla_bridge._clear_backends()
        xla_bridge.register_backend_factory("cpu", lambda: client)
        for cached in (xla_bridge.get_backend, xla_bridge.local_devices):
            cached.cache_clear()  # type: ignore[attr-defined]
