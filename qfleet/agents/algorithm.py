"""An algorithm: a torso and an agent. It serves actors, learner and saved policies."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from qfleet.actors.carry import Inputs
from qfleet.actors.forward import Choice
from qfleet.agents import teams
from qfleet.agents.agent import Agent
from qfleet.agents.bound import BoundNetwork
from qfleet.agents.nests import as_vectors, from_vectors
from qfleet.agents.novelty import WithNovelty
from qfleet.envs.spec import GAMMA, LAST_ACTION, LAST_REWARD, STATE, VISITED, Spec
from qfleet.errors import InputError
from qfleet.learners.update import PRIORITY_FLOOR, LossOutput
from qfleet.losses.reward_size import NOTHING_SEEN, updated_size
from qfleet.messages import Params
from qfleet.networks import normalizer
from qfleet.networks.network import Network
from qfleet.replay.sequences import Sequences


@dataclasses.dataclass(frozen=True)
class Algorithm:
    spec: Spec
    torso: Network  # Takes flat observations of shape [batch, frame stack, ...].
    agent: Agent
    frame_stack: int = 1
    normalize: normalizer.Mode = False
    discounts: tuple[float, ...] = ()
    normalize_images: bool = False
    normalize_rewards: bool = False  # The agent sees them so; values leave in their own units.
    has_replay: bool = True
    is_greedy: bool = False  # It is never given a key, so it has no state that only explores.

    @property
    def may_convolve(self) -> bool:
        forward = jax.make_jaxpr(lambda params: self.choose(params, None, self.example()))
        return "conv_general_dilated" in str(forward(self.param_shapes()))

    @property
    def optimizers(self) -> Mapping[str, optax.GradientTransformation]:
        return self.agent.optimizers()

    @property
    def trace_decay(self) -> float:
        return self.agent.settings.trace_decay

    @property
    def least_reward_size(self) -> float:
        return self.agent._least_reward_size

    @property
    def state_shape(self) -> tuple[int, ...] | None:
        return self._vector_shape(self._state_like)

    @property
    def extras_shape(self) -> tuple[int, ...] | None:
        return self._vector_shape(self._extras_like)

    @property
    def last_action_shape(self) -> tuple[int, ...] | None:
        return self.state_shape and self.spec.choices[:-1]

    @functools.cached_property
    def inputs(self) -> Inputs:
        return Inputs.of(self.agent.settings, self.spec, self.frame_stack, self.state_shape)

    def arrays(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The dtype and shape of each array in an observation, as an actor sees it."""
        added: dict[str, Any] = {GAMMA: ("float32", ())} if self.discounts else {}
        if self.state_shape:
            added |= {LAST_ACTION: ("int32", self.spec.choices[:-1]), LAST_REWARD: ("float32", ())}
        if isinstance(self.agent, WithNovelty):
            added[VISITED] = ("int32", ())
        return self.spec.arrays() | added

    def example(self) -> dict[str, Any]:
        """A batch of one observation, with any state."""
        arrays = self.arrays().items()
        zeros = {
            name: jnp.zeros((1, self.frame_stack, *shape), kind) for name, (kind, shape) in arrays
        }
        return zeros | ({STATE: jnp.zeros((1, *self.state_shape))} if self.state_shape else {})

    def param_shapes(self) -> Params:
        """Only traces, so it claims no device. A network of the wrong shape is refused here."""
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    def init(self, key: jax.Array) -> Params:
        return self._first_pass(key)[0]

    def observe(self, params: Params, batches: Any) -> Params:
        settings = self.agent.settings
        updated = {"normalizer": normalizer.update_statistics(params["normalizer"], batches[0])}
        if self.normalize_rewards:
            rewards = batches.r_t / settings.reward_scale
            updated["rewards"] = updated_size(
                params["rewards"], rewards, jnp, self.least_reward_size
            )
        if not settings.learning_rate:  # A policy that cannot follow them must keep its statistics.
            updated = jax.tree.map(
                _first_seen,
                {name: params[name] for name in updated},
                updated,
                is_leaf=lambda x: "count" in x,
            )
        return self.agent._observe(params | updated, batches)

    def decaying(self, params: Params) -> Params:
        weights = jax.tree.map(lambda x: x.ndim > 1, params)
        return weights | {"normalizer": jax.tree.map(lambda _: False, params["normalizer"])}

    def choose(self, params: Params, key: jax.Array | None, observation: Any) -> Choice:
        keys: Any = itertools.repeat(None)
        if key is not None:
            *first, key = jax.random.split(key, 3)
            keys = itertools.chain(first, _keys(key, group=1))
        network = BoundNetwork(self, params, keys)
        if self.normalize_rewards:
            size = params["rewards"]["size"]
            choice = self._act(network, _with_last_reward_over(size, observation), key)
            choice = choice._replace(values=choice.values * size)
        else:
            choice = self._act(network, observation, key)
        choice = choice._replace(state=as_vectors(choice.state), extras=as_vectors(choice.extras))
        return teams.by_team(choice, len(self.spec.agents)) if self.spec.agents else choice

    def first_priorities(self, targets: np.ndarray, values: np.ndarray) -> np.ndarray:
        # If the network has diverged, it is for the learner to say so.
        priorities = self.agent.first_priorities(targets, values)
        return np.nan_to_num(priorities, nan=0.0, posinf=0.0) + PRIORITY_FLOOR

    def loss(self, params: Params, target: Params, batch: Any, key: Any, step: Any) -> LossOutput:
        keys, dtype = _keys(key), self.agent.settings.compute_dtype
        # Statistics are not learned, so the target has no reason to lag behind them.
        target = BoundNetwork(
            self, target | {"normalizer": params["normalizer"]}, keys, dtype, True
        )
        if self.normalize_rewards:
            reward_size = jax.lax.stop_gradient(params["rewards"]["size"])
            batch = _with_rewards_over(reward_size, batch)
        if size := len(self.spec.agents):
            batch = teams.split_batch(batch, size)
        if self.extras_shape:
            batch = batch._replace(extras=from_vectors(batch.extras, self._extras_like))
        if self.state_shape and isinstance(batch, Sequences):
            batch = batch._replace(state=from_vectors(batch.state, self._state_like))
        loss, priority, metrics = self.agent.loss(
            BoundNetwork(self, params, keys, dtype), target, batch, _fork(key, 1), step
        )
        if not jnp.shape(loss) == jnp.shape(priority) == batch.r_t.shape[:1]:
            raise InputError(
                f"The loss and priority need one number per item, {batch.r_t.shape[:1]}, not "
                f"{jnp.shape(loss)} and {jnp.shape(priority)}. The learner takes the mean."
            )
        if size:
            loss, priority = (x.mean(axis=1) for x in teams.by_team((loss, priority), size))
        if self.normalize_rewards and "value" in metrics:
            metrics = {**metrics, "value": metrics["value"] * reward_size}
        return LossOutput(loss, priority, dict(metrics))

    def after_update(
        self, params: Params, metrics: Mapping[str, Any], key: jax.Array, step: jax.Array
    ) -> Params:
        params = self.agent._after_loss(params, metrics)
        return self.agent.after_update(params, _fork(key, 2), step)

    @functools.cached_property
    def _state_like(self) -> Any:
        return jax.eval_shape(
            lambda: self.agent.initial_state(1, None if self.is_greedy else jax.random.key(0))
        )

    @functools.cached_property
    def _extras_like(self) -> Any:
        if type(self.agent).act is Agent.act:  # It gives none, and tracing takes time.
            return None
        extras = jax.eval_shape(lambda: self._first_pass(jax.random.key(0))[1].extras)
        return jax.tree.map(lambda x: x.update(shape=(1, *x.shape[1:])), extras)

    def _vector_shape(self, like: Any) -> tuple[int, ...] | None:
        size, team = sum(x.size for x in jax.tree.leaves(like)), len(self.spec.agents)
        return (*[team] * bool(team), size) if size else None

    def _first_pass(self, key: jax.Array) -> tuple[Params, Choice]:
        statistics = normalizer.initial_statistics(self.spec, self.normalize, self.normalize_images)
        params = {"normalizer": statistics, "head": {}}
        if self.normalize_rewards:
            params["rewards"] = jax.tree.map(jnp.asarray, NOTHING_SEEN)
        keys = itertools.chain(jax.random.split(key), _keys(key, group=1))
        return params, self._act(
            BoundNetwork(self, params, keys, _initializes=True), self.example(), key
        )

    def _act(self, online: BoundNetwork, observation: Any, key: Any) -> Choice:
        observation, state = dict(observation), None
        vectors = observation.pop(STATE, None)
        if size := len(self.spec.agents):
            observation = teams.split_observation(observation, size)
        if vectors is not None:
            vectors = vectors.reshape(-1, vectors.shape[-1])
            first = as_vectors(self.agent.initial_state(len(vectors), _fork(key, 1)))
            if first is not None:
                begins = observation[LAST_ACTION][:, -1].reshape(len(vectors), -1)[:, :1] < 0
                state = from_vectors(jnp.where(begins, first, vectors), self._state_like)
        choice = self.agent.act(online, observation, state, key)
        if not (isinstance(choice, Choice) and isinstance(choice.values, jax.Array)):
            raise InputError(
                "`act` must give a Choice whose values are one array. A network that gives "
                "several arrays needs its own `values`."
            )
        if choice.values.shape[1:] != self.spec.actions.exists.shape:
            raise InputError(
                f"The network gives shape {choice.values.shape[1:]} for each observation, but "
                f"there are {self.spec.actions.count} actions."
            )
        if jax.tree.map(jnp.shape, choice.state) != jax.tree.map(jnp.shape, state):
            raise InputError("`act` must give a state shaped like that of `initial_state`.")
        values, scores = jax.tree.map(lambda x: self.agent.masked(x, observation), choice[:2])
        return choice._replace(values=values, scores=scores)


def _first_seen(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return {name: jnp.where(old["count"] > 0, old[name], x) for name, x in new.items()}


def _with_rewards_over(size: jax.Array, batch: Any) -> Any:
    """Takes `Transitions`, `Steps` or `Sequences`."""
    parts = {name: x for name, x in batch._asdict().items() if x is not None}
    changes = {
        n: _with_last_reward_over(size, parts[n]) for n in parts.keys() & {"s", "s_tm1", "s_t"}
    }
    if "steps" in parts:
        changes["steps"] = _with_rewards_over(size, batch.steps)
    return batch._replace(r_t=batch.r_t / size, **changes)


def _with_last_reward_over(size: jax.Array, observation: Any) -> Any:
    return {name: x / size if name == LAST_REWARD else x for name, x in observation.items()}


def _keys(key: jax.Array, group: int = 0) -> Iterator[jax.Array]:
    """Split several at a time: on a CPU each split costs as much as a small layer."""
    for number in itertools.count(group):
        for pair in jax.random.split(jax.random.fold_in(key, number) if number else key, (5, 2)):
            yield from pair


def _fork(key: Any, number: int) -> Any:
    """A key that `_keys` never reaches."""
    return None if key is None else jax.random.fold_in(key, 2**30 + number)
