"""The adder for an environment in which several decision makers act, each at its own times."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from qfleet.actors.adders import Adder, Priority
from qfleet.envs.batched import Step
from qfleet.envs.spec import Observation
from qfleet.envs.timing import EVERYONE, Events, checked_durations
from qfleet.losses.returns import learned_reward
from qfleet.replay.table import Block

# Nobody says that a decision maker has left. It has, once the discount since its last decision is
# this small, or others have made so many.
_NEGLIGIBLE, _LONGEST_ABSENCE = 1e-3, 10_000


@dataclasses.dataclass
class _Open:
    """A decision whose transition is yet to be closed."""

    s_tm1: int
    a_tm1: int
    extras: np.ndarray | None
    step: int  # Of its environment.
    time: float  # In units of the discount.
    reward: float = 0.0
    later_decisions: int = 0  # Of its own stream.


class _Episode:
    """The open decisions of each stream in one environment, oldest first."""

    def __init__(self, gamma: float) -> None:
        self.gamma, self.is_timed = gamma, False
        self.streams: dict[int, list[_Open]] = {}
        self.deciding: int | None = 0
        self.steps = 0
        self.time = 0.0

    def discount(self, decision: _Open, delay: float = 0) -> float:
        """From the decision until now. Without times, each decision of its own stream is a step."""
        if self.is_timed:
            return self.gamma ** (self.time + delay - decision.time)
        return self.gamma**decision.later_decisions

    def has_left(self, stream: int) -> bool:
        last = self.streams[stream][-1]
        return self.steps - last.step > _LONGEST_ABSENCE or self.discount(last) < _NEGLIGIBLE


class StreamAdder(Adder):
    """Makes n-step transitions, each from one decision maker's own decisions and rewards.

    They enter replay at the largest priority so far.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        gammas = np.broadcast_to(self._discount, len(self._numbers)).tolist()
        self._episodes = [_Episode(gamma) for gamma in gammas]
        self._closed: list[tuple[_Open, float, int]] = []  # With the discount and `s_t`.

    def add(
        self,
        actions: np.ndarray,
        step: Step,
        state: np.ndarray | None = None,
        extras: np.ndarray | None = None,
    ) -> None:
        s_tm1, s_t = self._numbers[:, 0].tolist(), self._number(step.observation)
        self._numbers = s_t[:, None]
        durations = [None] * len(s_t)
        if self._time_unit and step.duration is not None:
            durations = (
                checked_durations(step.duration, self._time_unit) / self._time_unit
            ).tolist()
        assert step.events is not None
        for env, (episode, events) in enumerate(zip(self._episodes, step.events, strict=True)):
            if step.taken[env]:
                own = None if extras is None else extras[env]
                decision = _Open(s_tm1[env], actions[env], own, episode.steps, episode.time)
                if episode.deciding is not None:
                    episode.streams.setdefault(episode.deciding, []).append(decision)
                self._follow(episode, events, durations[env])
                self._end(episode, events.ended, s_t[env])
            if not step.ended[env]:
                self._arrive(episode, events, int(s_t[env]))
            elif not step.discount[env]:
                self._end(episode, list(episode.streams), s_t[env])
            if step.ended[env]:  # What a time limit has left open has no next observation.
                self._episodes[env] = _Episode(episode.gamma)

    def restart(self, first: Observation) -> None:
        self._numbers = self._number(first)[:, None]
        self._episodes = [_Episode(x.gamma) for x in self._episodes]

    def build(self, q_values: Sequence[np.ndarray] = (), priority: Priority | None = None) -> Block:
        oldest = int(self._numbers.min())
        for episode, newest in zip(self._episodes, self._numbers[:, 0], strict=True):
            self._end(episode, list(filter(episode.has_left, episode.streams)), newest)
            oldest = min([oldest, *(window[0].s_tm1 for window in episode.streams.values())])
        closed, self._closed = self._closed, []
        columns = {
            "s_tm1": np.array([x.s_tm1 for x, _, _ in closed], int),
            "a_tm1": np.array([x.a_tm1 for x, _, _ in closed], int),
            "r_t": np.array([x.reward for x, _, _ in closed], float),
            "discount_t": np.array([discount for _, discount, _ in closed], float),
            "s_t": np.array([s_t for _, _, s_t in closed], int),
        }
        if "extras" in self._layout.fields:
            shape = np.dtype(self._layout.fields["extras"]).shape
            columns["extras"] = np.reshape([x.extras for x, _, _ in closed], (-1, *shape))
        return self._block(columns, None, oldest)

    def _follow(self, episode: _Episode, events: Events, duration: float | None) -> None:
        """Pays the open decisions, and moves the clock on to the end of the step."""
        unit, streams = self._time_unit or 1, episode.streams
        episode.is_timed = duration is not None
        for stream, amount, delay in events.payments:
            reward = float(
                learned_reward(np.float64(amount), self._reward_clip, self._reward_scale)
            )
            for window in streams.values() if stream == EVERYONE else [streams.get(stream, [])]:
                for decision in window:
                    decision.reward += reward * episode.discount(decision, delay / unit)
        episode.time += duration or 0
        episode.steps += 1

    def _arrive(self, episode: _Episode, events: Events, s_t: int) -> None:
        """Notes that a stream is to decide, which closes its decision of n steps before."""
        window = episode.streams.pop(events.stream, [])
        episode.deciding = None if events.is_final else events.stream
        for decision in window:
            decision.later_decisions += 1
            if events.is_final or decision.later_decisions == self._n_step:
                goes_on = not (events.is_final and self._truncation_ends)
                self._closed.append((decision, goes_on * episode.discount(decision), s_t))
            else:
                episode.streams.setdefault(events.stream, []).append(decision)

    def _end(self, episode: _Episode, streams: Sequence[int], newest: int) -> None:
        """Nothing follows these, so the `newest` observation serves only for its `Totals`."""
        for stream in streams:
            self._closed += [(x, 0.0, newest) for x in episode.streams.pop(stream, ())]
