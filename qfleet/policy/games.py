"""Two players against each other, in a game that trains by self-play."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from qfleet.actors.matches import LONGEST_OPENING
from qfleet.agents.task import Task
from qfleet.envs.dm import DISCOUNT
from qfleet.policy.players import Player, RandomPlayer
from qfleet.seeds import derive_seed, own_global_generators


def play_both_sides(
    player: Player, rival: Player, task: Task, seeds: Sequence[int]
) -> Iterator[tuple[float, float]]:
    """`player`'s returns as the first and as the second to move, after each seed's opening."""
    with contextlib.closing(task.source.make(seeds[0])) as env:
        for seed in seeds:
            yield _game([player, rival], env, task, seed), -_game([rival, player], env, task, seed)


def _game(sides: list[Player], env: Any, task: Task, seed: int) -> float:
    """The first side's return."""
    with own_global_generators(seed):
        opener, opening = RandomPlayer(task), seed % (LONGEST_OPENING + 1)
        for number, each in enumerate([*sides, opener]):
            each.begin(derive_seed(seed, "side", number))
        (observation, info), total, side = env.reset(seed=seed), 0.0, 0
        for time in range(task.config.eval_max_steps):
            action = (opener if time < opening else sides[side]).act(observation, info, 0.0)
            observation, reward, terminated, truncated, info = env.step(action)
            total += -float(reward) if side else float(reward)
            if terminated or truncated:
                break
            side ^= int(info[DISCOUNT] < 0)
    return total
