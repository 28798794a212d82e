"""A JAX plugin whose device is a second CPU client. It notes each process that opens it."""

import os
from pathlib import Path

from jax.extend.backend import register_backend_factory
from jaxlib import xla_client


def initialize():
    register_backend_factory("noting", _open, priority=500, fail_quietly=False)


def _open():
    title = Path("/proc/self/comm").read_text().strip()
    with open(os.environ["NOTING_LOG"], "a") as log:
        print(os.getpid(), title, file=log)
    return xla_client.make_cpu_client()
