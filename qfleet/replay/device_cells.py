"""Observations on the learner's accelerator, so that only new frames and indices are sent to it."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qfleet.envs.spec import Observation
from qfleet.replay.table import Layout

_SMALLEST_FRAME_BYTES = 1024  # Smaller ones are cheaper to send than a further call.
SHARE_OF_MEMORY = 0.6  # The rest is for the updates.


def fits_device(layout: Layout, slots: int, device: jax.Device) -> bool:
    """Whether so many frames should go to the device. If it hides its free memory, they do not."""
    frame_bytes, memory = layout.observation_dtype.itemsize, device.memory_stats() or {}
    free = memory.get("bytes_limit", 0) - memory.get("bytes_in_use", 0)
    return frame_bytes >= _SMALLEST_FRAME_BYTES and slots * frame_bytes <= SHARE_OF_MEMORY * free


class DeviceCells:
    """A fixed number of observations on a device, which works in order: no write passes a read."""

    def __init__(self, layout: Layout, slots: int, device: jax.Device) -> None:
        self.slots = slots
        arrays = layout.observation.items()
        # Flat, since a TPU would pad the last two axes of each frame.
        self._arrays = {
            name: jnp.zeros((slots, math.prod(shape)), dtype, device=device)
            for name, (dtype, shape) in arrays
        }
        self._put = jax.jit(scatter, donate_argnums=0)
        self._take = jax.jit(functools.partial(gather, {n: shape for n, (_, shape) in arrays}))

    def put(self, slots: np.ndarray, observations: Observation) -> None:
        """Writes observations, padded to one of four sizes in a doubling: each size is compiled."""
        step = 2 ** max(0, len(slots).bit_length() - 3)
        size = -(-len(slots) // step) * step
        rows = {name: np.empty((size, x.shape[1]), x.dtype) for name, x in self._arrays.items()}
        for name, padded in rows.items():
            padded[: len(slots)] = observations[name].reshape(len(slots), padded.shape[1])
        nowhere = np.full(size - len(slots), self.slots, slots.dtype)
        self._arrays = self._put(self._arrays, np.concatenate([slots, nowhere]), rows)

    def take(self, slots: Any) -> Any:
        """An observation in place of each array in the nest `slots`, all from one call."""
        return self._take(self._arrays, slots)


def scatter(arrays: dict[str, Any], slots: Any, rows: dict[str, Any]) -> dict[str, Any]:
    return {name: array.at[slots].set(rows[name], mode="drop") for name, array in arrays.items()}


def gather(shapes: dict[str, tuple[int, ...]], arrays: dict[str, Any], slots: Any) -> Any:
    def observation(where: Any) -> dict[str, Any]:
        return {name: x[where].reshape(*where.shape, *shapes[name]) for name, x in arrays.items()}

    return jax.tree.map(observation, slots)
