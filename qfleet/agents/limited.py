"""Holds any agent to `limits`, by a price for each that follows the data (Tessler et al., 2019)."""

import copy
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from qfleet.actors.carry import TOTALS, Totals
from qfleet.actors.forward import Choice
from qfleet.agents.algorithm import BoundNetwork
from qfleet.agents.base import Agent
from qfleet.agents.wrappers import AgentWrapper
from qfleet.config.measures import Watched
from qfleet.learners.update import Batch, Batches, LossOutput, Metrics
from qfleet.losses.scaling import NOTHING_SEEN, updated_size
from qfleet.networks.network import Frames, Nest, ParamTree
from qfleet.replay.items import Transitions

# The names of the wrapper's parameters.
_COSTS = "limit_costs"
_STATISTICS = "limit_statistics"

# A weight is a price, in usual rewards for one usual cost.
_LEAST_WEIGHT, _MOST_WEIGHT = 0.003, 100.0
_LEAST_SHIFTED_WEIGHT = 0.1  # A shift must also move a price that training has let fall.
_TRAVEL = 150.0  # How far the logarithm of a weight could move in a run, at its first speed.
_MOST_SPEED, _LEAST_SPEED_SHARE = 0.05, 0.03
_MEANS_SPAN = 200  # Updates.


class WithinLimits(AgentWrapper):
    """Shows an agent its rewards less each cost times a price, and steers the prices.

    A further network learns each cost's values under the agent's policy. Its advantages turn the
    costs that exploring has met into those of the policy, by the performance difference lemma
    (Kakade and Langford, 2002), and a price rises while those exceed the limit. They also let a
    finished policy be `shifted` to other prices, which `runs/calibration.py` chooses by play.
    """

    networks = (_COSTS, _STATISTICS)

    def __init__(self, agent: Agent[Any]) -> None:
        super().__init__(agent)
        settings = self.settings
        self._limits = Watched.parse((), settings.limits).limits
        plain = copy.copy(settings)
        vars(plain).update(dueling=True, noisy=False)
        self._plain: Agent[Any] = Agent(plain, self.action_spec)
        self._updates = max(1, settings.steps * (settings.samples_per_insert or 16))
        self._updates /= settings.batch_size

    def act(
        self, online: BoundNetwork, observation: Frames, state: Nest, key: jax.Array | None
    ) -> Choice:
        choice, known = super().act(online, observation, state, key), self._known(online)
        scores = choice.values if choice.scores is None else choice.scores
        costs = known["rewards"]["size"] * self._costs(online, observation)
        weights, scale = _weights(known), _scale(known)
        added = jnp.expm1(known["shift"]) * jnp.maximum(weights, _LEAST_SHIFTED_WEIGHT)
        return choice._replace(
            values=scale * choice.values + (costs * weights).sum(axis=-1),
            scores=scale * scores - (costs * jnp.maximum(added, -weights)).sum(axis=-1),
        )

    def loss(
        self,
        online: BoundNetwork,
        target: BoundNetwork,
        batch: Batch,
        key: jax.Array,
        step: jax.Array,
    ) -> LossOutput:
        assert isinstance(batch, Transitions)
        known = self._known(online)
        own = super().loss(online, target, self._priced(batch, known), key, step)

        sizes = known["costs"]["size"]
        costs, allowed = self._incurred(batch) / sizes, self._allowed(batch, known) / sizes
        q_tm1 = self._costs(online, batch.s_tm1)
        taken = _of_action(q_tm1, batch.a_tm1)
        q_t = _of_action(self._costs(target, batch.s_t), self._best(online, batch.s_t))
        errors = costs + batch.discount_t[:, None] * q_t - taken
        gain = _of_action(q_tm1, self._best(online, batch.s_tm1)) - taken
        # An item spans several steps' costs, but its advantage is that of one.
        excess = (costs - allowed) / self.settings.n_step + gain

        metrics = {name: x for name, x in own.metrics.items() if name != "value"}
        prices = _weights(known) * known["rewards"]["size"] / sizes / self.settings.reward_scale
        for index, limit in enumerate(self._limits):
            metrics[f"price/{limit.name}"] = prices[index]
            metrics[f"excess/{limit.name}"] = excess[:, index]
        return LossOutput(own.loss + optax.l2_loss(errors).sum(axis=-1), own.priority, metrics)

    def observe_batches(self, params: ParamTree, batches: Batches) -> ParamTree:
        assert isinstance(batches, Transitions)
        old, costs = params[_STATISTICS], jnp.moveaxis(self._incurred(batches), -1, 0)
        ends = Totals.between(batches.s_tm1[TOTALS], batches.s_t[TOTALS])[..., Totals.ENDS]
        known = old | {
            "rewards": updated_size(old["rewards"], batches.r_t, jnp),
            "costs": jax.vmap(lambda size, x: updated_size(size, x, jnp))(old["costs"], costs),
            "has_ends": jnp.maximum(old["has_ends"], ends.max()),
        }
        return super().observe_batches(params | {_STATISTICS: known}, self._priced(batches, known))

    def follow_metrics(self, params: ParamTree, metrics: Metrics) -> ParamTree:
        """The prices slow down as the learning rate does, or they would outrun the values."""
        old = params[_STATISTICS]
        excess = jnp.stack([metrics[f"excess/{limit.name}"] for limit in self._limits])
        count = old["count"] + 1
        usual = old["usual_excess"]
        usual += (abs(excess).mean(axis=1) - usual) / jnp.minimum(count, _MEANS_SPAN)
        at_first = min(_MOST_SPEED, _TRAVEL / self._updates) * (self.settings.learning_rate > 0)
        speed = at_first * jnp.maximum(1 - count / self._updates, _LEAST_SPEED_SHARE)
        moved = old["log_weight"] + speed * jnp.clip(excess.mean(axis=1) / (usual + 1e-20), -1, 1)
        new = {
            "count": count,
            "usual_excess": usual,
            "log_weight": moved.clip(math.log(_LEAST_WEIGHT), math.log(_MOST_WEIGHT)),
            "shift": jnp.zeros_like(moved),
        }
        return super().follow_metrics(params, metrics) | {_STATISTICS: old | new}

    def _known(self, network: BoundNetwork) -> Nest:
        zeros = np.zeros(len(self._limits), np.float32)
        first = {
            "rewards": NOTHING_SEEN,
            "costs": {name: zeros + x for name, x in NOTHING_SEEN.items()},
            **dict.fromkeys(("log_weight", "shift", "usual_excess"), zeros),
            **dict.fromkeys(("count", "has_ends"), np.float32(0)),
        }
        return network.statistics(_STATISTICS, first)

    def _costs(self, network: BoundNetwork, observation: Frames) -> jax.Array:
        """The values of the costs, each in its usual size: [batch, actions, limits]."""
        own = network.separate(_COSTS)
        return own.run(
            lambda x: self._plain.layers(x, len(self._limits)), own.features(observation)
        )

    def _best(self, online: BoundNetwork, observation: Frames) -> jax.Array:
        choice = super().act(online, observation, None, None)
        return (choice.values if choice.scores is None else choice.scores).argmax(axis=-1)

    def _incurred(self, batch: Transitions) -> jax.Array:
        """Each limit's cost in each item. That of a ratio a / b <= d is a - d b."""
        keys = Watched.parse((), self.settings.limits).keys
        amounts, costs = Totals.between(batch.s_tm1[TOTALS], batch.s_t[TOTALS]), []
        for (key, per), sign, bound in self._limits:
            covered = 0 if per is None else bound * amounts[..., keys.index(per)]
            costs.append(sign * (amounts[..., keys.index(key)] - covered))
        return jnp.stack(costs, axis=-1)

    def _allowed(self, batch: Transitions, known: Nest) -> jax.Array:
        """The cost that each item may have, in the units in which evaluation measures."""
        spans, settings = Totals.between(batch.s_tm1[TOTALS], batch.s_t[TOTALS]), self.settings
        endless = spans[:, Totals.TIME if settings.time_unit else Totals.STEPS]
        if settings.eval_max_steps:
            endless = spans[:, Totals.STEPS] / settings.eval_max_steps
        units = jnp.where(known["has_ends"] > 0, spans[:, Totals.ENDS], endless)
        bounds = [x.sign * x.bound if x.quantity.per is None else 0 for x in self._limits]
        return units[:, None] * np.array(bounds, np.float32)

    def _priced(self, batch: Transitions, known: Nest) -> Transitions:
        prices = _weights(known) * known["rewards"]["size"] / known["costs"]["size"]
        paid = (self._incurred(batch) * prices).sum(axis=-1)
        return batch._replace(r_t=(batch.r_t - paid) / _scale(known))


def shifted(params: ParamTree, shift: np.ndarray) -> ParamTree:
    """The policy that acts as if each limit's price were e ** shift times as high."""
    return params | {_STATISTICS: params[_STATISTICS] | {"shift": shift.astype(np.float32)}}


def _weights(known: Nest) -> jax.Array:
    return jnp.exp(known["log_weight"])


def _scale(known: Nest) -> jax.Array:
    """What divides the priced rewards, so that they are of one size at any price."""
    return jnp.sqrt(1 + jnp.square(_weights(known)).sum())


def _of_action(values: jax.Array, actions: jax.Array) -> jax.Array:
    is_taken = actions[:, None] == jnp.arange(values.shape[1])
    return jnp.where(is_taken[..., None], values, 0).sum(axis=1)
