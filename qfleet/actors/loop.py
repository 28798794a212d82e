"""Follows the episodes of a batch of environments."""

import numpy as np

from qfleet.envs.arrays import SpecError
from qfleet.envs.batched import BatchedEnv, Step
from qfleet.envs.stacking import FrameStack


class Episodes:
    """Steps the environments, and keeps their frame stacks."""

    def __init__(self, envs: BatchedEnv, seed: int, frame_stack: int, owner: str) -> None:
        self._envs = envs
        self._owner = owner
        try:
            self.first_observation = envs.reset(seed)
        except SpecError as error:
            raise self._blame(error) from None
        self.stack = FrameStack(self.first_observation, frame_stack)

    def step(self, actions: np.ndarray) -> Step:
        try:
            step = self._envs.step(actions)
        except SpecError as error:
            raise self._blame(error) from None
        self.stack.push(step.observation, step.first)
        return step

    def _blame(self, error: SpecError) -> SpecError:
        return SpecError(f"An environment of {self._owner} broke its spec: {error}")


class Returns:
    """Sums the raw rewards of each environment's episode."""

    def __init__(self, count: int) -> None:
        self._so_far = np.zeros(count)

    def add(self, step: Step) -> list[float]:
        """The return of each episode that this step ended."""
        self._so_far += step.reward
        if step.final_observation is None:
            return []
        returns = self._so_far[step.ended].tolist()
        self._so_far[step.ended] = 0
        return returns
