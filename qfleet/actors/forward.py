"""The forward pass that acting needs from an algorithm."""

import operator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from qfleet.envs.spec import STATE, Observation
from qfleet.messages import Params
from qfleet.system.backends import host_cpu
from qfleet.system.xla import jit_for_one_thread, traced_for


class Choice(NamedTuple):
    """What an agent makes of a batch of observations. Each array has the batch axis first."""

    values: Any  # Of each action.
    scores: Any = None  # What to take the best of, if not the values.
    state: Any = None  # The next state, shaped like the first.
    extras: Any = None  # Arrays that are stored with the step, and reach the loss.


class Behaviour(Protocol):
    @property
    def state_shape(self) -> tuple[int, ...] | None:
        """Of one environment's state, which is an array of float32. None if there is no state."""

    @property
    def last_action_shape(self) -> tuple[int, ...] | None: ...

    @property
    def least_reward_size(self) -> float: ...

    def choose(self, params: Params, key: jax.Array | None, observation: Any) -> Choice:
        """Without a key there is no noise. Masked actions get minus infinity."""

    def first_priorities(self, targets: np.ndarray, values: np.ndarray) -> np.ndarray:
        """From an actor's n-step targets, on the scale of the learner's priorities."""


class Forward:
    """An algorithm's compiled forward pass, from NumPy arrays to NumPy arrays.

    With a seed, it draws new noise for each call. Without one it is free of noise. It runs where
    its parameters are, which `place` makes `device`, or else the CPU.
    """

    def __init__(
        self,
        behaviour: Behaviour,
        seed: int | None = None,
        device: Any = None,
    ) -> None:
        def forward(words: jax.Array, observation: Observation, *leaves: jax.Array) -> Any:
            key = None if seed is None else jax.random.wrap_key_data(words, impl="threefry2x32")
            choice = behaviour.choose(self._structure.unflatten(leaves), key, observation)
            # Each output costs time, so the values also serve as scores where there are none.
            given = [index for index, part in enumerate(choice) if part is not None]
            places = [given.index(i) if i in given else 0 if i == 1 else -1 for i in range(4)]
            self._arrange = operator.itemgetter(*places)
            return [choice[index] for index in given]

        self._device, platform = device, device.platform if device else "cpu"
        jit = jit_for_one_thread if platform == "cpu" else jax.jit
        self._jitted: Any = jit(traced_for(platform, forward))
        self.behaviour, self._state_shape = behaviour, behaviour.state_shape
        self._words = np.array([seed or 0, 0], np.uint32)
        self._calls = 0
        self._params: Params = None
        self._structure: Any = None

    def __call__(self, params: Params, observation: Observation) -> Choice:
        """The parameters may be replaced between calls, but not changed in place."""
        observation = self.with_state(observation)
        if params is not self._params:
            # Given their nest, JAX would walk it in every call.
            self._leaves, self._structure = jax.tree.flatten(params)
            self._params = params
        # Any two words make a key, so counting saves a dispatch to split one.
        self._calls += 1
        self._words[1] = self._calls % 2**32
        outputs = self._jitted(self._words, observation, *self._leaves)
        for output in outputs if self._device else ():
            output.copy_to_host_async()  # So that the copies overlap.
        return Choice._make(self._arrange([*map(np.asarray, outputs), None]))

    def with_state(self, observation: Observation) -> Observation:
        """At first there is none to pass. Any will do, since an episode's start clears it."""
        if not self._state_shape or STATE in observation:
            return observation
        count = len(next(iter(observation.values())))
        return observation | {STATE: np.zeros((count, *self._state_shape), np.float32)}

    def place(self, params: Params) -> Params:
        device, leaf = self._device or host_cpu(), next(iter(jax.tree.leaves(params)), None)
        is_there = isinstance(leaf, jax.Array) and leaf.committed and leaf.device == device
        return params if is_there else jax.device_put(params, device)
