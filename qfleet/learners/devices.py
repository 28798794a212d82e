"""The learner's devices, where its arrays lie on them, and how its calls are compiled for them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from qfleet.config.settings import LearningSettings
from qfleet.errors import InputError, notify
from qfleet.learners.update import (
    Annealed,
    Batches,
    CallOutput,
    LearnerState,
    LossOutput,
    Prepared,
    Update,
)
from qfleet.networks.network import ParamTree
from qfleet.system.backends import cpu_only, host_cpu, without_async_dispatch
from qfleet.system.hardware import nvidia_gpus, remedy_for_unseen
from qfleet.system.malloc import keep_freed_memory
from qfleet.system.xla import jit_for_convolutions, jit_for_one_thread, traced_for

_WORTH_MANY_THREADS = 50_000_000  # Multiplications in one forward pass.

_Arrays = TypeVar("_Arrays")  # A nest of arrays.
# Several updates in one dispatch. The items and their probabilities are [updates, batch].
Call = Callable[
    [LearnerState, Batches, jax.Array | None, Annealed], tuple[LearnerState, CallOutput]
]


class Devices:
    """The devices that learn.

    Each holds the whole state and a share of every batch; XLA adds up their gradients.
    """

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
        """Says what the run learns on. A GPU that goes unused is named even in a quiet run."""
        if shows_progress:
            name = self.first.device_kind if self.is_accelerator else "the CPU"
            several = f" ({self._count} devices)" if self._count > 1 else ""
            notify(f"Learning on {name}{several}.")
        if self._wanted != "auto" or self.is_accelerator:
            return
        if gpus := nvidia_gpus():
            notify(
                f"This machine has {', '.join(gpus)}, which JAX cannot use. "
                f"{remedy_for_unseen('gpu')}. To stay on the CPU, set learner_device=cpu."
            )

    def put_whole(self, nest: _Arrays) -> _Arrays:
        """Puts a whole copy on every device."""
        return jax.device_put(nest, self._whole)

    def put_batches(self, nest: _Arrays) -> _Arrays:
        """Starts the copy of arrays of shape [updates, batch, ...], and does not wait for it."""
        return nest if self.is_host else jax.device_put(nest, self._shared)

    def one_copy(self, nest: _Arrays) -> _Arrays:
        """The first device's copy of arrays that every device holds whole."""
        return jax.tree.map(lambda x: x.addressable_data(0), nest) if self._count > 1 else nest


@contextlib.contextmanager
def opened(settings: LearningSettings) -> Iterator[None]:
    """Starts JAX in the learner's process. With learner_device=cpu no accelerator is opened."""
    with cpu_only() if settings.learner_device == "cpu" else contextlib.nullcontext():
        with without_async_dispatch():
            Devices(settings)
        yield


def _found(wanted: str) -> list[Any]:
    """The devices of the kind that `learner_device` names, the default one first."""
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):  # Parameters are made there.
        jax.config.update("jax_platforms", f"{platforms},cpu")
    try:
        if wanted != "auto":
            return jax.local_devices(backend=wanted)
        default = jax.device_put(np.int32(0)).device  # The user may have chosen one in JAX.
        return sorted(jax.local_devices(backend=default.client), key=lambda x: x != default)
    except (RuntimeError, AssertionError) as error:  # JAX asserts if it skips every platform.
        cause = str(error).partition("\n")[0] or "it found none of its platforms"
        raise InputError(
            f"learner_device is {wanted}, but JAX cannot open such a device ({cause}). "
            f"{remedy_for_unseen('tpu' if wanted == 'tpu' else 'gpu')}, or set learner_device=cpu."
        ) from None


def fused_call(update: Update) -> Call:
    """A call whose updates are one `scan`. It is not compiled yet."""

    def fused(
        state: LearnerState, batches: Batches, probabilities: jax.Array | None, annealed: Annealed
    ) -> tuple[LearnerState, CallOutput]:
        state, prepared = update.begin(state, batches, probabilities, annealed)
        state, outputs = jax.lax.scan(
            lambda state, index: update.step(state, batches, prepared, index),
            state,
            jnp.arange(len(prepared.weights)),
        )
        return state, update.end(state.params, outputs)

    return fused


def jit_for(params: ParamTree, batch_size: int, platform: str) -> Callable[..., Any]:
    """The way of compiling that suits these parameters on this platform."""
    weights = sum(leaf.size for leaf in jax.tree.leaves(params))
    is_small = weights * batch_size < _WORTH_MANY_THREADS
    return jit_for_one_thread if is_small and platform == "cpu" else jax.jit


def compile_call(
    update: Update,
    params: ParamTree,
    transitions: int,
    devices: Devices,
    shares_device: bool = False,
) -> Call:
    """The learner's call, compiled in the way that suits the network and the devices.

    A batch holds so many `transitions`. With `shares_device`, acting uses the accelerator too.
    """
    platform = devices.platform
    if platform == "cpu" and update.objective.may_convolve:
        # There XLA runs a convolution inside a loop many times slower than outside one.
        keep_freed_memory()
        return _looped_call(update, platform, jit_for_convolutions)
    if shares_device:
        return _looped_call(update, platform, jax.jit)
    jit = jit_for(params, transitions, platform) if devices.is_host else jax.jit
    return jit(traced_for(platform, fused_call(update)), donate_argnums=0)


def _looped_call(update: Update, platform: str, jit: Callable[..., Any]) -> Call:
    """A call that dispatches its updates one by one, and keeps two of them queued.

    A device works in order, so acting on it then waits for no more than those two.
    """

    def begin(
        state: LearnerState, batches: Batches, probabilities: jax.Array | None, annealed: Annealed
    ) -> tuple[LearnerState, Prepared, jax.Array]:
        state, prepared = update.begin(state, batches, probabilities, annealed)
        return state, prepared, jnp.int32(0)

    # The index stays on the device, so that no update waits for a copy from the host.
    def next_update(
        state: LearnerState, batches: Batches, prepared: Prepared, index: jax.Array
    ) -> tuple[LearnerState, LossOutput, jax.Array]:
        state, output = update.step(state, batches, prepared, index)
        return state, output, index + 1

    jitted_begin = jax.jit(traced_for(platform, begin), donate_argnums=0)
    jitted_update = jit(traced_for(platform, next_update), donate_argnums=0)
    jitted_end = jax.jit(lambda params, outputs: update.end(params, jax.tree.map(_stack, *outputs)))

    def looped(
        state: LearnerState, batches: Batches, probabilities: jax.Array | None, annealed: Annealed
    ) -> tuple[LearnerState, CallOutput]:
        state, prepared, index = jitted_begin(state, batches, probabilities, annealed)
        outputs: list[LossOutput] = []
        for _ in range(len(prepared.weights)):
            state, output, index = jitted_update(state, batches, prepared, index)
            if outputs:
                outputs[-1].loss.block_until_ready()
            outputs.append(output)
        return state, jitted_end(state.params, outputs)

    return looped


def _stack(*arrays: jax.Array) -> jax.Array:
    return jnp.stack(arrays)
