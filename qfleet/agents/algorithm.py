"""An algorithm: a torso, a head and a loss. It serves actors, learner and saved policies."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qfleet.agents.heads import Head
from qfleet.envs.spec import MASK, Spec
from qfleet.errors import InputError
from qfleet.learners.update import PRIORITY_FLOOR, LossOutput, Transitions
from qfleet.messages import Params
from qfleet.networks import normalizer
from qfleet.networks.network import Network


@dataclasses.dataclass(frozen=True)
class Algorithm:
    spec: Spec
    torso: Network  # Takes flat observations of shape [batch, frame stack, ...].
    top: Network  # Takes the torso's features, and gives the head's outputs.
    head: Head
    double: bool
    frame_stack: int = 1
    normalize: bool = False

    @property
    def may_convolve(self) -> bool:
        params = self.param_shapes()["torso"]
        forward = jax.make_jaxpr(lambda p: self.torso.apply(p, jax.random.key(0), self._example()))
        return "conv_general_dilated" in str(forward(params))

    def param_shapes(self) -> Params:
        """Only traces, so it claims no device."""
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    def init(self, key: jax.Array) -> Params:
        torso_key, top_key = jax.random.split(key)
        torso = self.torso.init(torso_key, self._example())
        features = self.torso.apply(torso, torso_key, self._example())
        if not isinstance(features, jax.Array) or features.shape[:1] != (1,):
            raise InputError("The network must return one array, with the batch axis first.")
        statistics = normalizer.initial_statistics(self.spec) if self.normalize else {}
        return {"normalizer": statistics, "torso": torso, "head": self.top.init(top_key, features)}

    def observe(self, params: Params, observations: Any) -> Params:
        statistics = normalizer.update_statistics(params["normalizer"], observations)
        return params | {"normalizer": statistics}

    def q_values(self, params: Params, key: jax.Array | None, observation: Any) -> jax.Array:
        keys = (None, None) if key is None else jax.random.split(key)
        return _masked(self.head.values(self._outputs(params, keys, observation)), observation)

    def first_priorities(self, td_errors: np.ndarray) -> np.ndarray:
        # If the network has diverged, it is for the learner to say so.
        errors = np.nan_to_num(td_errors, nan=0.0, posinf=0.0)
        return errors / self.head.priority_unit + PRIORITY_FLOOR

    def loss(
        self, params: Params, target_params: Params, batch: Transitions, key: jax.Array
    ) -> LossOutput:
        online_keys, target_keys, selector_keys = jax.random.split(key, (3, 2))
        # Statistics are not learned, so the target has no reason to lag behind them.
        target_params = target_params | {"normalizer": params["normalizer"]}
        online_tm1 = self._outputs(params, online_keys, batch.s_tm1)
        target_t = jax.lax.stop_gradient(self._outputs(target_params, target_keys, batch.s_t))
        selecting = self._outputs(params, selector_keys, batch.s_t) if self.double else target_t
        selector_t = jax.lax.stop_gradient(_masked(self.head.values(selecting), batch.s_t))
        output = self.head.loss(online_tm1, target_t, selector_t, batch)
        return output._replace(metrics={"value": selector_t.max(axis=-1), **output.metrics})

    def _outputs(self, params: Params, keys: Any, observation: Any) -> jax.Array:
        torso_key, top_key = keys
        observation = normalizer.normalize(params["normalizer"], observation)
        features = self.torso.apply(params["torso"], torso_key, observation)
        return self.top.apply(params["head"], top_key, features)

    def _example(self) -> dict[str, jax.Array]:
        return {
            name: jnp.zeros((1, self.frame_stack, *shape), dtype)
            for name, (dtype, shape) in self.spec.arrays().items()
        }


def _masked(values: jax.Array, observation: Any) -> jax.Array:
    if MASK not in observation:
        return values
    allowed = observation[MASK][:, -1]
    # A final observation may allow nothing. Its value must still be finite to be multiplied by 0.
    return jnp.where(allowed | ~allowed.any(axis=-1, keepdims=True), values, -jnp.inf)
