"""Makes the seed of `reset` count in a simulator that seeds itself.

Many make their generators from a constant, and ignore that seed. Every copy would then play the
same episodes.
"""

import copy
import enum
import random
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from qfleet.envs.members import members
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
    """Takes a new copy, and a function that resets it, always with the same seed."""
    as_made = _next_draws(env)
    reset()
    if not (after_reset := _next_draws(env)):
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


class _Reseeds:
    """Reseeds all generators just before a reset, which overrules that for those that it seeds."""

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
    """In place, since whatever else refers to a generator must see it too."""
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
