"""Fits C51's support to an environment whose scale of rewards is unknown."""

import numpy as np

from qfleet.actors.episodes import Episodes
from qfleet.envs.batched import BatchedEnv
from qfleet.envs.spec import MASK, Spec
from qfleet.seeds import derive_seed
from qfleet.settings.config import Config

_STEPS_OF_RANDOM_PLAY = 1000
_LONGEST_HORIZON = 1000


def fit_support(config: Config, spec: Spec, envs: BatchedEnv) -> tuple[float, float]:
    """`v_min` and `v_max`, each the given one or else a guess from random play.

    Good play earns more than random play, and for longer. So each edge allows for twice the most
    extreme return seen, and for the usual reward of its sign going on for ever.
    """
    rewards, returns = _play_at_random(config, spec, envs)
    horizon = 1 / max(1 - config.discount, 1 / _LONGEST_HORIZON)
    # Random play may never find the reward of the other sign, so leave it some room.
    least = 2 * np.abs(rewards).max() or config.reward_scale

    def reach(sign: int) -> float:
        steady = np.maximum(sign * rewards, 0).mean() * horizon
        return float(f"{max(least, steady, 2 * (sign * returns).max()):.3g}")

    low, high = -reach(-1), reach(1)
    if config.v_min is not None:
        return config.v_min, high if high > config.v_min else config.v_min + high - low
    if config.v_max is not None:
        return low if low < config.v_max else config.v_max - high + low, config.v_max
    return low, high


def _play_at_random(config: Config, spec: Spec, envs: BatchedEnv) -> tuple[np.ndarray, np.ndarray]:
    seed = derive_seed(config.seed, "support")
    random = np.random.default_rng(seed)
    episodes = Episodes(envs, seed, 1, "the trial that fits C51's support")
    steps = []
    for _ in range(max(1, min(_STEPS_OF_RANDOM_PLAY, config.steps) // envs.count)):
        masks = episodes.stack.frames.get(MASK, np.ones((envs.count, 1, spec.actions.count), bool))
        actions = (masks[:, 0] * random.random(masks[:, 0].shape)).argmax(axis=-1)
        steps.append(episodes.step(actions)[0])
    returns = [np.zeros(envs.count)]
    for step in reversed(steps):
        returns.append(step.reward + config.discount * ~step.ended * returns[-1])
    rewards = np.concatenate([step.reward[step.taken] for step in steps])
    return rewards * config.reward_scale, np.array(returns) * config.reward_scale
