"""The last few observations of each environment."""

import numpy as np

from qfleet.envs.spec import Observation


class FrameStack:
    """Holds arrays of shape [environments, depth, ...], oldest frame first.

    An episode's first frame fills the whole stack, so no stack reaches into another episode.
    """

    def __init__(self, first: Observation, depth: int) -> None:
        self._depth = depth
        self.frames = {name: np.repeat(x[:, None], depth, axis=1) for name, x in first.items()}

    def push(self, observation: Observation, first: np.ndarray) -> Observation:
        """Moves on by one frame. Stacks returned earlier are left as they were."""
        self.frames = self.peek(observation)
        if self._depth > 1:
            for name, stack in self.frames.items():
                stack[first] = observation[name][first, None]
        return self.frames

    def peek(self, observation: Observation) -> Observation:
        """The stacks as they would be with one more frame of the same episodes."""
        if self._depth == 1:
            return {name: x[:, None] for name, x in observation.items()}
        return {
            name: np.concatenate([self.frames[name][:, 1:], x[:, None]], axis=1)
            for name, x in observation.items()
        }
