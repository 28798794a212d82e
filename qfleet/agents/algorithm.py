"""`Algorithm`, a torso and an agent as pure functions, which actors, learner and policies hold."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

from qfleet.actors.carry import LAST_ACTION, STATE, Inputs
from qfleet.actors.forward import Choice
from qfleet.agents.base import Agent
from qfleet.envs.ragged import with_length
from qfleet.envs.spec import DECIDER, Spec
from qfleet.envs.table_columns import column_features
from qfleet.errors import InputError, notify
from qfleet.learners.update import PRIORITY_FLOOR, Batch, Batches, LossOutput, Metrics
from qfleet.networks import normalizer
from qfleet.networks.network import (
    HEAD_LAYERS,
    TORSO_LAYERS,
    Frames,
    Nest,
    Network,
    ParamTree,
    computing_in,
)
from qfleet.networks.rows import RowFeatures
from qfleet.replay.items import Sequences

# In a team's observations: an item's place in the team, or -1 once that agent has left.
MEMBER = "member"

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """Gives an agent its networks and random keys, and keeps the statistics of observations.

    An agent's state and extras are nests to the agent. They are flattened here, so that everything
    else carries one array of float32 for each, and the state is cleared at an episode's start.
    """

    spec: Spec
    torso: Network  # Takes flat observations of shape [batch, frame stack, ...].
    agent: Agent[Any]  # With its wrappers.
    frame_stack: int = 1
    normalize: normalizer.Mode = False
    normalize_images: bool = False
    has_replay: bool = True
    is_greedy: bool = False  # It is never given a key, so it has no state that only explores.

    # Shapes.

    @functools.cached_property
    def inputs(self) -> Inputs:
        """What the agent is shown beside the environment's observations."""
        return Inputs.of(self.agent.settings, self.spec, self.frame_stack, self.state_shape)

    @property
    def state_shape(self) -> tuple[int, ...] | None:
        """The shape of one environment's state, or None if there is no state."""
        return self._vector_shape(self._state_like)

    @property
    def extras_shape(self) -> tuple[int, ...] | None:
        """The shape of one step's extras, or None if `act` gives none."""
        return self._vector_shape(self._extras_like)

    @property
    def discounts(self) -> tuple[float, ...]:
        return self.agent.settings.discounts

    @property
    def learns_from_sequences(self) -> bool:
        """Whether the loss takes `Sequences`, from replay or from rollouts."""
        return self.agent.items == "sequences"

    def arrays(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The dtype and shape of each array in an observation, as an actor sees it."""
        return self.spec.arrays() | self.inputs.arrays()

    def example(self) -> Frames:
        """A batch of one observation, with any state."""
        zeros = {}
        for name, (dtype, shape) in self.arrays().items():
            zeros[name] = jnp.zeros((1, self.frame_stack, *with_length(shape)), dtype)
        if self.state_shape:
            zeros[STATE] = jnp.zeros((1, *self.state_shape))
        return zeros

    def param_shapes(self) -> ParamTree:
        """The shape and dtype of each parameter. A network of the wrong shape is refused here.

        It only traces, so it claims no device. It traces once, so do not change the result.
        """
        return self._param_shapes

    @functools.cached_property
    def _param_shapes(self) -> ParamTree:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    def policy_shapes(self) -> ParamTree:
        """As `param_shapes`, less the parameters that only training uses."""
        shapes = self.param_shapes()
        return {name: shapes[name] for name in shapes if name not in self.agent.training_only}

    # Acting.

    @property
    def least_reward_size(self) -> float:
        return self.agent.least_reward_size

    def choose(self, params: ParamTree, key: jax.Array | None, observation: Frames) -> Choice:
        """What the agent makes of a batch of observations. Without a key there is no noise."""
        keys: Iterator[jax.Array | None] = itertools.repeat(None)
        if key is not None:
            torso_key, head_key, key = jax.random.split(key, 3)
            keys = itertools.chain([torso_key, head_key], _keys(key, group=1))
        choice = self._act(BoundNetwork(self, params, keys), observation, key)
        return choice._replace(
            state=self._as_vectors(choice.state), extras=self._as_vectors(choice.extras)
        )

    def first_priorities(self, targets: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The priorities of new items, from an actor's n-step targets."""
        priorities = self.agent.first_priorities(targets, values)
        # If the network has diverged, it is for the learner to say so.
        return np.nan_to_num(priorities, nan=0.0, posinf=0.0) + PRIORITY_FLOOR

    # Learning, as `Objective` describes it.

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

    def init(self, key: jax.Array) -> ParamTree:
        return self._first_pass(key)[0]

    def decaying(self, params: ParamTree) -> ParamTree:
        weights = jax.tree.map(lambda x: x.ndim > 1, params)
        return weights | {"normalizer": jax.tree.map(lambda _: False, params["normalizer"])}

    def observe(self, params: ParamTree, batches: Batches) -> ParamTree:
        old = params["normalizer"]
        observations = batches.s if isinstance(batches, Sequences) else batches.s_tm1
        new = normalizer.update_statistics(old, observations, self.spec.lists)
        if not self.agent.settings.learning_rate:
            new = {name: normalizer.first_seen(old[name], new[name]) for name in new}
        return self.agent.observe_batches(params | {"normalizer": new}, batches)

    def loss(
        self, params: ParamTree, target: ParamTree, batch: Batch, key: jax.Array, step: jax.Array
    ) -> LossOutput:
        keys, dtype = _keys(key), self.agent.settings.compute_dtype
        # Statistics are not learned, so the target has no reason to lag behind them.
        target = target | {"normalizer": params["normalizer"]}
        if self.extras_shape:
            batch = batch._replace(extras=_from_vectors(batch.extras, self._extras_like))
        if self.state_shape and isinstance(batch, Sequences):
            batch = batch._replace(state=_from_vectors(batch.state, self._state_like))
        return self.agent.loss_at_step(
            BoundNetwork(self, params, keys, dtype),
            BoundNetwork(self, target, keys, dtype, _is_target=True),
            batch,
            _fork(key, 1),
            step,
        )

    def after_update(
        self, params: ParamTree, metrics: Metrics, key: jax.Array, step: jax.Array
    ) -> ParamTree:
        params = self.agent.follow_metrics(params, metrics)
        return self.agent.after_update(params, _fork(key, 2), step)

    def _first_pass(self, key: jax.Array) -> tuple[ParamTree, Choice]:
        """Acts once, which makes the parameters."""
        statistics = normalizer.initial_statistics(self.spec, self.normalize, self.normalize_images)
        params = {"normalizer": statistics, "head": {}}
        keys = itertools.chain(jax.random.split(key), _keys(key, group=1))
        online = BoundNetwork(self, params, keys, initializes=True)
        return params, self._act(online, self.example(), key)

    def _act(self, online: "BoundNetwork", observation: Frames, key: jax.Array | None) -> Choice:
        observation, state = dict(observation), None
        vectors = observation.pop(STATE, None)
        if vectors is not None:
            state_key = None if key is None else _fork(key, 1)
            first = self._as_vectors(self.agent.initial_state(len(vectors), state_key))
            if first is not None:
                last_action = observation[LAST_ACTION][:, -1].reshape(*vectors.shape[:-1], -1)
                begins = last_action[..., :1] < 0
                state = _from_vectors(jnp.where(begins, first, vectors), self._state_like)
        return self.agent.act(online, observation, state, key)

    # State and extras as vectors. In a team, each member has its own.

    @property
    def _team_shape(self) -> tuple[int, ...]:
        return (len(self.spec.agents),) if self.spec.agents else ()

    @functools.cached_property
    def _state_like(self) -> Nest:
        return self._shapes_of_one(
            lambda: self.agent.initial_state(1, None if self.is_greedy else jax.random.key(0))
        )

    @functools.cached_property
    def _extras_like(self) -> Nest:
        if not self.agent.may_give_extras:  # Tracing takes time.
            return None
        return self._shapes_of_one(lambda: self._first_pass(jax.random.key(0))[1].extras)

    def _shapes_of_one(self, make: Callable[[], Nest]) -> Nest:
        """The shapes and dtypes of what `make` gives, less the axes of the batch and the team."""
        leading = 1 + len(self._team_shape)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[leading:], x.dtype), jax.eval_shape(make)
        )

    def _vector_shape(self, like: Nest) -> tuple[int, ...] | None:
        size = sum(math.prod(x.shape) for x in jax.tree.leaves(like))
        return (*self._team_shape, size) if size else None

    def _as_vectors(self, nest: Nest) -> jax.Array | None:
        leaves = jax.tree.leaves(nest)
        parts = [x.reshape(len(x), *self._team_shape, -1).astype(jnp.float32) for x in leaves]
        return jnp.concatenate(parts, axis=-1) if parts else None


@dataclasses.dataclass(frozen=True)
class BoundNetwork:
    """The network under one set of parameters: an agent's `online` or `target`.

    Observations may have several leading axes, and the results then have them too.
    """

    _algorithm: Algorithm
    _params: ParamTree
    _keys: Iterator[jax.Array | None]
    _dtype: str = "float32"
    _is_target: bool = False  # It passes no gradient on, not even to an option.
    _name: str | None = None  # Of a separate network.
    initializes: bool = False  # This is the first pass, which adds the parameters that are missing.

    def __call__(self, observation: Frames, /, **options: Any) -> Any:
        """The outputs of the agent's `network`, which is given the keywords."""
        top = self._algorithm.agent.network
        return self._batched(lambda x: self.run(top, self._features(x), **options), observation)

    @property
    def inputs(self) -> Inputs:
        """What the observations hold beside the environment's own arrays."""
        return self._algorithm.inputs

    def features(self, observation: Frames) -> jax.Array:
        """What the torso makes of the observations."""
        return self._batched(self._features, observation)

    def separate(self, name: str) -> "BoundNetwork":
        """Another network, whose torso and modules have their own parameters in `params[name]`."""
        if self.initializes:
            self._params.setdefault(name, {"head": {}})
        return dataclasses.replace(self, _name=name)

    def statistics(self, name: str, initial: Nest) -> Nest:
        """`params[name]`: arrays that begin as `initial`, and that only `observe_batches` moves."""
        if self.initializes:
            self._params.setdefault(name, jax.tree.map(jnp.asarray, initial))
        return jax.lax.stop_gradient(self._params[name])

    def run(self, function: Callable[..., _Result], /, *arguments: Any, **options: Any) -> _Result:
        """Calls a Haiku function with these parameters."""
        pure, key = hk.transform(function), next(self._keys)
        if self.initializes:
            self._own["head"] = {**pure.init(key, *arguments, **options), **self._own["head"]}
        with computing_in(self._dtype, HEAD_LAYERS):
            outputs = pure.apply(self._own["head"], key, *arguments, **options)
        return jax.lax.stop_gradient(outputs) if self._is_target else outputs

    @property
    def _own(self) -> ParamTree:
        return self._params[self._name] if self._name else self._params

    def _batched(self, function: Callable[[Frames], _Result], observation: Frames) -> _Result:
        """Calls `function` with the leading axes joined into one."""
        field = self._algorithm.spec.fields[0]
        leading = observation[field.name].shape[: -1 - len(field.shape)]
        if len(leading) == 1:
            return function(observation)
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(leading) :]), observation)
        return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), function(flat))

    def _features(self, observation: Frames) -> Any:
        algorithm, key = self._algorithm, next(self._keys)
        spec, name = algorithm.spec, algorithm.spec.fields[0].name
        observation = normalizer.normalize(self._params["normalizer"], observation, spec.lists)
        if spec.columns:
            standardizes = bool(algorithm.normalize)
            observation[name] = column_features(spec.columns, observation[name], jnp, standardizes)
        if self.initializes and "torso" not in self._own:
            self._own["torso"] = algorithm.torso.init(key, observation)
        with computing_in(self._dtype, TORSO_LAYERS):
            features = algorithm.torso.apply(self._own["torso"], key, observation)
        if isinstance(features, RowFeatures):
            labelled = self._labelled(features.context, observation)
            return dataclasses.replace(features, context=labelled)
        if getattr(features, "shape", ())[:1] != (len(observation[name]),):
            raise InputError("The network must return one array, with the batch axis first.")
        return self._labelled(features, observation)

    def _labelled(self, features: jax.Array, observation: Frames) -> jax.Array:
        algorithm, spec, count = self._algorithm, self._algorithm.spec, len(features)
        labels = []  # Which agent of a team this is, and what the inputs add.
        if spec.agents:
            labels.append(observation[MEMBER][:, -1:] == np.arange(len(spec.agents)))
        if spec.deciders:
            labels.append(observation[DECIDER][:, -1:] == np.arange(len(spec.deciders)))
        labels += algorithm.inputs.features(observation)
        if not labels:
            return features
        parts = [features.reshape(count, -1), *(x.astype(features.dtype) for x in labels)]
        return jnp.concatenate(parts, axis=-1)


class AgentWarning:
    """Shows an agent the learner's metrics, and tells the user the first warning that it gives."""

    def __init__(self, agent: Agent[Any]) -> None:
        self._agent = agent
        self._has_warned = False

    def check(self, metrics: Mapping[str, float]) -> None:
        if self._has_warned:
            return
        if warning := self._agent.warning_for_metrics(metrics):
            self._has_warned = True
            notify(warning)


def _from_vectors(vectors: jax.Array, like: Nest) -> Nest:
    """The nest that was flattened into the last axis. `like` has the shapes of one vector's."""
    leaves, structure = jax.tree.flatten(like)
    ends = np.cumsum([math.prod(leaf.shape) for leaf in leaves])
    arrays = []
    for part, leaf in zip(jnp.split(vectors, ends[:-1], axis=-1), leaves, strict=True):
        arrays.append(part.reshape((*vectors.shape[:-1], *leaf.shape)).astype(leaf.dtype))
    return jax.tree.unflatten(structure, arrays)


def _keys(key: jax.Array, group: int = 0) -> Iterator[jax.Array]:
    """Endless keys. They are split ten at a time: on a CPU a split costs as much as a layer."""
    for number in itertools.count(group):
        for pair in jax.random.split(jax.random.fold_in(key, number) if number else key, (5, 2)):
            yield from pair


def _fork(key: jax.Array, number: int) -> jax.Array:
    """A key that `_keys` never reaches."""
    return jax.random.fold_in(key, 2**30 + number)
