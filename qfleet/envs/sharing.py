"""Finds out whether two copies of an environment are really one simulator."""

import contextlib
from typing import Any

import numpy as np

from qfleet.envs.batched import SyncEnvs
from qfleet.envs.spec import Observation, Spec
from qfleet.seeds import own_global_generators

_STEPS = 4
_ROUNDS = 20  # That a difference must last. Chance does so once in 10**12.


def are_one_object(envs: list[Any]) -> bool:
    """Under any wrappers, and in any vectors."""
    inner = [env.unwrapped for x in envs for env in getattr(x.unwrapped, "envs", [x])]
    return len({id(getattr(env, "adapted", env)) for env in inner}) < len(inner)


def share_a_simulator(watched: Any, other: Any, spec: Spec) -> bool:
    """Whether some number always repeats when `watched` plays alone, and never beside `other`."""
    first, second = SyncEnvs([watched], spec), SyncEnvs([other], spec)
    if (usual := _play(first, None, spec)) is None:
        return False  # The run will meet that fault too, and explain it.
    suspects = np.ones(len(usual), bool)
    # In no regular order, since an environment may have a rhythm of its own.
    for is_alone in [False, *np.random.default_rng(0).permutation([True, False] * _ROUNDS)]:
        seen = _play(first, None if is_alone else second, spec)
        suspects &= (False if seen is None else seen == usual) == is_alone
        if not suspects.any():
            return False
    return True


def _play(envs: SyncEnvs, other: SyncEnvs | None, spec: Spec) -> np.ndarray | None:
    """All that `envs` shows in a few steps, or None if something fails."""

    def actions(observation: Observation, seed: int) -> np.ndarray:
        return spec.random_actions(observation, np.random.default_rng(seed))

    # Drawing from one global generator does no harm, so it must not show.
    with contextlib.suppress(Exception), own_global_generators(0):
        seen = list((observation := envs.reset(0)).values())
        for time in range(_STEPS):
            if other:
                with own_global_generators(1 + time):
                    other.step(actions(other.reset(1 + time), 1 + time))
            observation, _, _, reward, _, ended, _ = envs.step(actions(observation, time))
            seen += [*observation.values(), reward, ended]
        return np.concatenate(seen, axis=None)
    return None
