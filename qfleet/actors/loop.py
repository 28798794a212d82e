"""The acting loop, which actors, evaluation, recording and video all share."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qfleet.actors.context import Context
from qfleet.actors.forward import Choice
from qfleet.envs.arrays import SpecError
from qfleet.envs.batched import BatchedEnv, Step
from qfleet.envs.spec import STATE, Observation
from qfleet.envs.stacking import FrameStack


class Move(NamedTuple):
    """One step of each environment. Listeners, such as adders, have `add(*move)`."""

    actions: np.ndarray
    step: Step
    state: np.ndarray | None  # The agent's, before it saw the observation that it acted on.
    extras: np.ndarray | None


class ActingLoop:
    """Steps the environments by the best of `choose`, and keeps frame stacks and agent state."""

    def __init__(
        self,
        envs: BatchedEnv,
        choose: Callable[[Observation], Choice],
        context: Context,
        frame_stack: int,
        seed: int,
        owner: str,
    ) -> None:
        self._envs, self._choose, self._context, self._owner = envs, choose, context, owner
        try:
            self.first_observation = context.first(envs.reset(seed))
        except SpecError as error:
            raise self._blame(error) from None
        self._stack = FrameStack(self.first_observation, frame_stack)
        self.choice = choose(self._stack.frames)  # For the next step.
        self.scores_shape: tuple[int, ...] = self.choice.scores.shape
        self._state = None if self.choice.state is None else np.zeros_like(self.choice.state)

    def actions(self, noise: np.ndarray | None) -> np.ndarray:
        """Those of the next step."""
        scores = self.choice.scores
        return (scores if noise is None else scores + noise).argmax(-1)

    def step(self, noise: np.ndarray | None = None) -> Move:
        """`noise` is added to the scores, to explore."""
        actions, (_, _, state, extras) = self.actions(noise), self.choice
        try:
            step = self._context.after(actions, self._envs.step(actions))
        except SpecError as error:
            raise self._blame(error) from None
        move, self._state = Move(actions, step, self._state, extras), state
        frames = self._stack.push(step.observation, step.first)
        self.choice = self._choose(frames if state is None else frames | {STATE: state})
        return move

    def run(self, noise: np.ndarray) -> tuple[list[Move], list[np.ndarray]]:
        """A step for each row of noise. Also gives the values before each, and after the last."""
        moves, values = [], [self.choice.values]
        for index, explores in enumerate(noise.reshape(len(noise), -1).any(axis=1).tolist()):
            moves.append(self.step(noise[index] if explores else None))
            values.append(self.choice.values)
        return moves, values

    def _blame(self, error: SpecError) -> SpecError:
        return SpecError(f"An environment of {self._owner} broke its spec: {error}")
