"""The forward pass that acting needs from an algorithm."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from qfleet.envs.spec import Observation
from qfleet.messages import Params
from qfleet.xla import jit_for_one_thread


class Choice(NamedTuple):
    """Both have the spec's `choices` for each observation, and minus infinity where masked."""

    values: Any
    scores: Any  # What to take the best of, or None if that is the values.


class Behaviour(Protocol):
    def choose(self, params: Params, key: jax.Array | None, observation: Any) -> Choice:
        """Without a key there is no noise."""

    def first_priorities(self, targets: np.ndarray, values: np.ndarray) -> np.ndarray:
        """From an actor's n-step targets, on the scale of the learner's priorities."""


Forward = Callable[[Params, Observation], np.ndarray]


def greedy_forward(behaviour: Behaviour) -> Forward:
    """Gives the scores of which a greedy policy takes the best."""
    return _forward(behaviour, lambda values, scores: values if scores is None else scores)


def values_forward(behaviour: Behaviour) -> Forward:
    return _forward(behaviour, lambda values, _: values)


def _forward(behaviour: Behaviour, pick: Callable[[Any, Any], Any]) -> Forward:
    jitted = jit_for_one_thread(lambda params, x: pick(*behaviour.choose(params, None, x)))
    return lambda params, observation: np.asarray(jitted(params, observation))


class NoisyForward:
    """Draws new noise for each call, if the network has any."""

    def __init__(self, behaviour: Behaviour, seed: int) -> None:
        def forward(params: Params, observation: Observation, words: jax.Array) -> Choice:
            key = jax.random.wrap_key_data(words, impl="threefry2x32")
            return behaviour.choose(params, key, observation)

        self._jitted = jit_for_one_thread(forward)
        self._words = np.array([seed, 0], np.uint32)
        self._calls = 0

    def __call__(self, params: Params, observation: Observation) -> Choice:
        # Any two words make a key, so counting saves a dispatch to split one.
        self._calls += 1
        self._words[1] = self._calls % 2**32
        values, scores = self._jitted(params, observation, self._words)
        values = np.asarray(values)
        return Choice(values, values if scores is None else np.asarray(scores))
