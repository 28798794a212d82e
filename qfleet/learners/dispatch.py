"""Compiles several updates into one call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from qfleet.learners.update import (
    PRIORITY_FLOOR,
    LearnerState,
    LossOutput,
    Objective,
    Transitions,
    Update,
    importance_weights,
)
from qfleet.messages import Params
from qfleet.xla import jit_for_one_thread

_WORTH_MANY_THREADS = 50_000_000  # Multiplications in one forward pass.


class CallOutput(NamedTuple):
    params: Params  # A copy: the state's own buffers are donated to the next call.
    priorities: jax.Array
    metrics: dict[str, jax.Array]


# Takes the state, transitions and probabilities of shape [updates, batch], and the exponent.
Call = Callable[[LearnerState, Transitions, Any, float], tuple[LearnerState, CallOutput]]


def compile_call(objective: Objective, update: Update, weights_times_batch: int) -> Call:
    def begin(state: LearnerState, batches: Transitions, probabilities: Any, exponent: Any) -> Any:
        state = state._replace(params=objective.observe(state.params, batches.s_tm1))
        return state, importance_weights(probabilities, exponent)

    def end(params: Params, outputs: LossOutput) -> CallOutput:
        per_item = {"loss": outputs.loss, "priority": outputs.priority, **outputs.metrics}
        metrics = {name: values.mean() for name, values in per_item.items()}
        # Rounding can take a KL divergence just below zero.
        priorities = jnp.abs(outputs.priority).ravel() + PRIORITY_FLOOR
        return CallOutput(jax.tree.map(jnp.copy, params), priorities, metrics)

    def fused(state: LearnerState, batches: Transitions, probabilities: Any, exponent: Any) -> Any:
        state, weights = begin(state, batches, probabilities, exponent)
        state, outputs = jax.lax.scan(lambda s, x: update(s, *x), state, (batches, weights))
        return state, end(state.params, outputs)

    if jax.default_backend() != "cpu":
        return jax.jit(fused, donate_argnums=0)
    if not objective.may_convolve:
        is_small = weights_times_batch < _WORTH_MANY_THREADS
        return (jit_for_one_thread if is_small else jax.jit)(fused, donate_argnums=0)

    # On a CPU, XLA runs a convolution inside a loop many times slower than outside one.
    jitted_begin = jax.jit(begin, donate_argnums=0)
    jitted_end = jax.jit(lambda params, outputs: end(params, jax.tree.map(_stack, *outputs)))
    update_at = jax.jit(
        lambda state, inputs, i: update(state, *jax.tree.map(lambda x: x[i], inputs)),
        donate_argnums=0,
    )

    def looped(state: LearnerState, batches: Transitions, probabilities: Any, exponent: Any) -> Any:
        state, weights = jitted_begin(state, batches, probabilities, exponent)
        outputs = []
        for index in range(len(probabilities)):
            state, output = update_at(state, (batches, weights), index)
            outputs.append(output)
        return state, jitted_end(state.params, outputs)

    return looped


def _stack(*arrays: jax.Array) -> jax.Array:
    return jnp.stack(arrays)
