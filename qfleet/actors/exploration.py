"""Epsilon-greedy acting: a constant, a schedule, or Ape-X's ladder."""

import numpy as np

from qfleet.settings.config import ActingSettings


def ladder(rungs: int) -> np.ndarray:
    """0.4 ** (1 + 7i / (N - 1)) (Horgan et al., 2018)."""
    return 0.4 ** (1 + 7 * np.arange(rungs) / max(1, rungs - 1))


def epsilons(settings: ActingSettings, slot: int, env_steps: int) -> np.ndarray:
    """One for each environment of the actor in this slot."""
    count = settings.envs_per_actor
    if settings.epsilon is not None:
        return np.full(count, settings.epsilon)
    if settings.exploration == "ladder":
        # Interleaved, so that a fast or slow actor does not tilt the mix in replay.
        return ladder(settings.actors * count)[slot :: settings.actors]
    done = min(1.0, env_steps / settings.epsilon_decay_steps)
    return np.full(count, (1 - done) * settings.epsilon_start + done * settings.epsilon_end)


def exploration_bonus(
    epsilon: np.ndarray | float, shape: tuple[int, ...], random: np.random.Generator
) -> np.ndarray:
    """Makes the best of `q_values + bonus` epsilon-greedy. `shape` is [..., environments, actions].

    Where an environment explores, random numbers drown its values, though not a mask's minus
    infinity. A whole block's bonus is drawn at once, which leaves one addition per step.
    """
    explores = random.random(shape[:-1]) < epsilon
    return random.random(shape) * explores[..., None] * 1e100
