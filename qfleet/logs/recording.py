"""Keeps what the evaluator plays."""

from typing import Any

import jax
import numpy as np

from qfleet.envs.batched import Step
from qfleet.envs.spec import Observation, Spec
from qfleet.logs.episodes import Episode


class Recorder:
    """A listener. Like the evaluator, it counts only each environment's first episode."""

    def __init__(self, spec: Spec, count: int) -> None:
        self._spec, self._count = spec, count
        self._logs: list[tuple[list[Observation], list[tuple[np.ndarray, ...]]]] = []

    def restart(self, first: Observation) -> None:
        self._playing = np.ones(self._count, bool)
        self._logs += [([self._row(first, index)], []) for index in range(self._count)]

    def add(self, actions: np.ndarray, step: Step, *_: Any) -> None:
        own = self._spec.actions.decode(actions)
        for index in self._playing.nonzero()[0]:
            observations, steps = self._logs[index - self._count]
            if step.ended[index] and step.final_observation:
                observations.append(self._row(step.final_observation, step.ended[:index].sum()))
            else:
                observations.append(self._row(step.observation, index))
            steps.append((own[index], step.reward[index], step.discount[index]))
        self._playing &= ~step.ended

    def episodes(self, count: int) -> list[Episode]:
        def stacked(rows: list[Any]) -> Any:
            return jax.tree.map(lambda *parts: np.stack(parts), *rows)

        return [Episode(stacked(shown), *stacked(steps)) for shown, steps in self._logs[:count]]

    def _row(self, observation: Observation, index: Any) -> Observation:
        return {name: observation[name][index].copy() for name in self._spec.arrays()}
