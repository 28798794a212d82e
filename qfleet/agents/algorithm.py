"""An algorithm: a torso and a head. It serves actors, learner and saved policies."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

from qfleet.actors.forward import Choice
from qfleet.agents import teams
from qfleet.agents.head import Head
from qfleet.envs.spec import GAMMA, Spec
from qfleet.errors import InputError
from qfleet.learners.update import PRIORITY_FLOOR, LossOutput, Transitions
from qfleet.messages import Params
from qfleet.networks import normalizer, precision
from qfleet.networks.network import Network


@dataclasses.dataclass(frozen=True)
class Algorithm:
    spec: Spec
    torso: Network  # Takes flat observations of shape [batch, frame stack, ...].
    head: Head
    frame_stack: int = 1
    normalize: bool = False
    discounts: tuple[float, ...] = ()
    normalize_images: bool = False

    @property
    def may_convolve(self) -> bool:
        forward = jax.make_jaxpr(lambda params: self._outputs(params, _two_keys(), self._example()))
        return "conv_general_dilated" in str(forward(self.param_shapes()))

    @property
    def optimizers(self) -> Mapping[str, optax.GradientTransformation]:
        return self.head.optimizers()

    def param_shapes(self) -> Params:
        """Only traces, so it claims no device."""
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    def check(self) -> None:
        """Traces acting, so that a network of the wrong shape is refused before anything starts."""
        jax.eval_shape(self.choose, self.param_shapes(), None, self._zeros(self.spec.arrays()))

    def init(self, key: jax.Array) -> Params:
        torso_key, top_key = jax.random.split(key)
        torso = self.torso.init(torso_key, self._example())
        features = self.torso.apply(torso, torso_key, self._example())
        if not isinstance(features, jax.Array) or features.shape[:1] != (1,):
            raise InputError("The network must return one array, with the batch axis first.")
        statistics = normalizer.initial_statistics(self.spec, self.normalize, self.normalize_images)
        head = self._top.init(top_key, self._with_labels(features, self._example()))
        return {"normalizer": statistics, "torso": torso, "head": head}

    def observe(self, params: Params, observations: Any) -> Params:
        statistics = normalizer.update_statistics(params["normalizer"], observations)
        return params | {"normalizer": statistics}

    def decaying(self, params: Params) -> Params:
        weights = jax.tree.map(lambda x: x.ndim > 1, params)
        return weights | {"normalizer": jax.tree.map(lambda _: False, params["normalizer"])}

    def choose(self, params: Params, key: jax.Array | None, observation: Any) -> Choice:
        if size := len(self.spec.agents):
            observation = teams.split_observation(observation, size)
        *keys, sampling_key = (None,) * 3 if key is None else jax.random.split(key, 3)
        outputs = self._outputs(params, keys, observation)
        choice = Choice(self.head.values(outputs), self.head.scores(outputs, sampling_key))
        if not isinstance(choice.values, jax.Array):
            raise InputError("A head whose network gives several arrays needs its own `values`.")
        if choice.values.shape[1:] != self.spec.actions.exists.shape:
            raise InputError(
                f"The network gives shape {choice.values.shape[1:]} for each observation, but "
                f"there are {self.spec.actions.count} actions."
            )
        choice = jax.tree.map(lambda x: self.head.masked(x, observation), choice)
        return teams.by_team(choice, size) if size else choice

    def first_priorities(self, targets: np.ndarray, values: np.ndarray) -> np.ndarray:
        # If the network has diverged, it is for the learner to say so.
        priorities = self.head.first_priorities(targets, values)
        return np.nan_to_num(priorities, nan=0.0, posinf=0.0) + PRIORITY_FLOOR

    def loss(
        self, params: Params, target_params: Params, batch: Transitions, key: jax.Array
    ) -> LossOutput:
        keys, dtype = _pairs_of_keys(key), self.head.settings.compute_dtype
        # Statistics are not learned, so the target has no reason to lag behind them.
        target_params = target_params | {"normalizer": params["normalizer"]}

        def online(observation: Any, **options: Any) -> Any:
            return self._outputs(params, next(keys), observation, dtype, **options)

        def target(observation: Any, **options: Any) -> Any:
            outputs = self._outputs(target_params, next(keys), observation, dtype, **options)
            return jax.lax.stop_gradient(outputs)

        if size := len(self.spec.agents):
            batch = teams.split_batch(batch, size)
        loss, priority, metrics = self.head.loss(online, target, batch)
        if not jnp.shape(loss) == jnp.shape(priority) == batch.r_t.shape:
            raise InputError(
                f"A head's loss and priority need one number per item, {batch.r_t.shape}, not "
                f"{jnp.shape(loss)} and {jnp.shape(priority)}. The learner takes the mean."
            )
        if size:
            loss, priority = (x.mean(axis=1) for x in teams.by_team((loss, priority), size))
        return LossOutput(loss, priority, dict(metrics))

    @functools.cached_property
    def _top(self) -> hk.Transformed:
        return hk.transform(self.head.network)

    def _outputs(
        self, params: Params, keys: Any, observation: Any, dtype: str = "float32", /, **options: Any
    ) -> Any:
        """Observations may have several leading axes, and the outputs then have them too."""
        field = self.spec.fields[0]
        leading = observation[field.name].shape[: -1 - len(field.shape)]
        if len(leading) > 1:
            flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(leading) :]), observation)
            outputs = self._outputs(params, keys, flat, dtype, **options)
            return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), outputs)
        torso_key, top_key = keys
        observation = normalizer.normalize(params["normalizer"], observation)
        with precision.computing_in(dtype, precision.TORSO_LAYERS):
            features = self.torso.apply(params["torso"], torso_key, observation)
        features = self._with_labels(features, observation)
        with precision.computing_in(dtype, precision.HEAD_LAYERS):
            return self._top.apply(params["head"], top_key, features, **options)

    def _with_labels(self, features: jax.Array, observation: Any) -> jax.Array:
        """Tells the head which agent of a team this is, and which discount it has."""
        labels = []
        if self.spec.agents:
            labels.append(observation[teams.MEMBER][:, -1:] == np.arange(len(self.spec.agents)))
        if self.discounts:
            # Only actors give one, so evaluation and saved policies look furthest ahead.
            gamma = observation.get(GAMMA, np.full((len(features), 1), max(self.discounts), "f4"))
            labels.append(gamma[:, -1:] == np.array(self.discounts, np.float32))
        if not labels:
            return features
        parts = [features.reshape(len(features), -1), *(x.astype(features.dtype) for x in labels)]
        return jnp.concatenate(parts, axis=-1)

    def _example(self) -> dict[str, jax.Array]:
        arrays = self.spec.member.arrays() | {teams.MEMBER: ("int32", ())}
        return jax.tree.map(jnp.asarray, self._zeros(arrays))

    def _zeros(self, arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return {
            name: np.zeros((1, self.frame_stack, *shape), dtype)
            for name, (dtype, shape) in arrays.items()
        }


def _two_keys() -> jax.Array:
    return jax.random.split(jax.random.key(0))


def _pairs_of_keys(key: jax.Array) -> Iterator[jax.Array]:
    """Split several at a time: on a CPU each split costs as much as a small layer."""
    for group in itertools.count():
        yield from jax.random.split(jax.random.fold_in(key, group) if group else key, (5, 2))
