"""Keeps all but the learner off the accelerator.

JAX opens every device at its first computation, and then claims most of a GPU's memory. It has no
public way to start with the CPU and to add the rest later, so that takes private names. They are
used only where an accelerator's plugin is installed.
"""

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import threading
from collections.abc import Iterator
from typing import Any

import jax

_PRIVATE_NAMES = (
    "backends_are_initialized",
    "_clear_backends",
    "_discover_and_register_pjrt_plugins",
)

_lock = threading.Lock()
_holders = 0  # Of `cpu_only`, in all threads. The first begins the hold, and the last ends it.
_hold = contextlib.ExitStack()


@contextlib.contextmanager
def cpu_only() -> Iterator[None]:
    """Computes on the CPU and opens nothing else. Afterwards JAX may still open an accelerator."""
    global _holders
    with _lock:
        if not _holders:
            _hold.enter_context(_accelerators_closed())
        _holders += 1
    try:
        with jax.default_device("cpu"):
            yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _hold.close()


def has_opened_accelerator() -> bool:
    bridge = _bridge() if _has_plugin() else None
    if bridge is None:
        return False
    return bridge.backends_are_initialized() and set(bridge.backends()) != {"cpu"}


def without_async_dispatch() -> contextlib.AbstractContextManager[None]:
    """Makes CPU computations run in the thread that asks for them, if JAX starts meanwhile."""
    return _configured("jax_cpu_enable_async_dispatch", False)


def start_without_async_dispatch() -> None:
    """Starts JAX on the CPU, unless it has started already."""
    with without_async_dispatch(), cpu_only():
        jax.devices()


def start_on_one_cpu_thread() -> None:
    """Confines JAX to one CPU thread for the rest of this process's life.

    Call it before the user's modules are imported, since they may compute and so start JAX.
    """
    jax.config.update("jax_platforms", "cpu")
    os.environ.update(PJRT_NPROC="1", JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    start_without_async_dispatch()


def host_cpu() -> jax.Device:
    return jax.local_devices(backend="cpu")[0]


@contextlib.contextmanager
def _accelerators_closed() -> Iterator[None]:
    if not _has_plugin():
        with _configured("jax_platforms", "cpu"):
            yield
    elif (bridge := _bridge()) and not bridge.backends_are_initialized():
        with _configured("jax_platforms", "cpu"), _provisional_start(bridge):
            yield
    else:  # It is too late, or a start with the CPU alone could not be undone.
        yield


@contextlib.contextmanager
def _provisional_start(bridge: Any) -> Iterator[None]:
    """Hides the plugins from a JAX that starts meanwhile, and afterwards lets it start afresh.

    JAX initialises each plugin just once, and CUDA's checks its libraries only if `cuda` is among
    the platforms then. So that must wait for the start that opens the device.
    """
    discover = bridge._discover_and_register_pjrt_plugins
    bridge._discover_and_register_pjrt_plugins = lambda: None
    try:
        yield
    finally:
        client = bridge.get_backend("cpu") if bridge.backends_are_initialized() else None
        bridge._discover_and_register_pjrt_plugins = discover
        if client is not None:
            # The public `clear_backends` would also drop all that was compiled. The CPU's client
            # is kept for the next start, so that its arrays and programs stay valid.
            bridge._clear_backends()
            bridge.register_backend_factory("cpu", lambda: client)
            bridge.get_backend.cache_clear()
            bridge.local_devices.cache_clear()


@contextlib.contextmanager
def _configured(name: str, value: Any) -> Iterator[None]:
    original = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, original)


@functools.cache
def _has_plugin() -> bool:
    """Whether JAX would find an accelerator's plugin, in any of the places where it looks."""
    return bool(
        importlib.util.find_spec("jax_plugins")
        or importlib.util.find_spec("libtpu")
        or importlib.metadata.entry_points(group="jax_plugins")
        or os.environ.get("PJRT_NAMES_AND_LIBRARY_PATHS")
        or os.environ.get("TPU_LIBRARY_PATH")
    )


@functools.cache
def _bridge() -> Any:
    """JAX's private module of backends, or None in a version of JAX that has changed it."""
    try:
        from jax._src import xla_bridge

        caches = xla_bridge.get_backend, xla_bridge.local_devices
    except (ImportError, AttributeError):
        return None
    has_names = all(hasattr(xla_bridge, name) for name in _PRIVATE_NAMES)
    return xla_bridge if has_names and all(hasattr(x, "cache_clear") for x in caches) else None
