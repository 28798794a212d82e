"""Epsilon-greedy acting: a constant, a schedule, or Ape-X's ladder."""

import numpy as np

from qfleet.settings.config import Config


def ladder(rungs: int) -> np.ndarray:
    """0.4 ** (1 + 7i / (N - 1)) (Horgan et al., 2018)."""
    return 0.4 ** (1 + 7 * np.arange(rungs) / max(1, rungs - 1))


def epsilons(settings: Config, slot: int, env_steps: int) -> np.ndarray:
    """One for each environment of the actor in this slot."""
    count = settings.envs_per_actor
    if settings.epsilon is not None:
        return np.full(count, settings.epsilon)
    if settings.exploration == "ladder":
        if env_steps < settings.min_replay_size:
            # Nearly greedy play by an untrained network would fill replay with a single action.
            return np.ones(count)
        # Interleaved, so that a fast or slow actor does not tilt the mix in replay.
        return ladder(settings.actors * count)[slot % settings.actors :: settings.actors]
    done = min(1.0, env_steps / settings.epsilon_decay_steps)
    return np.full(count, (1 - done) * settings.epsilon_start + done * settings.epsilon_end)


def exploration_noise(
    epsilon: np.ndarray | float, shape: tuple[int, ...], random: np.random.Generator
) -> np.ndarray:
    """Makes the best of `scores + noise` epsilon-greedy. `shape` is [..., environments, actions].

    Where an environment explores, random numbers drown its values, though not a mask's minus
    infinity. A whole block's noise is drawn at once, which leaves one addition per step.
    """
    explores = random.random(shape[:-1]) < epsilon
    return random.random(shape) * explores[..., None] * 1e100


class HeldExploration:
    """Keeps each choice to explore, and its action, for `hold` steps, across blocks too.

    Where progress needs a sustained push, dithering never finds it (Dabney et al., 2021).
    """

    def __init__(self, hold: int, shape: tuple[int, ...], random: np.random.Generator) -> None:
        self._hold, self._shape, self._random = hold, shape, random
        self._unused = np.empty((0, *shape))

    def noise(self, epsilon: np.ndarray, steps: int) -> np.ndarray:
        draws = max(0, -(-(steps - len(self._unused)) // self._hold))
        epsilon = epsilon.reshape(-1, *[1] * (len(self._shape) - 2))  # For agents and branches.
        fresh = exploration_noise(epsilon, (draws, *self._shape), self._random)
        noise = np.concatenate([self._unused, fresh.repeat(self._hold, axis=0)])
        self._unused = noise[steps:]
        return noise[:steps]
