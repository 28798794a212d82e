"""Makes each copy's episodes follow from its seed, wherever the simulator draws from.

Many simulators make their generators from a constant, and ignore the seed of `reset`. Every copy
would then play the same episodes. Others draw from the global generators, which copies share.
"""

import copy
import enum
import random
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from qfleet.envs.introspection import members
from qfleet.seeds import derive_seed

Generator = np.random.Generator | np.random.RandomState | random.Random
# Each process seeds these by itself.
_GLOBAL = (np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]


class Reseeding(enum.Enum):
    """What a simulator needs for its episodes to follow from the seed of `reset`."""

    NONE = enum.auto()
    AT_ONCE = enum.auto()
    # That reset makes generators, or draws what may be meant to be the same in all copies.
    AFTER_A_FIRST_RESET = enum.auto()


def reseeding_for(env: Any, reset: Callable[[], Any]) -> Reseeding:
    """Finds out what a new copy needs. `reset` resets it, always with the same seed."""
    as_made = _next_draws(env)
    reset()
    after_reset = _next_draws(env)
    if not after_reset:
        return Reseeding.NONE
    _reseed(_generators_of(env), 0)
    reset()
    ungoverned = after_reset - _next_draws(env)
    if not ungoverned:
        return Reseeding.NONE
    return Reseeding.AT_ONCE if ungoverned <= as_made else Reseeding.AFTER_A_FIRST_RESET


def with_reseeding(env: Any, reseeding: Reseeding) -> Any:
    if reseeding is Reseeding.NONE:
        return env
    wrapper = _ReseededVector if isinstance(env, VectorEnv) else _Reseeded
    return wrapper(env, reseeding)


class OwnGenerators:
    """An environment that finds the global generators of NumPy and Python as it left them.

    Its draws then do not depend on which other copies share its process.
    """

    def __init__(self, make: Callable[[int], Any], seed: int) -> None:
        self._numpy = np.random.MT19937(derive_seed(seed, "numpy"))
        self._python = random.Random(derive_seed(seed, "python")).getstate()
        self._env = self._call(make, seed)

    def reset(self, seed: int | None = None) -> Any:
        return self._call(self._env.reset, seed=seed)

    def step(self, action: Any) -> Any:
        return self._call(self._env.step, action)

    def close(self) -> None:
        self._env.close()

    def _call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        np.random.set_bit_generator(self._numpy)
        random.setstate(self._python)
        result = function(*arguments, **keywords)
        self._python = random.getstate()
        return result


class _Reseeds:
    """Reseeds every generator just before a reset. Those that the reset seeds end up as it says."""

    env: Any

    def __init__(self, env: Any, reseeding: Reseeding) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._needs_first_reset = reseeding is Reseeding.AFTER_A_FIRST_RESET
        self._by_copy: list[list[Generator]] = []

    def reset(self, *, seed: Any = None, **options: Any) -> Any:
        if seed is not None:
            self._by_copy = self._by_copy or self._find_generators(seed)
            for index, generators in enumerate(self._by_copy):
                own_seed = (
                    seed[index] if isinstance(seed, list) else derive_seed(seed, "copy", index)
                )
                _reseed(generators, own_seed)
        return self.env.reset(seed=seed, **options)

    def _find_generators(self, seed: Any) -> list[list[Generator]]:
        if self._needs_first_reset:
            self.env.reset(seed=seed)
        is_sync = isinstance(self.env.unwrapped, gymnasium.vector.SyncVectorEnv)
        return [_generators_of(x) for x in (self.env.unwrapped.envs if is_sync else [self.env])]


class _Reseeded(_Reseeds, gymnasium.Wrapper[Any, Any, Any, Any]):
    pass


class _ReseededVector(_Reseeds, VectorWrapper):
    pass


def _generators_of(env: Any) -> list[Generator]:
    return [
        member
        for member in members(env)
        if issubclass(type(member), Generator)
        and not isinstance(member, random.SystemRandom)
        and member not in _GLOBAL
    ]


def _reseed(generators: Sequence[Generator], seed: int) -> None:
    """Reseeds in place, since whatever else refers to a generator must see it too."""
    for index, generator in enumerate(generators):
        own_seed = derive_seed(seed, "generator", index)
        if isinstance(generator, random.Random):
            generator.seed(own_seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own_seed).state
        else:
            bits = type(generator._bit_generator)(own_seed)
            generator.set_state(np.random.RandomState(bits).get_state(legacy=False))


def _next_draws(env: Any) -> set[float]:
    """What each generator would give next, which stands for its state."""
    draws = set()
    for generator in _generators_of(env):
        if isinstance(generator, random.Random):
            twin: Any = random.Random()
            twin.setstate(random.Random.getstate(generator))
        else:
            twin = copy.deepcopy(generator)
        draws.add(twin.random())
    return draws
