"""The learner's devices, and where its state and batches lie on them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from qfleet.config.learning import LearningSettings
from qfleet.errors import InputError, notify
from qfleet.system.backends import cpu_only, host_cpu, without_async_dispatch
from qfleet.system.hardware import nvidia_gpus, remedy_for_unseen


class Devices:
    """Each holds the whole state and a share of every batch; XLA adds up their gradients."""

    def __init__(self, settings: LearningSettings) -> None:
        self._wanted, self._count = settings.learner_device, settings.learner_devices
        devices = _found(self._wanted)
        if self._count > len(devices):
            raise InputError(
                f"learner_devices is {self._count}, but JAX sees {len(devices)} "
                f"({devices[0].platform}). Lower it, or see `qfleet doctor`."
            )
        self.first = self._whole = self._shared = devices[0]
        if self._count > 1:
            mesh = Mesh(np.array(devices[: self._count]), ["batch"])
            self._whole = NamedSharding(mesh, PartitionSpec())
            self._shared = NamedSharding(mesh, PartitionSpec(None, "batch"))
        self.platform: str = self.first.platform
        self.is_accelerator = self.first.client is not host_cpu().client
        self.is_host = self._count == 1 and not self.is_accelerator  # It reads NumPy's arrays.

    def announce(self, shows_progress: bool) -> None:
        """A GPU that goes unused is worth a word even in a quiet run."""
        if shows_progress:
            name = self.first.device_kind if self.is_accelerator else "the CPU"
            notify(f"Learning on {name}{f' ({self._count} devices)' * (self._count > 1)}.")
        if self._wanted == "auto" and not self.is_accelerator and (gpus := nvidia_gpus()):
            notify(
                f"This machine has {', '.join(gpus)}, which JAX cannot use. "
                f"{remedy_for_unseen('gpu')}. To stay on the CPU, set learner_device=cpu."
            )

    def put_whole(self, nest: Any) -> Any:
        return jax.device_put(nest, self._whole)

    def put_batches(self, nest: Any) -> Any:
        """Starts the copy of arrays of shape [updates, batch, ...], and does not wait for it."""
        return nest if self.is_host else jax.device_put(nest, self._shared)

    def one_copy(self, nest: Any) -> Any:
        """Of arrays that every device holds whole."""
        return jax.tree.map(lambda x: x.addressable_data(0), nest) if self._count > 1 else nest


@contextlib.contextmanager
def opened(settings: LearningSettings) -> Iterator[None]:
    """Starts JAX in the learner's process. With learner_device=cpu no accelerator is opened."""
    with cpu_only() if settings.learner_device == "cpu" else contextlib.nullcontext():
        with without_async_dispatch():
            Devices(settings)
        yield


def _found(wanted: str) -> list[Any]:
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):  # Parameters are made there.
        jax.config.update("jax_platforms", f"{platforms},cpu")
    try:
        if wanted != "auto":
            return jax.local_devices(backend=wanted)
        default = jax.device_put(np.int32(0)).device  # The user may have chosen one in JAX.
        return sorted(jax.local_devices(backend=default.client), key=lambda x: x != default)
    except (RuntimeError, AssertionError) as error:  # The second, if JAX skips all its platforms.
        cause = str(error).partition("\n")[0] or "it found none of its platforms"
        raise InputError(
            f"learner_device is {wanted}, but JAX cannot open such a device ({cause}). "
            f"{remedy_for_unseen('tpu' if wanted == 'tpu' else 'gpu')}, or set learner_device=cpu."
        ) from None
