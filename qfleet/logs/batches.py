"""Draws an agent's items from a log, uniformly."""

from typing import Any

import numpy as np

from qfleet.actors.carry import Array, Arrays, Inputs, where_rows
from qfleet.agents.algorithm import Algorithm
from qfleet.logs.log import Log
from qfleet.losses.returns import learned_reward
from qfleet.replay.items import Sequences, Trajectory, Transitions, n_step_transitions
from qfleet.replay.table import Sample


class LogFrames:
    """What an actor would have shown an agent at any row of a log, less the agent's state."""

    def __init__(self, log: Log, inputs: Inputs) -> None:
        actions = log.actions.clip(min=0)  # One that the spec lacks must not look like a start.
        added = inputs.along_episodes(log.observations, actions, log.rewards, log.starts)
        self._arrays = log.observations | added
        self._ages = np.arange(1 - inputs.frame_stack, 1)

    def at(self, rows: np.ndarray, first: np.ndarray) -> Arrays:
        """The stacks that end at these rows. `first` is where each one's episode starts."""
        frames = np.maximum(rows[..., None] + self._ages, first[..., None])
        return {name: x.take(frames, axis=0) for name, x in self._arrays.items()}


class LogBatches:
    """A source of batches for the learner, from these `episodes` alone."""

    def __init__(self, log: Log, episodes: np.ndarray, algorithm: Algorithm) -> None:
        self._log = log
        self._settings = algorithm.agent.settings
        self._single_steps = algorithm.agent.steps()
        self._inputs = algorithm.inputs
        self._frames = LogFrames(log, algorithm.inputs)
        self._episodes = episodes
        self._has_sequences = algorithm.learns_from_sequences
        # In a sequence, an episode's last observation has a place too.
        lengths = np.diff(log.starts) if self._has_sequences else log.transitions
        self._bounds = np.concatenate([[0], lengths[episodes].cumsum()])

    def seed(self, seed: int) -> None:
        """Starts the random stream. Call it before the first sample."""
        self._random = np.random.default_rng(seed)

    def sample(self, count: int) -> Sample:
        places = np.sort(self._random.integers(self._bounds[-1], size=count))  # Quicker to find.
        order = self._random.permutation(count)
        if self._has_sequences:
            return Sample(None, np.ones(count), self._sequences(places[order]))
        episodes, times = self._located(places)
        return Sample(None, np.ones(count), self._transitions(episodes[order], times[order]))

    def update_priorities(self, keys: object, priorities: np.ndarray) -> None:
        """Does nothing, since a log has no priorities."""

    def _located(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The episode and the time of each place, with the episodes laid end to end."""
        index = self._bounds.searchsorted(places, "right") - 1
        return self._episodes[index], places - self._bounds[index]

    def _steps(self, episodes: np.ndarray, times: np.ndarray) -> tuple[Array, Array, Array, Array]:
        """The action, reward and discount of each step, and whether it ends its episode."""
        log, settings = self._log, self._settings
        rows, ended = log.starts[episodes] + times, times >= log.transitions[episodes] - 1
        reward = learned_reward(log.rewards[rows], settings.reward_clip, settings.reward_scale)
        discount = np.float32(settings.discount) * ~(ended & log.terminated[episodes])
        return log.actions[rows], reward.astype(np.float32), discount, ended

    def _transitions(self, episodes: np.ndarray, times: np.ndarray) -> Transitions:
        log, episodes = self._log, episodes[:, None]
        times = times[:, None] + np.arange(self._settings.n_step)
        times = np.minimum(times, log.transitions[episodes] - 1)
        first, last = log.starts[episodes], log.starts[episodes + 1] - 1
        after = np.minimum(first + times + 1, last)
        actions, rewards, discounts, ended = self._steps(episodes, times)
        # Observations are given by their rows until the items have been cut.
        steps = Trajectory(first + times, actions, rewards, discounts, ended, after)
        items = np.arange(len(times))
        batch: Any = n_step_transitions(
            steps, items, np.zeros_like(items), self._settings.n_step, self._single_steps
        )
        single = batch.steps
        if single:
            single = single._replace(s_t=self._frames.at(single.s_t, first))
        s_tm1 = self._frames.at(batch.s_tm1, first[:, 0])
        s_t = self._frames.at(batch.s_t, first[:, 0])
        return batch._replace(s_tm1=s_tm1, s_t=s_t, steps=single)

    def _sequences(self, places: np.ndarray) -> Sequences:
        """Sequences that hold these places.

        No actor stored a state, so a sequence starts with its episode if that is near.
        """
        log, length, burn_in = self._log, self._settings.sequence_length, self._settings.burn_in
        times = self._located(places)[1]
        places = places - np.where(times < length, times, times % (length // 2))
        window = (places[:, None] + np.arange(-burn_in, length + 1)) % self._bounds[-1]
        episodes, times = self._located(window)
        first = log.starts[episodes]
        s = self._frames.at(first + times, first)
        if self._inputs.rewards:  # Half hide them, as in an actor, so a caller need pass none.
            shows = self._random.random(len(places)) < 0.5
            for name in self._inputs.rewards:
                s[name] = where_rows(shows, s[name], 0 * s[name])
        episodes, times = episodes[:, burn_in:-1], times[:, burn_in:-1]
        actions, rewards, discounts, ended = self._steps(episodes, times)
        is_valid = times < log.transitions[episodes]
        state = None
        if self._inputs.state_shape:
            state = np.zeros((len(places), *self._inputs.state_shape), np.float32)
        return Sequences(s, actions, rewards, discounts, ended, is_valid, state)
