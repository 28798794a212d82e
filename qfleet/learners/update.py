"""From batches to new parameters and priorities, the same for every algorithm."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from qfleet.config.learning import LearningSettings, importance_exponent
from qfleet.errors import InputError
from qfleet.messages import Params
from qfleet.system.xla import target_platform

# Keeps an item that is predicted perfectly now from never being seen again.
PRIORITY_FLOOR = 1e-6
_USUAL = "usual"


class LossOutput(NamedTuple):
    """`loss` and `priority` have a number for each item. The mean of each metric is logged."""

    loss: jax.Array
    priority: jax.Array
    metrics: Mapping[str, Any] = {}


class Objective(Protocol):
    """What the learner needs from an algorithm."""

    @property
    def may_convolve(self) -> bool: ...

    @property
    def optimizers(self) -> Mapping[str, optax.GradientTransformation]:
        """For the parameters under these names, in place of the usual one."""

    def init(self, key: jax.Array) -> Params: ...

    def decaying(self, params: Params) -> Params:
        """Whether each array counts towards the L2 term."""

    def observe(self, params: Params, batches: Any) -> Params:
        """Updates the parts of the parameters that gradients do not train."""

    def loss(
        self, params: Params, target: Params, batch: Any, key: Any, step: Any
    ) -> LossOutput: ...

    def after_update(
        self, params: Params, metrics: Mapping[str, Any], key: jax.Array, step: jax.Array
    ) -> Params:
        """`metrics` are those of the step's loss."""


class LearnerState(NamedTuple):
    params: Params
    target_params: Params  # Empty if there is no target network.
    optimizer: optax.OptState
    steps: jax.Array
    key: jax.Array  # Raw key data; each step folds its number in.


class CallOutput(NamedTuple):
    params: Params  # A copy: the state's own buffers are donated to the next call.
    priorities: jax.Array
    metrics: dict[str, jax.Array]


class Prepared(NamedTuple):
    """What the updates of a call need beside its data."""

    weights: jax.Array  # [updates, batch]
    learning_rate_factor: jax.Array
    picks: Any = None  # For rollouts: the items of each update, [updates, batch],
    returns: Any = None  # and the return from each step.


def annealed_at(settings: LearningSettings, env_steps: int) -> np.ndarray:
    """The importance exponent and the learning rate's factor: one array, so one transfer."""
    values = importance_exponent(settings, env_steps), settings.learning_rate_factor(env_steps)
    return np.array(values, np.float32)


def importance_weights(probabilities: jax.Array, exponent: jax.Array) -> jax.Array:
    """Each batch's weights, scaled by its largest (Schaul et al., 2016)."""
    probabilities = jnp.maximum(probabilities, jnp.finfo(jnp.float32).tiny)
    return (probabilities.min(axis=-1, keepdims=True) / probabilities) ** exponent


class Update:
    """Adds importance weights, clipping, Adam and the target network to an algorithm's loss.

    A call of the learner is `begin`, one `step` for each batch, and `end`.
    """

    def __init__(self, objective: Objective, settings: LearningSettings) -> None:
        self.objective = objective
        self._settings = settings
        limit, l2 = settings.max_gradient_norm, settings.l2_weight
        self._optimizer: Any = optax.named_chain(
            ("l2", optax.add_decayed_weights(l2, objective.decaying) if l2 else optax.identity()),
            ("clip", optax.clip_by_global_norm(limit) if limit else optax.identity()),
            ("adam", optax.scale_by_adam(eps=settings.adam_epsilon)),
            ("descend", optax.scale(-settings.learning_rate)),
        )
        if own := objective.optimizers:
            self._optimizer = optax.partition({**own, _USUAL: self._optimizer}, self._groups)

    def init(self, key: jax.Array) -> LearnerState:
        init_key, noise_key = jax.random.split(key)
        params = self.objective.init(init_key)
        optimizer = self._optimizer.init(params)
        return LearnerState(params, params, optimizer, jnp.int32(0), jax.random.key_data(noise_key))

    def begin(
        self, state: LearnerState, batches: Any, probabilities: Any, annealed: Any
    ) -> tuple[LearnerState, Prepared]:
        """Takes arrays of shape [updates, batch, ...]."""
        exponent, factor = annealed
        state = state._replace(params=self.objective.observe(state.params, batches))
        return state, Prepared(importance_weights(probabilities, exponent), factor)

    def step(
        self, state: LearnerState, batches: Any, prepared: Prepared, index: jax.Array
    ) -> tuple[LearnerState, LossOutput]:
        batch, weights = self._batch(batches, prepared, index), prepared.weights[index]
        factor, target = prepared.learning_rate_factor, state.target_params or state.params
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.steps)

        def weighted_loss(params: Params) -> tuple[jax.Array, LossOutput]:
            output = self.objective.loss(params, target, batch, key, state.steps)
            return jnp.mean(weights * output.loss), output

        gradients, output = jax.grad(weighted_loss, has_aux=True)(state.params)
        changes, optimizer = self._optimizer.update(gradients, state.optimizer, state.params)
        changes = jax.tree.map(lambda x: (factor * x).astype(x.dtype), changes)
        steps = state.steps + 1
        params = optax.apply_updates(state.params, changes)
        params = self.objective.after_update(params, output.metrics, key, steps)
        target_params = self._next_target(params, state.target_params, steps)
        return LearnerState(params, target_params, optimizer, steps, state.key), output

    def end(self, params: Params, outputs: LossOutput) -> CallOutput:
        per_item = {"loss": outputs.loss, "priority": outputs.priority, **outputs.metrics}
        metrics = {name: values.mean() for name, values in per_item.items()}
        # Rounding can take a KL divergence just below zero.
        priorities = jnp.abs(outputs.priority).ravel() + PRIORITY_FLOOR
        return CallOutput(jax.tree.map(jnp.copy, params), priorities, metrics)

    def _batch(self, batches: Any, prepared: Prepared, index: jax.Array) -> Any:
        return jax.tree.map(lambda x: x[index], batches)

    def _next_target(self, params: Params, target: Params, steps: jax.Array) -> Params:
        def moved() -> Params:
            return optax.incremental_update(params, target, self._settings.target_update_rate)

        is_due = steps % self._settings.target_update_period == 0
        if target_platform() == "cpu":
            return jax.lax.cond(is_due, moved, lambda: target)
        # A GPU would stop at a conditional until the host had read its predicate.
        return jax.tree.map(lambda new, old: jnp.where(is_due, new, old), moved(), target)

    def _groups(self, params: Params) -> Params:
        own = self.objective.optimizers
        groups = jax.tree.map_with_path(
            lambda path, _: next((k.key for k in path if getattr(k, "key", None) in own), _USUAL),
            params,
        )
        if unknown := own.keys() - set(jax.tree.leaves(groups)):
            raise InputError(
                f"The agent has an optimiser for {min(unknown)!r}, but no such module."
            )
        return groups
