"""Turns demonstrated episodes into items, just as an actor would."""

from collections.abc import Sequence

import numpy as np

from qfleet.actors.adders import block_builder
from qfleet.agents.task import Task
from qfleet.data.episodes import Episode
from qfleet.envs.batched import Step
from qfleet.envs.spec import GAMMA
from qfleet.replay.demonstrations import WithDemonstrations
from qfleet.replay.embedded import EmbeddedTable
from qfleet.replay.table import Block, Table
from qfleet.seeds import derive_seed


def with_demonstrations(
    table: Table, episodes: Sequence[Episode], task: Task
) -> WithDemonstrations:
    config, size = task.config, sum(len(episode.rewards) for episode in episodes)
    seeds = [derive_seed(config.seed, name) for name in ("demonstrations", "mixing")]
    shown = EmbeddedTable(task.layout, size, config.priority_exponent, seeds[0])
    steps = task.algorithm.head.steps()
    for number, episode in enumerate(episodes):
        shown.insert(_block(number, episode, task, steps))
    return WithDemonstrations(table, shown, config.priority_exponent, seeds[1])


def _block(number: int, episode: Episode, task: Task, steps: int) -> Block:
    config, observations = task.config, episode.observations
    gamma = np.array(config.gammas(first=number, count=1))
    if config.discounts:
        observations = observations | {GAMMA: gamma.repeat(len(episode.rewards) + 1).astype("f4")}
    first, *later = (
        {name: x[time : time + 1] for name, x in observations.items()}
        for time in range(len(episode.rewards) + 1)
    )
    blocks = block_builder(config, number, first, gamma, steps)
    yes, no = np.array([True]), np.array([False])
    for time, action in enumerate(task.spec.encode(episode.actions)):
        now, ended = slice(time, time + 1), yes if time + 1 == len(later) else no
        step = Step(later[time], no, yes, episode.rewards[now], episode.discounts[now], ended, None)
        blocks.add(action[None], step)
    return blocks.build()
