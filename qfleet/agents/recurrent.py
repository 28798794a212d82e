"""Gives any head a memory, trained as in R2D2 (Kapturowski et al., 2019)."""

from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from qfleet.actors.forward import Choice
from qfleet.agents.bound import BoundNetwork
from qfleet.agents.head import HeadAgent
from qfleet.envs.spec import LAST_ACTION, LAST_REWARD
from qfleet.errors import InputError
from qfleet.learners.update import LossOutput
from qfleet.losses.returns import learned_reward
from qfleet.networks.cells import CELLS
from qfleet.networks.layers import HiddenDense
from qfleet.replay.sequences import Sequences, mixed_priority, to_transitions


class RecurrentAgent(HeadAgent):
    """The head gets the cell's output as its features, and each step as a transition."""

    items = "sequences"

    def initial_state(self, count: int, key: jax.Array | None) -> jax.Array:
        return jnp.zeros((count, CELLS[self.settings.memory].parts * self.settings.memory_size))

    def act(self, online: Any, observation: Any, state: Any, key: jax.Array | None) -> Choice:
        one_step = jax.tree.map(lambda x: x[:, None], observation)
        features, state = self._unroll(online, one_step, state)
        outputs = online.run(self.network, features[:, 0])
        return Choice(self.values(outputs), self._scores_at(outputs, observation, key), state)

    def loss(
        self, online: Any, target: Any, batch: Sequences, key: jax.Array, step: jax.Array
    ) -> LossOutput:
        is_valid = batch.is_valid
        burn_in = batch.s[LAST_REWARD].shape[1] - is_valid.shape[1] - 1  # A rollout has none.
        early = jax.tree.map(lambda x: x[:, :burn_in], batch.s)
        s = jax.tree.map(lambda x: x[:, burn_in:], batch.s)
        remembered = {}
        for name, network in (("online", online), ("target", target)):
            state = self._unroll(network, early, batch.state)[1] if burn_in else batch.state
            remembered[name] = self._unroll(network, s, jax.lax.stop_gradient(state))[0]
        steps = to_transitions(batch, s | remembered, self.settings.n_step, self.steps())
        # A forbidden action's infinite loss would spoil the gradient, even with a weight of 0.
        allowed = self.masked(jnp.zeros((is_valid.size, *self._actions.exists.shape)), steps.s_tm1)
        actions = jax.vmap(jnp.where)(is_valid.ravel(), steps.a_tm1, allowed.argmax(axis=-1))
        loss, priority, metrics = self.head.loss(
            self._top(online, "online"), self._top(target, "target"), steps._replace(a_tm1=actions)
        )
        if not jnp.shape(loss) == jnp.shape(priority) == steps.r_t.shape:
            raise InputError(
                "The loss and priority need one number per item. The learner takes the mean."
            )

        def valid(x: jax.Array) -> jax.Array:
            return jnp.where(is_valid, x.reshape(is_valid.shape), 0)

        metrics = {
            name: valid(x).sum() / is_valid.sum().clip(min=1) if jnp.shape(x) == loss.shape else x
            for name, x in metrics.items()
        }
        return LossOutput(
            valid(loss).mean(axis=1), mixed_priority(valid(abs(priority)), is_valid), metrics
        )

    def _top(self, network: BoundNetwork, name: str) -> Any:
        def apply(observation: Any, **options: Any) -> Any:
            if name not in observation:
                raise InputError(
                    "With memory, a head can only evaluate the observations of its batch."
                )
            *leading, size = observation[name].shape
            outputs = network.run(self.network, observation[name].reshape(-1, size), **options)
            return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), outputs)

        return apply

    def _unroll(self, network: BoundNetwork, s: Any, state: jax.Array) -> tuple[jax.Array, Any]:
        """The head's features for observations of shape [batch, time, ...], and the last state."""
        settings, leading = self.settings, s[LAST_REWARD].shape[:2]
        action = s[LAST_ACTION][:, :, -1].reshape(*leading, -1)
        reward = learned_reward(
            s[LAST_REWARD][:, :, -1:], settings.reward_clip, settings.reward_scale
        )
        inputs = [
            network.features(s),
            jax.nn.one_hot(action, self._actions.exists.shape[-1]),
            jnp.sign(reward) * jnp.log1p(abs(reward)),  # Rewards may be of any size.
        ]
        x = jnp.concatenate([part.reshape(*leading, -1) for part in inputs], axis=-1)
        return network.run(self._core, x, action[..., 0] < 0, state)

    def _core(self, x: jax.Array, first: jax.Array, state: jax.Array) -> tuple[jax.Array, Any]:
        settings = self.settings
        x = HiddenDense(settings.memory_size, settings, "memory_embedding")(x, None)
        x = jax.nn.relu(hk.LayerNorm(-1, True, True, name="memory_norm")(x))
        cell = CELLS[settings.memory](settings.memory_size)
        recalled, state = cell(x.swapaxes(0, 1), first.T, state)
        return jnp.concatenate([x, recalled.swapaxes(0, 1)], axis=-1), state
