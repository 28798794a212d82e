"""Measures a run's speed, and where its time goes."""

import statistics
import time
from typing import NamedTuple

from qfleet.config.settings import Config
from qfleet.messages import BlockReport
from qfleet.runs.counters import Counters
from qfleet.runs.metrics import Row


class _Reading(NamedTuple):
    """Running totals. Two readings give the rates between them."""

    time: float
    env_steps: int
    busy_seconds: dict[str, float]

    def rates_since(self, earlier: "_Reading") -> Row:
        span = max(self.time - earlier.time, 1e-9)
        rates = {"steps_per_second": (self.env_steps - earlier.env_steps) / span}
        for role, busy in self.busy_seconds.items():
            rates[f"{role}_waiting"] = max(0.0, 1 - (busy - earlier.busy_seconds[role]) / span)
        return rates


class Meter:
    def __init__(self, config: Config, counters: Counters, started: float) -> None:
        # Local actors take turns in one thread, so their busy times add up.
        self._actors_take_turns = config.launch == "local"
        self._origin = started - counters.wall_seconds
        self._busy = {"actors": 0.0, "learner": 0.0, "evaluator": 0.0}
        self._reports: list[BlockReport] = []
        self.env_steps = counters.env_steps
        self.episodes = self._episodes_at_start = counters.episodes
        self._copies = config.actors * config.envs_per_actor
        self.reward_range = counters.reward_range
        self.checkpoint_seconds = 0.0
        self._start = self._last_row = self._read()
        self._learning_start: _Reading | None = None
        self._end: _Reading | None = None

    @property
    def wall_seconds(self) -> float:
        return time.time() - self._origin

    @property
    def episode_length(self) -> float:
        """The mean so far, and too high while few have ended."""
        return self.env_steps / max(1, self.episodes)

    @property
    def length_since_start(self) -> float:
        """About that of the episodes that have ended since the run began or resumed, or else 0."""
        episodes = self.episodes - self._episodes_at_start
        if not episodes:
            return 0
        return (self.env_steps - self._start.env_steps) / max(episodes, self._copies)

    @property
    def seconds_since_row(self) -> float:
        return time.monotonic() - self._last_row.time

    def add(
        self, reports: list[BlockReport], actors: int, learner_busy: float, evaluator_busy: float
    ) -> None:
        at_once = 1 if self._actors_take_turns else max(1, actors)
        self._reports += reports
        for report in reports:
            self.env_steps += report.env_steps
            self.episodes += len(report.episode_returns)
            rewards = (*self.reward_range, *report.reward_range)
            self.reward_range = min(rewards), max(rewards)
            self._busy["actors"] += report.busy_seconds / at_once
        self._busy |= {"learner": learner_busy, "evaluator": evaluator_busy}

    def mark_learning(self) -> None:
        """The first mark follows compilation, and begins the steady state."""
        self._learning_start = self._learning_start or self._read()

    def mark_end(self) -> None:
        self._end = self._end or self._read()

    def steady_rates(self) -> Row:
        start, end = self._learning_start, self._end or self._read()
        return end.rates_since(start if start and start.env_steps < end.env_steps else self._start)

    def take_row(self) -> Row:
        """What happened since the last row."""
        reports, self._reports = self._reports, []
        now = self._end or self._read()
        row, self._last_row = now.rates_since(self._last_row), now
        if returns := [value for report in reports for value in report.episode_returns]:
            row["episode_return"] = statistics.fmean(returns)
        if reports:
            row["epsilon"] = statistics.fmean(report.epsilon for report in reports)
            row["policy_lag"] = statistics.fmean(report.policy_lag for report in reports)
        return row

    def _read(self) -> _Reading:
        return _Reading(time.monotonic(), self.env_steps, dict(self._busy))
