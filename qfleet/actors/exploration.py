"""Epsilon-greedy acting: a constant, a schedule, or Ape-X's ladder."""

import math
from types import ModuleType

import numpy as np

from qfleet.actors.carry import Array
from qfleet.config.settings import Config

# The chance of each length or less, for P(n) ~ 1 / n**2 (Dabney et al., 2021).
_WEIGHTS = np.cumsum(np.arange(1.0, 10_001) ** -2)
_LENGTHS_CDF = _WEIGHTS[:-1] / _WEIGHTS[-1]
_DROWNING = 1e100


def ladder(rungs: int) -> np.ndarray:
    """Ape-X's epsilons, 0.4 ** (1 + 7i / (N - 1)) (Horgan et al., 2018)."""
    return 0.4 ** (1 + 7 * np.arange(rungs) / max(1, rungs - 1))


def epsilons(settings: Config, slot: int, env_steps: int) -> np.ndarray:
    """The epsilon of each environment of the actor in this slot."""
    count = settings.envs_per_actor
    if settings.epsilon is not None:
        return np.full(count, settings.epsilon)
    if settings.exploration == "ladder":
        is_untrained = not (settings.start_from_rule or settings.init_from)
        if is_untrained and env_steps < settings.min_replay_size:
            # Nearly greedy play by an untrained network would fill replay with a single action.
            return np.ones(count)
        # Interleaved, so that a fast or slow actor does not tilt the mix in replay.
        return ladder(settings.actors * count)[slot % settings.actors :: settings.actors]
    done = min(1.0, env_steps / settings.epsilon_decay_steps)
    return np.full(count, (1 - done) * settings.epsilon_start + done * settings.epsilon_end)


def for_each_choice(epsilon: Array, scores_shape: tuple[int, ...]) -> Array:
    """Gives each environment's epsilon an axis for any agents and branches, which explore apart."""
    inner_axes = len(scores_shape) - 2
    return epsilon.reshape((-1,) + (1,) * inner_axes)


def exploration_noise(
    epsilon: np.ndarray | float, shape: tuple[int, ...], random: np.random.Generator
) -> np.ndarray:
    """Makes the best of `scores + noise` epsilon-greedy. `shape` is [..., environments, actions].

    Where an environment explores, random numbers drown its values, though not a mask's minus
    infinity. A whole block's noise is drawn at once, which leaves one addition per step.
    """
    explores = random.random(shape[:-1]) < epsilon
    return random.random(shape) * explores[..., None] * _DROWNING


def fitted_noise(noise: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Noise that was drawn for another number of candidates, and now picks evenly among these."""
    share, places = noise[:, :1] / _DROWNING, (scores > -np.inf).cumsum(axis=-1)
    return (places == np.ceil(share * places[:, -1:])) * (share > 0) * _DROWNING


class HeldExploration:
    """Exploration that keeps each draw, and its action, for `hold` steps, across blocks too.

    Where progress needs a sustained push, dithering never finds it (Dabney et al., 2021).
    """

    def __init__(self, hold: int, shape: tuple[int, ...], random: np.random.Generator) -> None:
        self._hold, self._shape, self._random = hold, shape, random
        self._unused = np.empty((0, *shape))

    def noise(self, epsilon: np.ndarray, steps: int) -> np.ndarray:
        draws = max(0, math.ceil((steps - len(self._unused)) / self._hold))
        epsilon = for_each_choice(epsilon, self._shape)
        fresh = exploration_noise(epsilon, (draws, *self._shape), self._random)
        noise = np.concatenate([self._unused, fresh.repeat(self._hold, axis=0)])
        self._unused = noise[steps:]
        return noise[:steps]

    def end_episodes(self, ended: np.ndarray) -> None:
        """Does nothing: a hold is short, so it goes on into the next episode."""


def repeat_lengths(uniform: Array, xp: ModuleType = np) -> Array:
    """From uniform numbers to ez-greedy's lengths. `xp` is NumPy or JAX's version of it."""
    return 1 + xp.searchsorted(_LENGTHS_CDF, uniform)


class EzGreedy:
    """Exploration that repeats each random action for a random length (Dabney et al., 2021).

    The lengths have a heavy tail, so that no one length need fit the task.
    """

    def __init__(self, shape: tuple[int, ...], random: np.random.Generator) -> None:
        self._shape, self._random = shape, random
        self._held, self._steps_left = np.zeros(shape), np.zeros(shape[:-1], int)

    def noise(self, epsilon: np.ndarray, steps: int) -> np.ndarray:
        epsilon = for_each_choice(epsilon, self._shape)
        noise = exploration_noise(epsilon, (steps, *self._shape), self._random)
        lengths = repeat_lengths(self._random.random(noise.shape[:-1])) * noise.any(axis=-1)
        for row, length in zip(noise, lengths, strict=True):
            repeats = self._steps_left > 0
            row[repeats] = self._held[repeats]
            self._held, self._steps_left = row, np.where(repeats, self._steps_left, length) - 1
        return noise

    def end_episodes(self, ended: np.ndarray) -> None:
        """Stops the repeats of these environments, since a long one could fill many episodes."""
        self._steps_left[ended] = 0


def make_exploration(
    config: Config, shape: tuple[int, ...], seed: int
) -> HeldExploration | EzGreedy:
    random = np.random.default_rng(seed)
    if config.ez_greedy:
        return EzGreedy(shape, random)
    return HeldExploration(config.exploration_hold, shape, random)
