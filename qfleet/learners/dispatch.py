"""Compiles several updates into one call."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from qfleet.learners.devices import Devices
from qfleet.learners.update import CallOutput, LearnerState, LossOutput, Update
from qfleet.messages import Params
from qfleet.system.malloc import keep_freed_memory
from qfleet.system.xla import jit_for_convolutions, jit_for_one_thread, traced_for

_WORTH_MANY_THREADS = 50_000_000  # Multiplications in one forward pass.


# Takes the state, items and probabilities of shape [updates, batch], and what `annealed_at` gives.
Call = Callable[[LearnerState, Any, Any, Any], tuple[LearnerState, CallOutput]]


def fused_call(update: Update) -> Call:
    def fused(state: LearnerState, batches: Any, probabilities: Any, annealed: Any) -> Any:
        state, prepared = update.begin(state, batches, probabilities, annealed)
        state, outputs = jax.lax.scan(
            lambda state, index: update.step(state, batches, prepared, index),
            state,
            jnp.arange(len(prepared.weights)),
        )
        return state, update.end(state.params, outputs)

    return fused


def jit_for(params: Params, batch_size: int, platform: str) -> Callable[..., Any]:
    """The way of compiling that suits these parameters on this platform."""
    weights = sum(leaf.size for leaf in jax.tree.leaves(params))
    is_small = weights * batch_size < _WORTH_MANY_THREADS
    return jit_for_one_thread if is_small and platform == "cpu" else jax.jit


def compile_call(
    update: Update, params: Params, transitions: int, devices: Devices, takes_turns: bool = False
) -> Call:
    """A batch holds so many `transitions`. With `takes_turns`, acting shares the accelerator."""
    platform = devices.platform
    if platform == "cpu" and update.objective.may_convolve:
        # There XLA runs a convolution inside a loop many times slower than outside one.
        keep_freed_memory()
        return _looped_call(update, platform, jit_for_convolutions)
    if takes_turns:
        return _looped_call(update, platform, jax.jit)
    jit = jit_for(params, transitions, platform) if devices.is_host else jax.jit
    return jit(traced_for(platform, fused_call(update)), donate_argnums=0)


def _looped_call(update: Update, platform: str, jit: Callable[..., Any]) -> Call:
    """Keeps two updates queued. A device works in order, so acting then waits for no more."""

    def begin(*arguments: Any) -> Any:
        return *update.begin(*arguments), jnp.int32(0)

    # The index stays on the device, so that no update waits for a copy from the host.
    def next_update(state: LearnerState, batches: Any, prepared: Any, index: jax.Array) -> Any:
        return *update.step(state, batches, prepared, index), index + 1

    jitted_begin = jax.jit(traced_for(platform, begin), donate_argnums=0)
    jitted_update = jit(traced_for(platform, next_update), donate_argnums=0)
    jitted_end = jax.jit(lambda params, outputs: update.end(params, jax.tree.map(_stack, *outputs)))

    def looped(state: LearnerState, batches: Any, probabilities: Any, annealed: Any) -> Any:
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
