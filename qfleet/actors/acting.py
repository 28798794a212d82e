"""The forward pass that acting needs from an algorithm."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np

from qfleet.envs.spec import Observation
from qfleet.messages import Params
from qfleet.xla import jit_for_one_thread


class Behaviour(Protocol):
    def q_values(self, params: Params, key: jax.Array | None, observation: Any) -> jax.Array:
        """[batch, actions], minus infinity where masked. Without a key there is no noise."""

    def first_priorities(self, td_errors: np.ndarray) -> np.ndarray:
        """Brings an actor's absolute TD errors to the scale of the learner's priorities."""


Forward = Callable[[Params, Observation], np.ndarray]


def greedy_forward(behaviour: Behaviour) -> Forward:
    jitted = jit_for_one_thread(
        lambda params, observation: behaviour.q_values(params, None, observation)
    )
    return lambda params, observation: np.asarray(jitted(params, observation))


class NoisyForward:
    """Draws new noise for each call, if the network has any."""

    def __init__(self, behaviour: Behaviour, seed: int) -> None:
        def forward(params: Params, observation: Observation, words: jax.Array) -> jax.Array:
            key = jax.random.wrap_key_data(words, impl="threefry2x32")
            return behaviour.q_values(params, key, observation)

        self._jitted = jit_for_one_thread(forward)
        self._seed = seed
        self._calls = 0

    def __call__(self, params: Params, observation: Observation) -> np.ndarray:
        # Any two words make a key, so counting saves a dispatch to split one.
        self._calls += 1
        words = np.array([self._seed, self._calls % 2**32], np.uint32)
        return np.asarray(self._jitted(params, observation, words))
