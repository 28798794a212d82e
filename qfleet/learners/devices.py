"""Where the learner's state and batches lie."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from qfleet.errors import InputError


class Devices:
    """Each holds the whole state and a share of every batch; XLA adds up their gradients."""

    def __init__(self, count: int) -> None:
        devices = jax.local_devices()
        if count > len(devices):
            raise InputError(
                f"learner_devices is {count}, but JAX sees {len(devices)} "
                f"({jax.default_backend()}). Lower it, or see `qfleet doctor`."
            )
        self._whole = self._shared = None
        if count > 1:
            mesh = Mesh(np.array(devices[:count]), ["batch"])
            self._whole = NamedSharding(mesh, PartitionSpec())
            self._shared = NamedSharding(mesh, PartitionSpec(None, "batch"))
        # A lone CPU reads NumPy's arrays in place.
        self.is_host = count == 1 and jax.default_backend() == "cpu"

    def put_whole(self, nest: Any) -> Any:
        return jax.device_put(nest, self._whole)

    def put_batches(self, nest: Any) -> Any:
        """Starts the copy of arrays of shape [updates, batch, ...], and does not wait for it."""
        return nest if self.is_host else jax.device_put(nest, self._shared)

    def one_copy(self, nest: Any) -> Any:
        """Of arrays that every device holds whole."""
        return jax.tree.map(lambda x: x.addressable_data(0), nest) if self._whole else nest
