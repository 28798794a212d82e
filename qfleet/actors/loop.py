"""The acting loop, which actors, evaluation, recording and video all share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qfleet.actors.carry import Carry, Inputs
from qfleet.actors.exploration import fitted_noise
from qfleet.actors.forward import Choose, HostChoice
from qfleet.envs.arrays import SpecError
from qfleet.envs.batched import BatchedEnv, Step, joined
from qfleet.envs.ragged import concatenated
from qfleet.envs.workers import WorkerGroup


class Move(NamedTuple):
    """One step of each environment. Listeners, such as adders, have `add(*move)`."""

    actions: np.ndarray
    step: Step  # Its observations have the agent's inputs too.
    state: np.ndarray | None  # The agent's, before it saw the observation that it acted on.
    extras: np.ndarray | None


class ActingLoop:
    """Resets a batch of environments, and steps them by the best scores that `choose` gives.

    It waits for a choice only when the next step needs it, so an actor writes its block meanwhile.
    `owner` names the role in messages. `hides_rewards` is as for `Carry.begin`.
    """

    def __init__(
        self,
        envs: BatchedEnv,
        choose: Choose,
        inputs: Inputs,
        seed: int,
        owner: str,
        hides_rewards: bool = False,
    ) -> None:
        self._envs = envs
        self._choose = choose
        self._inputs = inputs
        self._owner = owner
        try:
            self.carry = Carry.begin(inputs, envs.reset(seed), hides_rewards)
        except SpecError as error:
            raise self._blame(error) from None
        self.first_observation = self.carry.newest
        self._choice = choose(self.carry.shown)
        self.scores_shape: tuple[int, ...] = self._choice.scores.shape

    @property
    def choice(self) -> HostChoice:
        """The choice for the next step. It waits for any arrays that are still on a device."""
        self._choice = self._choice.arrived()
        return self._choice

    def actions(self, noise: np.ndarray | None) -> np.ndarray:
        """The actions of the next step."""
        scores = self.choice.scores
        if noise is not None and noise.shape != scores.shape:  # There are now more or fewer rows.
            noise = fitted_noise(noise, scores)
        return (scores if noise is None else scores + noise).argmax(-1)

    def step(self, noise: np.ndarray | None = None) -> Move:
        """Steps each environment once. `noise` is added to the scores, to explore."""
        actions, choice, before = self.actions(noise), self.choice, self.carry
        try:
            step = self._envs.step(actions)
        except SpecError as error:
            raise self._blame(error) from None
        self.carry, step = before.after_step(self._inputs, actions, step, choice.state)
        self._choice = self._choose(self.carry.shown)
        return Move(actions, step, before.state, choice.extras)

    def run(self, noise: np.ndarray) -> tuple[list[Move], list[np.ndarray]]:
        """A step for each row of noise. Also gives the values before each, and after the last.

        The last values may still be on their way from an accelerator, as in `HostChoice`.
        """
        moves, values = [], [self._choice.values]
        for index, explores in enumerate(noise.reshape(len(noise), -1).any(axis=1).tolist()):
            moves.append(self.step(noise[index] if explores else None))
            values.append(self._choice.values)
        return moves, values

    def _blame(self, error: SpecError) -> SpecError:
        return SpecError(f"An environment of {self._owner} broke its spec: {error}")


class AlternatingLoops:
    """An acting loop for each group of workers, which together act as one loop would.

    One group's environments step while another gets its actions (Petrenko et al., 2020).
    """

    def __init__(
        self, groups: Sequence[WorkerGroup], make_loop: Callable[[BatchedEnv, slice], ActingLoop]
    ) -> None:
        self._parts = [(group, make_loop(group, group.rows)) for group in groups]
        loops = [loop for _, loop in self._parts]
        self.first_observation = joined([loop.first_observation for loop in loops])
        self.scores_shape = (groups[-1].rows.stop, *loops[0].scores_shape[1:])

    def run(self, noise: np.ndarray) -> tuple[list[Move], list[np.ndarray]]:
        for group, loop in self._parts:
            group.send(loop.actions(noise[0, group.rows]))
        moves = []
        values = [[loop.choice.values for _, loop in self._parts]]
        for time in range(len(noise)):
            latest = []
            for group, loop in self._parts:
                latest.append(loop.step(noise[time, group.rows]))
                if time + 1 < len(noise):
                    group.send(loop.actions(noise[time + 1, group.rows]))
            moves.append(latest)
            values.append([loop.choice.values for _, loop in self._parts])
        return list(map(joined, moves)), [concatenated(x, -np.inf) for x in values]
