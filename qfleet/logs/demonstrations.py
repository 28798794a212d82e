"""Turns demonstrated episodes into items, just as an actor would."""

from collections.abc import Sequence

import numpy as np

from qfleet.actors.adders import make_adder
from qfleet.actors.context import Context
from qfleet.agents.task import Task
from qfleet.envs.batched import Step
from qfleet.envs.spec import LAST_ACTION
from qfleet.logs.episodes import Episode
from qfleet.replay.demonstrations import WithDemonstrations
from qfleet.replay.embedded import EmbeddedTable
from qfleet.replay.table import Block, Table
from qfleet.seeds import derive_seed


def with_demonstrations(
    table: Table, episodes: Sequence[Episode], task: Task
) -> WithDemonstrations:
    config = task.config
    size = sum(task.layout.items_for(len(episode.rewards)) for episode in episodes)
    seeds = [derive_seed(config.seed, name) for name in ("demonstrations", "mixing")]
    shown = EmbeddedTable(task.layout, size, config.priority_exponent, seeds[0])
    for number, episode in enumerate(episodes):
        shown.insert(_block(number, episode, task))
    return WithDemonstrations(table, shown, config.priority_exponent, seeds[1])


def _block(number: int, episode: Episode, task: Task) -> Block:
    config, layout = task.config, task.layout
    gamma = np.array(config.gammas(first=number, count=1))
    action_shape = layout.observation.get(LAST_ACTION, (None, None))[1]
    shown = gamma if config.discounts else None
    context = Context(action_shape, shown, counts_visits=config.novelty_bonus > 0)
    first, *later = (
        {name: x[time : time + 1] for name, x in episode.observations.items()}
        for time in range(len(episode.rewards) + 1)
    )
    adder = make_adder(config, layout, number, context.first(first), gamma)
    # No actor saw these steps, so only the burn-in gives a later sequence its state.
    state = np.zeros(1, layout.fields["state"]) if "state" in layout.fields else None
    yes, no = np.array([True]), np.array([False])
    for time, action in enumerate(task.spec.encode(episode.actions)[:, None]):
        now, ended = slice(time, time + 1), yes if time + 1 == len(later) else no
        step = Step(later[time], no, yes, episode.rewards[now], episode.discounts[now], ended, None)
        adder.add(action, context.after(action, step), state)
    adder.flush()
    return adder.build()
