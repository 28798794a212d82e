"""Gives any agent a bonus for novelty, by random network distillation (Burda et al., 2019)."""

from collections.abc import Mapping
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

from qfleet.actors.forward import Choice
from qfleet.agents.agent import Agent
from qfleet.envs.spec import VISITED
from qfleet.learners.update import LossOutput
from qfleet.losses.axes import of_action
from qfleet.losses.reward_size import NOTHING_SEEN, updated_size
from qfleet.messages import Params
from qfleet.networks.heads import streams, trunk
from qfleet.replay.items import Transitions
from qfleet.replay.sequences import Sequences, mixed_priority, to_transitions

# Separate parameters. A saved policy does without them.
NOVELTY_NETWORKS = _RANDOM, _PREDICTOR, _VALUES, _REWARDS = (
    "novelty_random",
    "novelty_predictor",
    "novelty_values",
    "novelty_rewards",
)
_LAYERS = (128, 64)
_MOST_DEVIATIONS = 4.0
_DISCOUNT = 0.9  # The bonus is dense and keeps changing, so a long horizon would only add noise.
_SHARES = (1.0, 0.3, 0.1, 0.03)  # Of the bonus, dealt out so that some environments exploit.
_DELEGATED = ("network", "values", "scores", "masked", "steps", "initial_state", "after_update")


class WithNovelty(Agent):
    """An observation is novel while a predictor fails to imitate a fixed random network on it.

    The bonus has values of its own. They are added to the agent's only to explore, so the agent
    learns from the environment's rewards alone.
    """

    def __init__(self, agent: Agent, measures_rewards: bool = False) -> None:
        """With `measures_rewards`, the agent's values are in the reward's own units, and the bonus
        is multiplied by the usual size of a reward.
        """
        super().__init__(agent.settings, agent._actions)
        self._agent = agent
        self._measures_rewards = measures_rewards
        for name in (*_DELEGATED, "items", "_least_reward_size", "_after_loss"):
            setattr(self, name, getattr(agent, name))

    def optimizers(self) -> Mapping[str, optax.GradientTransformation]:
        return {**self._agent.optimizers(), _RANDOM: optax.set_to_zero()}

    def first_priorities(self, targets: np.ndarray, values: np.ndarray) -> np.ndarray:
        # An actor does not know the bonus, so it supposes the largest error.
        return self._agent.first_priorities(targets, values) + _MOST_DEVIATIONS

    def act(self, online: Any, observation: Any, state: Any, key: jax.Array | None) -> Choice:
        choice = self._agent.act(online, observation, state, key)
        if key is None:
            return choice
        if online._initializes:
            prediction_errors(online, observation)
        values, settings = self._bonus_values(online, observation), self.settings
        shares = np.resize(_SHARES, len(values)).reshape(-1, *[1] * (values.ndim - 1))
        bonus = settings.novelty_bonus * settings.reward_scale * shares.astype("f4") * values
        if self._measures_rewards:
            if online._initializes:
                online._params[_REWARDS] = jax.tree.map(jnp.asarray, NOTHING_SEEN)
            bonus *= online._params[_REWARDS]["size"]
        scores = choice.values if choice.scores is None else choice.scores
        return choice._replace(scores=scores + bonus)

    def loss(
        self, online: Any, target: Any, batch: Any, key: jax.Array, step: jax.Array
    ) -> LossOutput:
        own = self._agent.loss(online, target, batch, key, step)
        steps, is_valid = batch, jnp.ones((len(batch.r_t), 1), bool)
        if isinstance(batch, Sequences):
            is_valid = batch.is_valid
            trained = jax.tree.map(lambda x: x[:, -1 - is_valid.shape[1] :], batch.s)
            steps = to_transitions(batch, trained, self.settings.n_step)
        errors = prediction_errors(online, steps.s_t)
        visited = steps.s_t[VISITED][:, -1] - steps.s_tm1[VISITED][:, -1]
        bonus = bonuses(errors, visited / self.settings.n_step, is_valid.ravel())
        td_errors = self._td_errors(online, target, steps, bonus)
        errors, td_errors = (x.reshape(is_valid.shape) * is_valid for x in (errors, td_errors))
        return LossOutput(
            own.loss + (errors + optax.huber_loss(td_errors)).mean(axis=1),
            abs(own.priority) + mixed_priority(abs(td_errors), is_valid),
            {**own.metrics, "novelty": errors.sum() / is_valid.sum().clip(min=1)},
        )

    def _observe(self, params: Params, batches: Any) -> Params:
        if not self._measures_rewards:
            return params
        rewards = batches.r_t / self.settings.reward_scale
        return params | {_REWARDS: updated_size(params[_REWARDS], rewards, jnp)}

    def _td_errors(self, online: Any, target: Any, batch: Transitions, bonus: Any) -> jax.Array:
        q_tm1 = of_action(self._bonus_values(online, batch.s_tm1), batch.a_tm1)
        q_t = self._bonus_values(target, batch.s_t)
        selector = self.masked(self._bonus_values(online, batch.s_t), batch.s_t)
        v_t = of_action(q_t, selector.argmax(axis=-1))
        q_tm1, v_t = (x.reshape(len(x), -1).mean(axis=1) for x in (q_tm1, v_t))  # Over branches.
        # In self-play, where a discount may be negative, both sides seek what is new.
        return bonus + (batch.discount_t != 0) * _DISCOUNT**self.settings.n_step * v_t - q_tm1

    def _bonus_values(self, network: Any, observation: Any) -> jax.Array:
        settings, exists = self.settings, self._actions.exists

        def top(features: jax.Array) -> jax.Array:
            outputs = streams(trunk(features, settings), exists.size, 1, settings)
            return outputs.reshape(-1, *exists.shape)

        return network.separate(_VALUES).run(top, network.features(observation))


def prediction_errors(online: Any, observation: Any) -> jax.Array:
    """Mean squares. Both networks read the random one's torso, which never changes."""
    random = online.separate(_RANDOM)
    features = jax.lax.stop_gradient(random.features(observation))
    wanted = jax.lax.stop_gradient(random.run(_embed, features))
    return jnp.square(online.separate(_PREDICTOR).run(_embed, features) - wanted).mean(axis=-1)


def bonuses(errors: jax.Array, first_visits: jax.Array, is_valid: jax.Array) -> jax.Array:
    """`first_visits` is the share of an item's steps that led somewhere new to their episode.

    Only those pay, or an agent would stand and stare (Badia et al., 2020). Each pays its error's
    deviations above the batch's mean, and more the rarer first visits are.
    """
    distances = jnp.sqrt(jax.lax.stop_gradient(errors))
    scores = (distances - distances.mean(where=is_valid)) / distances.std(where=is_valid)
    rarity = 1 - (first_visits * is_valid).sum() / is_valid.sum().clip(min=1)
    return is_valid * first_visits * (rarity + jnp.nan_to_num(scores).clip(0, _MOST_DEVIATIONS))


def _embed(features: jax.Array) -> jax.Array:
    w_init = hk.initializers.VarianceScaling(2.0)
    return hk.nets.MLP(_LAYERS, w_init=w_init)(features.reshape(len(features), -1))
