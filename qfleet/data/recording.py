"""Keeps what the evaluator plays."""

from typing import Any

import jax
import numpy as np

from qfleet.data.episodes import Episode
from qfleet.envs.batched import BatchedEnv, Step
from qfleet.envs.spec import Observation, Spec


class Recorder:
    """Like the evaluator, it counts only each environment's first episode after a reset."""

    def __init__(self, envs: BatchedEnv, spec: Spec) -> None:
        self._envs, self._spec = envs, spec
        self._logs: list[tuple[list[Observation], list[tuple[np.ndarray, ...]]]] = []
        self.count = envs.count

    def reset(self, seed: int) -> Observation:
        observation = self._envs.reset(seed)
        self._playing = np.ones(self.count, bool)
        self._logs += [([_row(observation, index)], []) for index in range(self.count)]
        return observation

    def step(self, actions: np.ndarray) -> Step:
        step, own = self._envs.step(actions), self._spec.actions.decode(actions)
        for index in self._playing.nonzero()[0]:
            observations, steps = self._logs[index - self.count]
            if step.ended[index] and step.final_observation:
                observations.append(_row(step.final_observation, step.ended[:index].sum()))
            else:
                observations.append(_row(step.observation, index))
            steps.append((own[index], step.reward[index], step.discount[index]))
        self._playing &= ~step.ended
        return step

    def close(self) -> None:
        self._envs.close()

    def episodes(self, count: int) -> list[Episode]:
        return [
            Episode(jax.tree.map(_stacked, *observations), *map(np.array, zip(*steps, strict=True)))
            for observations, steps in self._logs[:count]
        ]


def _row(observation: Observation, index: Any) -> Observation:
    return {name: array[index].copy() for name, array in observation.items()}


def _stacked(*rows: np.ndarray) -> np.ndarray:
    return np.stack(rows)
