"""Environments that each have a discount of their own."""

import numpy as np

from qfleet.envs.batched import BatchedEnv, Step
from qfleet.envs.spec import GAMMA, Observation


class ShowingDiscounts:
    """Adds each environment's gamma to its observations, and so to every transition."""

    def __init__(self, envs: BatchedEnv, gammas: np.ndarray) -> None:
        self._envs = envs
        self._gammas = gammas.astype(np.float32)
        self.count = envs.count

    def reset(self, seed: int) -> Observation:
        return self._envs.reset(seed) | {GAMMA: self._gammas}

    def step(self, actions: np.ndarray) -> Step:
        step = self._envs.step(actions)
        final = step.final_observation and step.final_observation | {
            GAMMA: self._gammas[step.ended]
        }
        observation = step.observation | {GAMMA: self._gammas}
        return step._replace(observation=observation, final_observation=final)

    def close(self) -> None:
        self._envs.close()
