"""Gives any agent a bonus for novelty, by random network distillation (Burda et al., 2019)."""

from collections.abc import Mapping
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

from qfleet.actors.carry import VISITED
from qfleet.actors.forward import Choice
from qfleet.agents.algorithm import BoundNetwork
from qfleet.agents.base import Agent
from qfleet.agents.wrappers import AgentWrapper
from qfleet.learners.update import Batch, Batches, LossOutput
from qfleet.losses.scaling import NOTHING_SEEN, updated_size
from qfleet.losses.shared import of_action
from qfleet.networks.dense import streams, trunk
from qfleet.networks.network import Frames, Nest, ParamTree
from qfleet.replay.items import Sequences, Transitions, mixed_priority, to_transitions

# The names of the bonus's parameters.
_RANDOM = "novelty_random"
_PREDICTOR = "novelty_predictor"
_VALUES = "novelty_values"
_REWARDS = "novelty_rewards"

_LAYERS = (128, 64)
_MOST_DEVIATIONS = 4.0
_DISCOUNT = 0.9  # The bonus is dense and keeps changing, so a long horizon would only add noise.
_SHARES = (1.0, 0.3, 0.1, 0.03)  # Of the bonus, dealt out so that some environments exploit.


class WithNovelty(AgentWrapper):
    """Steers an agent's exploration towards novel observations.

    An observation is novel while a predictor fails to imitate a fixed random network on it. The
    bonus has values of its own. They are added to the agent's only to explore, so the agent learns
    from the environment's rewards alone, and a loaded policy does without this wrapper.
    """

    training_only = (_RANDOM, _PREDICTOR, _VALUES, _REWARDS)

    def __init__(self, agent: Agent[Any], measures_rewards: bool = False) -> None:
        """`measures_rewards` is for an agent whose values are in the reward's own units.

        The bonus is then multiplied by the usual size of a reward.
        """
        super().__init__(agent)
        self._measures_rewards = measures_rewards

    def optimizers(self) -> Mapping[str, optax.GradientTransformation]:
        return {**super().optimizers(), _RANDOM: optax.set_to_zero()}

    def first_priorities(self, targets: np.ndarray, values: np.ndarray) -> np.ndarray:
        # An actor does not know the bonus, so it supposes the largest error.
        return super().first_priorities(targets, values) + _MOST_DEVIATIONS

    def act(
        self, online: BoundNetwork, observation: Frames, state: Nest, key: jax.Array | None
    ) -> Choice:
        choice = super().act(online, observation, state, key)
        if key is None:
            return choice
        if online.initializes:  # Only the loss reads these networks.
            prediction_errors(online, observation)
        values, settings = self._bonus_values(online, observation), self.settings
        shares = np.expand_dims(np.resize(_SHARES, len(values)), tuple(range(1, values.ndim)))
        bonus = settings.novelty_bonus * settings.reward_scale * shares.astype("f4") * values
        if self._measures_rewards:
            bonus *= online.statistics(_REWARDS, NOTHING_SEEN)["size"]
        scores = choice.values if choice.scores is None else choice.scores
        return choice._replace(scores=scores + bonus)

    def loss(
        self,
        online: BoundNetwork,
        target: BoundNetwork,
        batch: Batch,
        key: jax.Array,
        step: jax.Array,
    ) -> LossOutput:
        own = super().loss(online, target, batch, key, step)
        if isinstance(batch, Sequences):
            is_valid = batch.is_valid
            trained = jax.tree.map(lambda x: x[:, -1 - is_valid.shape[1] :], batch.s)
            steps = to_transitions(batch, trained, self.settings.n_step)
        else:
            steps, is_valid = batch, jnp.ones((len(batch.r_t), 1), bool)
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

    def observe_batches(self, params: ParamTree, batches: Batches) -> ParamTree:
        params = super().observe_batches(params, batches)
        if not self._measures_rewards:
            return params
        rewards = batches.r_t / self.settings.reward_scale
        return params | {_REWARDS: updated_size(params[_REWARDS], rewards, jnp)}

    def _td_errors(
        self, online: BoundNetwork, target: BoundNetwork, batch: Transitions, bonus: jax.Array
    ) -> jax.Array:
        """The double Q errors of the bonus's own values."""
        q_tm1 = of_action(self._bonus_values(online, batch.s_tm1), batch.a_tm1)
        q_t = self._bonus_values(target, batch.s_t)
        selector = self.masked(self._bonus_values(online, batch.s_t), batch.s_t)
        v_t = of_action(q_t, selector.argmax(axis=-1))
        q_tm1, v_t = (x.reshape(len(x), -1).mean(axis=1) for x in (q_tm1, v_t))  # Over branches.
        # In self-play, where a discount may be negative, both sides seek what is new.
        return bonus + (batch.discount_t != 0) * _DISCOUNT**self.settings.n_step * v_t - q_tm1

    def _bonus_values(self, network: BoundNetwork, observation: Frames) -> jax.Array:
        settings, exists = self.settings, self.action_spec.exists

        def top(features: jax.Array) -> jax.Array:
            outputs = streams(trunk(features, settings), exists.size, 1, settings)
            return outputs.reshape(-1, *exists.shape)

        return network.separate(_VALUES).run(top, network.features(observation))


def prediction_errors(online: BoundNetwork, observation: Frames) -> jax.Array:
    """The predictor's mean square errors. Both networks read the random one's fixed torso."""
    random = online.separate(_RANDOM)
    features = jax.lax.stop_gradient(random.features(observation))
    wanted = jax.lax.stop_gradient(random.run(_embed, features))
    return jnp.square(online.separate(_PREDICTOR).run(_embed, features) - wanted).mean(axis=-1)


def bonuses(errors: jax.Array, first_visits: jax.Array, is_valid: jax.Array) -> jax.Array:
    """Each item's bonus: its error's deviations above the batch's mean, if it made first visits.

    `first_visits` is the share of an item's steps that led somewhere new to their episode. Only
    those pay, or an agent would stand and stare (Badia et al., 2020). They pay more the rarer they
    are.
    """
    distances = jnp.sqrt(jax.lax.stop_gradient(errors))
    scores = (distances - distances.mean(where=is_valid)) / distances.std(where=is_valid)
    rarity = 1 - (first_visits * is_valid).sum() / is_valid.sum().clip(min=1)
    return is_valid * first_visits * (rarity + jnp.nan_to_num(scores).clip(0, _MOST_DEVIATIONS))


def _embed(features: jax.Array) -> jax.Array:
    w_init = hk.initializers.VarianceScaling(2.0)
    return hk.nets.MLP(_LAYERS, w_init=w_init)(features.reshape(len(features), -1))
