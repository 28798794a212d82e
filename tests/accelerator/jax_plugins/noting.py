"""A JAX plugin whose device is a second CPU client. It notes each process that opens it."""

import os
from pathlib import Path

import jax
from jax.extend.backend import register_backend_factory
from jaxlib import xla_client


def initialize():
    """CUDA's plugin checks its libraries here, but only if it is among the platforms."""
    platforms = jax.config.values["jax_platforms"]
    if not platforms or "noting" in platforms.split(","):
        os.environ["NOTING_IS_CHECKED"] = "1"
    xla_client.Device.memory_stats = lambda _: {"bytes_limit": 2**30, "bytes_in_use": 0}
    register_backend_factory("noting", _open, priority=500, fail_quietly=False)


def _open():
    assert "NOTING_IS_CHECKED" in os.environ, "the device was opened without its plugin's check"
    title = Path("/proc/self/comm").read_text().strip()
    with open(os.environ["NOTING_LOG"], "a") as log:
        print(os.getpid(), title, file=log)
    return xla_client.make_cpu_client()
