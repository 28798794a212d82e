"""The forward pass that acting needs from an algorithm."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from qfleet.actors.numpy_forward import NumpyForward
from qfleet.envs.spec import Observation
from qfleet.messages import Params
from qfleet.system.xla import jit_for_one_thread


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
    """Draws new noise for each call, if the network has any.

    `in_numpy` lets a small network run there. Observations must then keep their shapes.
    """

    def __init__(self, behaviour: Behaviour, seed: int, in_numpy: bool = False) -> None:
        def forward(words: jax.Array, observation: Observation, *leaves: jax.Array) -> Any:
            key = jax.random.wrap_key_data(words, impl="threefry2x32")
            values, scores = behaviour.choose(self._structure.unflatten(leaves), key, observation)
            return (values,) if scores is None else (values, scores)

        self._jitted: Any = jit_for_one_thread(forward)
        self._words = np.array([seed, 0], np.uint32)
        self._calls = 0
        self._params: Params = None
        self._structure: Any = None
        self._tries_numpy = in_numpy
        self._numpy: NumpyForward | None = None

    def __call__(self, params: Params, observation: Observation) -> Choice:
        """The parameters may be replaced between calls, but not changed in place."""
        if params is not self._params:
            self._load(params, observation)
        if self._numpy:
            try:
                outputs = self._numpy(self._words, *[observation[name] for name in self._names])
                return Choice(outputs[0], outputs[-1])
            except FloatingPointError:  # An environment has called `np.seterr`.
                pass
        # Any two words make a key, so counting saves a dispatch to split one.
        self._calls += 1
        self._words[1] = self._calls % 2**32
        outputs = list(map(np.asarray, self._jitted(self._words, observation, *self._leaves)))
        return Choice(outputs[0], outputs[-1])

    def _load(self, params: Params, observation: Observation) -> None:
        # Given their nest, JAX would walk it in every call.
        self._params, (self._leaves, self._structure) = params, jax.tree.flatten(params)
        if self._tries_numpy:
            self._tries_numpy, self._names = False, sorted(observation)  # As JAX flattens a dict.
            jaxpr = self._jitted.trace(self._words, observation, *self._leaves).jaxpr
            candidate = NumpyForward(jaxpr, changing=1 + len(observation))
            self._numpy = candidate if candidate.is_usable else None
        if self._numpy:
            self._numpy.load(self._leaves)
