"""The network bound to one set of parameters: an agent's `online` and `target`."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from qfleet.agents import teams
from qfleet.envs.columns import column_features
from qfleet.envs.spec import GAMMA
from qfleet.errors import InputError
from qfleet.messages import Params
from qfleet.networks import normalizer, precision


@dataclasses.dataclass(frozen=True)
class BoundNetwork:
    """Observations may have several leading axes, and the results then have them too."""

    _algorithm: Any
    _params: Params
    _keys: Iterator[Any]
    _dtype: str = "float32"
    _is_target: bool = False  # It passes no gradient on, not even to an option.
    _initializes: bool = False  # Each pass adds the parameters that are missing.
    _name: str | None = None  # Of a separate network.

    def __call__(self, observation: Any, **options: Any) -> Any:
        top = self._algorithm.agent.network
        return self._batched(lambda x: self.run(top, self._features(x), **options), observation)

    def features(self, observation: Any) -> jax.Array:
        """What the torso makes of the observations."""
        return self._batched(self._features, observation)

    def separate(self, name: str) -> "BoundNetwork":
        """Another network, whose torso and modules have their own parameters in `params[name]`."""
        if self._initializes:
            self._params.setdefault(name, {"head": {}})
        return dataclasses.replace(self, _name=name)

    def run(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Calls a Haiku function with these parameters."""
        pure, key = hk.transform(function), next(self._keys)
        if self._initializes:
            self._own["head"] = {**pure.init(key, *arguments, **options), **self._own["head"]}
        with precision.computing_in(self._dtype, precision.HEAD_LAYERS):
            outputs = pure.apply(self._own["head"], key, *arguments, **options)
        return jax.lax.stop_gradient(outputs) if self._is_target else outputs

    @property
    def _own(self) -> Params:
        return self._params[self._name] if self._name else self._params

    def _batched(self, function: Callable[[Any], Any], observation: Any) -> Any:
        field = self._algorithm.spec.fields[0]
        leading = observation[field.name].shape[: -1 - len(field.shape)]
        if len(leading) == 1:
            return function(observation)
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(leading) :]), observation)
        return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), function(flat))

    def _features(self, observation: Any) -> jax.Array:
        algorithm, key = self._algorithm, next(self._keys)
        observation = normalizer.normalize(self._params["normalizer"], observation)
        if columns := algorithm.spec.columns:
            name, standardizes = algorithm.spec.fields[0].name, bool(algorithm.normalize)
            observation[name] = column_features(columns, observation[name], jnp, standardizes)
        if self._initializes and "torso" not in self._own:
            self._own["torso"] = algorithm.torso.init(key, observation)
        with precision.computing_in(self._dtype, precision.TORSO_LAYERS):
            features = algorithm.torso.apply(self._own["torso"], key, observation)
        count = len(observation[algorithm.spec.fields[0].name])
        if getattr(features, "shape", ())[:1] != (count,):
            raise InputError("The network must return one array, with the batch axis first.")
        labels = []  # Which agent of a team this is, and which discount it has.
        if agents := algorithm.spec.agents:
            labels.append(observation[teams.MEMBER][:, -1:] == np.arange(len(agents)))
        if discounts := algorithm.discounts:
            # Only actors give one, so evaluation and saved policies look furthest ahead.
            gamma = observation.get(GAMMA, np.full((count, 1), max(discounts), "f4"))
            labels.append(gamma[:, -1:] == np.array(discounts, np.float32))
        if not labels:
            return features
        parts = [features.reshape(count, -1), *(x.astype(features.dtype) for x in labels)]
        return jnp.concatenate(parts, axis=-1)
