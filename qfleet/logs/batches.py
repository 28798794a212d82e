"""Draws an agent's items from a log, uniformly."""

from typing import Any

import numpy as np

from qfleet.agents.algorithm import Algorithm
from qfleet.envs.spec import LAST_ACTION, LAST_REWARD, Observation
from qfleet.logs.log import Log
from qfleet.losses.returns import learned_reward
from qfleet.replay.items import Trajectory, Transitions, n_step_transitions
from qfleet.replay.sequences import Sequences
from qfleet.replay.table import Sample


def shown_at(log: Log, algorithm: Algorithm, rows: np.ndarray, first: np.ndarray) -> Observation:
    """What an actor would have seen at these rows. `first` is where each one's episode starts."""
    frames = np.maximum(rows[..., None] + np.arange(1 - algorithm.frame_stack, 1), first[..., None])
    shown = {name: x.take(frames, axis=0) for name, x in log.observations.items()}
    if algorithm.last_action_shape is not None:
        begins = frames == first[..., None]
        shown[LAST_ACTION] = log.actions[frames - 1].clip(min=0)
        shown[LAST_REWARD] = log.rewards[frames - 1].astype(np.float32)
        shown[LAST_ACTION][begins], shown[LAST_REWARD][begins] = -1, 0
    return shown


class LogBatches:
    """A source of batches for the learner, from these `episodes` alone."""

    def __init__(self, log: Log, episodes: np.ndarray, algorithm: Algorithm) -> None:
        self._log, self._algorithm, self._settings = log, algorithm, algorithm.agent.settings
        self._episodes = episodes
        self._has_sequences = algorithm.agent.items == "sequences"
        # In a sequence, an episode's last observation has a place too.
        lengths = np.diff(log.starts) if self._has_sequences else log.transitions
        self._bounds = np.concatenate([[0], lengths[episodes].cumsum()])

    def seed(self, seed: int) -> None:
        """Comes before the first sample."""
        self._random = np.random.default_rng(seed)

    def sample(self, count: int) -> Sample:
        places = np.sort(self._random.integers(self._bounds[-1], size=count))  # Quicker to find.
        order = self._random.permutation(count)
        if self._has_sequences:
            return Sample(None, np.ones(count), self._sequences(places[order]))
        episodes, times = self._located(places)
        return Sample(None, np.ones(count), self._transitions(episodes[order], times[order]))

    def update_priorities(self, keys: Any, priorities: np.ndarray) -> None:
        """A log has none."""

    def _located(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The episode and the time of each place, with the episodes laid end to end."""
        index = self._bounds.searchsorted(places, "right") - 1
        return self._episodes[index], places - self._bounds[index]

    def _steps(self, episodes: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each one's action, reward, discount, and whether it ends the episode."""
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
        steps = Trajectory._make([first + times, *self._steps(episodes, times), after, None])
        items = np.arange(len(times))
        batch = n_step_transitions(
            steps, items, 0 * items, self._settings.n_step, self._algorithm.agent.steps()
        )
        if single := batch.steps:
            single = single._replace(s_t=shown_at(log, self._algorithm, single.s_t, first))
        s_tm1, s_t = (
            shown_at(log, self._algorithm, x, first[:, 0]) for x in (batch.s_tm1, batch.s_t)
        )
        return batch._replace(s_tm1=s_tm1, s_t=s_t, steps=single)

    def _sequences(self, places: np.ndarray) -> Sequences:
        """No actor stored a state. So a sequence starts with its episode, if that is near."""
        log, length, burn_in = self._log, self._settings.sequence_length, self._settings.burn_in
        times = self._located(places)[1]
        places = places - np.where(times < length, times, times % (length // 2))
        window = (places[:, None] + np.arange(-burn_in, length + 1)) % self._bounds[-1]
        episodes, times = self._located(window)
        first = log.starts[episodes]
        s = shown_at(log, self._algorithm, first + times, first)
        if LAST_REWARD in s:  # As actors do, so that a caller need not pass rewards.
            s[LAST_REWARD] *= self._random.random((len(places), 1, 1)) < 0.5
        episodes, times = episodes[:, burn_in:-1], times[:, burn_in:-1]
        shape = self._algorithm.state_shape
        state = shape and np.zeros((len(places), *shape), np.float32)
        is_valid = times < log.transitions[episodes]
        return Sequences._make([s, *self._steps(episodes, times), is_valid, state, None, None])
