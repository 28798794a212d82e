"""Two players against each other, in a game that trains by self-play."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from qfleet.actors.horizon import limits_of
from qfleet.actors.matches import LONGEST_OPENING
from qfleet.agents.task import Task
from qfleet.envs.dm import DISCOUNT
from qfleet.messages import Horizon
from qfleet.policy.players import Player, RandomPlayer
from qfleet.seeds import derive_seed, own_global_generators


class Game(NamedTuple):
    earned: float
    has_ended: bool


def longest_game(task: Task) -> int:
    """The moves after which a game is cut off."""
    return limits_of(task.config, Horizon()).cut_at


def play_both_sides(
    player: Player, rival: Player, task: Task, seeds: Sequence[int]
) -> Iterator[tuple[Game, Game]]:
    """`player`'s games as the first and as the second to move, after each seed's opening."""
    with contextlib.closing(task.source.make(seeds[0])) as env:
        for seed in seeds:
            first, second = (_game(x, env, task, seed) for x in ([player, rival], [rival, player]))
            yield first, second._replace(earned=-second.earned)


def _game(sides: list[Player], env: Any, task: Task, seed: int) -> Game:
    """From the first side's view."""
    with own_global_generators(seed):
        opener, opening = RandomPlayer(task), seed % (LONGEST_OPENING + 1)
        for number, each in enumerate([*sides, opener]):
            each.begin(derive_seed(seed, "side", number))
        (observation, info), total, side = env.reset(seed=seed), 0.0, 0
        for time in range(longest_game(task)):
            action = (opener if time < opening else sides[side]).act(observation, info, 0.0)
            observation, reward, terminated, truncated, info = env.step(action)
            total += -float(reward) if side else float(reward)
            if terminated or truncated:
                return Game(total, has_ended=True)
            side ^= int(info[DISCOUNT] < 0)
    return Game(total, has_ended=False)
