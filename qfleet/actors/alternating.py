"""Two acting loops in turn: one group of environments steps while the other gets its actions."""

from collections.abc import Callable, Sequence

import numpy as np

from qfleet.actors.loop import ActingLoop, Move
from qfleet.envs.batched import joined
from qfleet.envs.workers import Group


class AlternatingLoops:
    """Runs as one loop over all the environments would (Petrenko et al., 2020)."""

    def __init__(self, groups: Sequence[Group], make_loop: Callable[..., ActingLoop]) -> None:
        self._parts = [(group, make_loop(group, group.rows)) for group in groups]
        loops = [loop for _, loop in self._parts]
        self.first_observation = joined([loop.first_observation for loop in loops])
        self.scores_shape = (groups[-1].rows.stop, *loops[0].scores_shape[1:])

    def run(self, noise: np.ndarray) -> tuple[list[Move], list[np.ndarray]]:
        for group, loop in self._parts:
            group.send(loop.actions(noise[0, group.rows]))
        moves: list[list[Move]] = [[] for _ in noise]
        values = [[loop.choice.values for _, loop in self._parts], *([] for _ in noise)]
        for time in range(len(noise)):
            for group, loop in self._parts:
                moves[time].append(loop.step(noise[time, group.rows]))
                values[time + 1].append(loop.choice.values)
                if time + 1 < len(noise):
                    group.send(loop.actions(noise[time + 1, group.rows]))
        return list(map(joined, moves)), list(map(joined, values))
