"""Plays demonstrated episodes back through an adder, to make the items that an actor would."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from qfleet.actors.adders import make_adder
from qfleet.actors.carry import Carry, Inputs
from qfleet.envs.batched import Step
from qfleet.envs.spec import Observation
from qfleet.logs.episodes import Episode
from qfleet.replay.demonstrations import WithDemonstrations
from qfleet.replay.embedded import EmbeddedTable
from qfleet.replay.table import Block, Table
from qfleet.runs.task import Task
from qfleet.seeds import derive_seed


def with_demonstrations(
    table: Table, episodes: Sequence[Episode], task: Task
) -> WithDemonstrations:
    """The table, with these episodes mixed into its samples."""
    config = task.config
    inputs = dataclasses.replace(task.algorithm.inputs, frame_stack=1)  # The adder stacks them.
    size = sum(task.layout.items_for(len(episode.rewards)) for episode in episodes)
    seed = derive_seed(config.seed, "demonstrations")
    shown = EmbeddedTable(task.layout, size, config.priority_exponent, seed)
    for number, episode in enumerate(episodes):
        shown.insert(_block(number, episode, task, inputs))
    mixing_seed = derive_seed(config.seed, "mixing")
    return WithDemonstrations(table, shown, config.priority_exponent, mixing_seed)


def _block(number: int, episode: Episode, task: Task, inputs: Inputs) -> Block:
    """Plays the episode back, as a batch of one environment."""

    def observation_at(time: int) -> Observation:
        return {name: x[time : time + 1] for name, x in episode.observations.items()}

    gamma = np.array(task.config.gammas(first=number, count=1))
    inputs = inputs.with_gammas(gamma)
    carry = Carry.begin(inputs, observation_at(0))
    adder = make_adder(task.config, task.layout, number, carry.newest, gamma)
    for time, action in enumerate(task.spec.encode(episode.actions)[:, None]):
        step = Step(
            observation_at(time + 1),
            first=np.array([False]),
            taken=np.array([True]),
            reward=episode.rewards[time : time + 1],
            discount=episode.discounts[time : time + 1],
            ended=np.array([time + 1 == len(episode.rewards)]),
            final_observation=None,  # It is the observation itself: nothing resets here.
        )
        # No actor saw these steps, so the state stays 0, and only the burn-in gives a later
        # sequence its own.
        carry, step = carry.after_step(inputs, action, step, carry.state)
        adder.add(action, step, carry.state)
    adder.flush()
    return adder.build()
