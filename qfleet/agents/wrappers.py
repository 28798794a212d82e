"""Wrappers, each of which adds one thing to any agent, so that no agent need know of it.

From the inside out they are `WithMemory`, `FromRule` (guided.py), `WithNovelty` (novelty.py),
`Checked`, `InTeam`, `WithNormalizedRewards` and `WithinLimits` (limited.py).
`assemble.make_algorithm` adds those that the settings call for.
"""

from collections.abc import Container, Mapping
from typing import Any, TypeVar

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

from qfleet.actors.carry import LAST_ACTION, LAST_REWARD
from qfleet.actors.forward import Choice
from qfleet.agents.algorithm import MEMBER, BoundNetwork
from qfleet.agents.base import Agent, Apply, Head
from qfleet.envs.arrays import MASK
from qfleet.envs.spec import PRESENT
from qfleet.errors import InputError
from qfleet.learners.update import Batch, Batches, LossOutput, Metrics
from qfleet.losses.returns import learned_reward
from qfleet.losses.scaling import NOTHING_SEEN, updated_size
from qfleet.networks.dense import HiddenDense
from qfleet.networks.network import Frames, Nest, ParamTree
from qfleet.networks.normalizer import first_seen
from qfleet.networks.recurrent import CELLS
from qfleet.replay.items import Sequences, Steps, mixed_priority, to_transitions

_Items = TypeVar("_Items", bound=Batch | Steps)
_OBSERVATIONS = ("s", "s_tm1", "s_t")  # The fields of a batch that hold observations.


class AgentWrapper(Agent[Any]):
    """An agent that passes everything on to another. A subclass overrides what it changes.

    A subclass names in `training_only` the parameters that it adds and a policy does without.
    """

    def __init__(self, agent: Agent[Any]) -> None:
        super().__init__(agent.settings, agent.action_spec)
        self.agent = agent
        self.items = agent.items
        self.least_reward_size = agent.least_reward_size
        self.training_only = (*agent.training_only, *self.training_only)

    def network(self, features: jax.Array, **options: Any) -> Any:
        return self.agent.network(features, **options)

    def values(self, outputs: Any) -> jax.Array:
        return self.agent.values(outputs)

    def scores_at(
        self, outputs: Any, observation: Frames, key: jax.Array | None
    ) -> jax.Array | None:
        return self.agent.scores_at(outputs, observation, key)

    def masked(self, values: jax.Array, observation: Frames) -> jax.Array:
        return self.agent.masked(values, observation)

    def initial_state(self, count: int, key: jax.Array | None) -> Nest:
        return self.agent.initial_state(count, key)

    def act(
        self, online: BoundNetwork, observation: Frames, state: Nest, key: jax.Array | None
    ) -> Choice:
        return self.agent.act(online, observation, state, key)

    @property
    def may_give_extras(self) -> bool:
        return self.agent.may_give_extras

    def loss(
        self,
        online: BoundNetwork,
        target: BoundNetwork,
        batch: Batch,
        key: jax.Array,
        step: jax.Array,
    ) -> LossOutput:
        return _as_loss_output(self.agent.loss_at_step(online, target, batch, key, step))

    def steps(self) -> int:
        return self.agent.steps()

    def optimizers(self) -> Mapping[str, optax.GradientTransformation]:
        return self.agent.optimizers()

    def first_priorities(self, targets: np.ndarray, values: np.ndarray) -> np.ndarray:
        return self.agent.first_priorities(targets, values)

    def observe_batches(self, params: ParamTree, batches: Batches) -> ParamTree:
        return self.agent.observe_batches(params, batches)

    def follow_metrics(self, params: ParamTree, metrics: Metrics) -> ParamTree:
        return self.agent.follow_metrics(params, metrics)

    def after_update(self, params: ParamTree, key: jax.Array, step: jax.Array) -> ParamTree:
        return self.agent.after_update(params, key, step)

    def warning_for_metrics(self, metrics: Mapping[str, float]) -> str | None:
        return self.agent.warning_for_metrics(metrics)


class Checked(AgentWrapper):
    """Names the mistakes in what an agent gives, and masks the actions that are forbidden.

    Every agent has this wrapper. Its checks run only while JAX traces.
    """

    def initial_state(self, count: int, key: jax.Array | None) -> Nest:
        state = super().initial_state(count, key)
        _check_storable(state)
        return state

    def act(
        self, online: BoundNetwork, observation: Frames, state: Nest, key: jax.Array | None
    ) -> Choice:
        choice = super().act(online, observation, state, key)
        if not (isinstance(choice, Choice) and isinstance(choice.values, jax.Array)):
            raise InputError(
                "`act` must give a Choice whose values are one array. A network that gives "
                "several arrays needs its own `values`."
            )
        if self.action_spec.picks_row:
            if choice.values.shape != observation[MASK][:, -1].shape:
                raise InputError("With candidates, a network must be built from `self.layers`.")
        elif choice.values.shape[1:] != self.action_spec.exists.shape:
            raise InputError(
                f"The network gives shape {choice.values.shape[1:]} for each observation, but "
                f"there are {self.action_spec.count} actions."
            )
        if jax.tree.map(jnp.shape, choice.state) != jax.tree.map(jnp.shape, state):
            raise InputError("`act` must give a state shaped like that of `initial_state`.")
        _check_storable((choice.state, choice.extras))
        scores = None if choice.scores is None else self.masked(choice.scores, observation)
        return choice._replace(values=self.masked(choice.values, observation), scores=scores)

    def loss(
        self,
        online: BoundNetwork,
        target: BoundNetwork,
        batch: Batch,
        key: jax.Array,
        step: jax.Array,
    ) -> LossOutput:
        loss, priority, metrics = super().loss(online, target, batch, key, step)
        _check_per_item(loss, priority, len(batch.r_t))
        return LossOutput(loss, priority, dict(metrics))


def _check_storable(nest: Nest) -> None:
    for leaf in jax.tree.leaves(nest):
        if not np.shape(leaf) or str(leaf.dtype).startswith(("key", "uint32")):
            raise InputError(
                "State and extras must be arrays with the batch axis first, and no random keys."
            )


def _as_loss_output(output: object) -> LossOutput:
    if not (isinstance(output, tuple | list) and len(output) in (2, 3)):
        raise InputError(
            "`loss` must return LossOutput(loss, priority), each with one number per item. The "
            "priority is usually the absolute TD error."
        )
    return LossOutput(*output)


def _check_per_item(loss: jax.Array, priority: jax.Array, count: int) -> None:
    if jnp.shape(loss) != (count,) or jnp.shape(priority) != (count,):
        raise InputError(
            f"The loss and priority need one number per item, {(count,)}, not "
            f"{jnp.shape(loss)} and {jnp.shape(priority)}. The learner takes the mean."
        )


class WithNormalizedRewards(AgentWrapper):
    """Shows an agent rewards that are divided by their usual size, and multiplies its values back.

    So what it learns does not depend on the reward's units, and its values leave in those units.
    """

    _STATISTICS = "rewards"

    def act(
        self, online: BoundNetwork, observation: Frames, state: Nest, key: jax.Array | None
    ) -> Choice:
        size = self._size(online)
        observation = _divide_inputs(observation, online.inputs.rewards, size)
        choice = super().act(online, observation, state, key)
        scores = None if choice.scores is None else choice.scores * size
        return choice._replace(values=choice.values * size, scores=scores)

    def loss(
        self,
        online: BoundNetwork,
        target: BoundNetwork,
        batch: Batch,
        key: jax.Array,
        step: jax.Array,
    ) -> LossOutput:
        size = self._size(online)
        batch = _divide_rewards(batch, online.inputs.rewards, size)
        loss, priority, metrics = super().loss(online, target, batch, key, step)
        if "value" in metrics:
            metrics = {**metrics, "value": metrics["value"] * size}
        return LossOutput(loss, priority, metrics)

    def observe_batches(self, params: ParamTree, batches: Batches) -> ParamTree:
        old, rewards = params[self._STATISTICS], batches.r_t / self.settings.reward_scale
        new = updated_size(old, rewards, jnp, self.least_reward_size)
        if not self.settings.learning_rate:
            new = first_seen(old, new)
        return super().observe_batches(params | {self._STATISTICS: new}, batches)

    def _size(self, online: BoundNetwork) -> jax.Array:
        return online.statistics(self._STATISTICS, NOTHING_SEEN)["size"]


def _divide_rewards(batch: _Items, inputs: Container[str], size: jax.Array) -> _Items:
    """The batch with its rewards divided, and also those `inputs` in its observations."""
    changes: dict[str, Any] = {"r_t": batch.r_t / size}
    for name, part in batch._asdict().items():
        if name in _OBSERVATIONS and part is not None:
            changes[name] = _divide_inputs(part, inputs, size)
        elif isinstance(part, Steps):
            changes[name] = _divide_rewards(part, inputs, size)
    return batch._replace(**changes)  # type: ignore[return-value]


def _divide_inputs(observation: Frames, inputs: Container[str], size: jax.Array) -> Frames:
    return {name: x / size if name in inputs else x for name, x in observation.items()}


class InTeam(AgentWrapper):
    """Makes each member of a team an item of its own, so that one network serves them all.

    Outside, arrays that differ by member are [batch, ..., members, ...]. Inside, all are
    [batch * members, ...], and an observation says which member it is.
    """

    def __init__(self, agent: Agent[Any], size: int) -> None:
        super().__init__(agent)
        self._size = size

    def initial_state(self, count: int, key: jax.Array | None) -> Nest:
        return self._by_team(super().initial_state(count * self._size, key))

    def act(
        self, online: BoundNetwork, observation: Frames, state: Nest, key: jax.Array | None
    ) -> Choice:
        observation = self._split_observation(observation, online.inputs.shared_by_team, axis=2)
        return self._by_team(super().act(online, observation, _by_member(state, axis=1), key))

    def loss(
        self,
        online: BoundNetwork,
        target: BoundNetwork,
        batch: Batch,
        key: jax.Array,
        step: jax.Array,
    ) -> LossOutput:
        batch = self._split_batch(batch, online.inputs.shared_by_team)
        loss, priority, metrics = super().loss(online, target, batch, key, step)
        loss, priority = self._by_team((loss, priority))
        return LossOutput(loss.mean(axis=1), priority.mean(axis=1), metrics)

    def _split_observation(self, observation: Frames, shared: Container[str], axis: int) -> Frames:
        """The members are at `axis` of every array but the `shared` ones."""
        split = {}
        for name, x in observation.items():
            split[name] = x.repeat(self._size, axis=0) if name in shared else _by_member(x, axis)
        count, *inner = next(iter(observation.values())).shape[:axis]
        members = jnp.tile(jnp.arange(self._size), count)
        members = jnp.expand_dims(members, tuple(range(1, axis)))
        members = jnp.broadcast_to(members, (count * self._size, *inner))
        if PRESENT in split:  # Unmarked, leaving would seem to lead to a state like any other.
            members = jnp.where(split.pop(PRESENT), members, -1)
        return split | {MEMBER: members}

    def _split_batch(self, batch: _Items, shared: Container[str]) -> _Items:
        axis = batch.r_t.ndim  # The first after those of the batch and of any time.
        changes: dict[str, Any] = {}
        for name, part in batch._asdict().items():
            if part is None:
                continue
            if name in _OBSERVATIONS:
                changes[name] = self._split_observation(part, shared, axis + 1)
            elif name in ("a_tm1", "extras"):
                changes[name] = _by_member(part, axis)
            elif name == "state":
                changes[name] = _by_member(part, axis=1)
            elif name == "steps":
                changes[name] = self._split_batch(part, shared)
            else:  # The team shares its rewards, discounts and flags.
                changes[name] = part.repeat(self._size, axis=0)
        return batch._replace(**changes)  # type: ignore[return-value]

    def _by_team(self, nest: Nest) -> Nest:
        return jax.tree.map(lambda x: x.reshape(-1, self._size, *x.shape[1:]), nest)


def _by_member(nest: Nest, axis: int) -> Nest:
    """Joins the members, which are at `axis`, to the batch."""

    def join(x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x, axis, 1)
        return x.reshape(-1, *x.shape[2:])

    return jax.tree.map(join, nest)


class WithMemory(AgentWrapper):
    """Gives a head a memory, trained on sequences as in R2D2 (Kapturowski et al., 2019).

    The head gets a recurrent cell's output as its features, and each step as a transition.
    """

    def __init__(self, head: Head[Any]) -> None:
        super().__init__(head)
        self.items = "sequences"
        self._head = head

    def initial_state(self, count: int, key: jax.Array | None) -> jax.Array:
        return jnp.zeros((count, CELLS[self.settings.memory].parts * self.settings.memory_size))

    def act(
        self, online: BoundNetwork, observation: Frames, state: jax.Array, key: jax.Array | None
    ) -> Choice:
        one_step = jax.tree.map(lambda x: x[:, None], observation)
        features, state = self.unroll(online, one_step, state)
        outputs = online.run(self.network, features[:, 0])
        return Choice(self.values(outputs), self.scores_at(outputs, observation, key), state)

    def loss(
        self,
        online: BoundNetwork,
        target: BoundNetwork,
        batch: Batch,
        key: jax.Array,
        step: jax.Array,
    ) -> LossOutput:
        assert isinstance(batch, Sequences)
        is_valid = batch.is_valid
        burn_in = batch.s[LAST_REWARD].shape[1] - is_valid.shape[1] - 1  # A rollout has none.
        early = jax.tree.map(lambda x: x[:, :burn_in], batch.s)
        s = jax.tree.map(lambda x: x[:, burn_in:], batch.s)
        # Each network's features travel with the observations, and so are cut as those are.
        remembered = {}
        for name, network in (("online", online), ("target", target)):
            state = self.unroll(network, early, batch.state)[1] if burn_in else batch.state
            remembered[name] = self.unroll(network, s, jax.lax.stop_gradient(state))[0]
        steps = to_transitions(batch, s | remembered, self.settings.n_step, self.steps())
        # A forbidden action's infinite loss would spoil the gradient, even with a weight of 0.
        zeros = jnp.zeros((is_valid.size, *self.action_spec.exists.shape))
        any_allowed = self.masked(zeros, steps.s_tm1).argmax(axis=-1)
        actions = jax.vmap(jnp.where)(is_valid.ravel(), steps.a_tm1, any_allowed)
        output = self._head.loss(
            self._on_features(online, "online"),
            self._on_features(target, "target"),
            steps._replace(a_tm1=actions),
        )
        loss, priority, metrics = _as_loss_output(output)
        _check_per_item(loss, priority, is_valid.size)

        def valid(x: jax.Array) -> jax.Array:
            return jnp.where(is_valid, x.reshape(is_valid.shape), 0)

        means = dict(metrics)
        for name, x in metrics.items():
            if jnp.shape(x) == loss.shape:
                means[name] = valid(x).sum() / is_valid.sum().clip(min=1)
        return LossOutput(
            valid(loss).mean(axis=1), mixed_priority(valid(abs(priority)), is_valid), means
        )

    def unroll(
        self, network: BoundNetwork, s: Frames, state: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The head's features for observations of shape [batch, time, ...], and the last state."""
        settings, leading = self.settings, s[LAST_REWARD].shape[:2]
        action = s[LAST_ACTION][:, :, -1].reshape(*leading, -1)
        reward = learned_reward(
            s[LAST_REWARD][:, :, -1:], settings.reward_clip, settings.reward_scale
        )
        inputs = [
            network.features(s),
            jax.nn.one_hot(action, self.action_spec.exists.shape[-1]),
            jnp.sign(reward) * jnp.log1p(abs(reward)),  # Rewards may be of any size.
        ]
        x = jnp.concatenate([part.reshape(*leading, -1) for part in inputs], axis=-1)
        return network.run(self._core, x, action[..., 0] < 0, state)

    def _core(
        self, x: jax.Array, first: jax.Array, state: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        settings = self.settings
        x = HiddenDense(settings.memory_size, settings, "memory_embedding")(x, None)
        norm = hk.LayerNorm(-1, create_scale=True, create_offset=True, name="memory_norm")
        x = jax.nn.relu(norm(x))
        cell = CELLS[settings.memory](settings.memory_size)
        recalled, state = cell(x.swapaxes(0, 1), first.T, state)
        return jnp.concatenate([x, recalled.swapaxes(0, 1)], axis=-1), state

    def _on_features(self, network: BoundNetwork, name: str) -> Apply[Any]:
        """The head's network, on the features that an observation holds under `name`."""

        def apply(observation: Frames, /, **options: Any) -> Any:
            if name not in observation:
                raise InputError(
                    "With memory, a head can only evaluate the observations of its batch."
                )
            *leading, size = observation[name].shape
            outputs = network.run(self.network, observation[name].reshape(-1, size), **options)
            return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), outputs)

        return apply
