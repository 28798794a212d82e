"""The counts of a run: its steps, episodes and faults, its speed, and where its time goes."""

import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from qfleet.config.settings import importance_exponent
from qfleet.learners.coordinator import Faults
from qfleet.messages import Row
from qfleet.replay.limiter import RateLimiter
from qfleet.replay.table import Saveable
from qfleet.runs.plans import EnvPlan, Plan
from qfleet.runs.saved_replay import saved_at_step


class _Reading(NamedTuple):
    """Running totals. Two readings give the rates between them."""

    time: float
    steps: int
    busy_seconds: dict[str, float]  # By role.

    def rates_since(self, earlier: "_Reading") -> Row:
        span = max(self.time - earlier.time, 1e-9)
        rates = {"steps_per_second": (self.steps - earlier.steps) / span}
        for role, busy in self.busy_seconds.items():
            rates[f"{role}_waiting"] = max(0.0, 1 - (busy - earlier.busy_seconds[role]) / span)
        return rates


class Counts:
    """The steps and the time of a run, which every loop has. A `Run` writes them down.

    A step is whatever the budget counts. Subclasses add what else their loop can tell.
    """

    def __init__(self, plan: Plan, roles: Sequence[str] = ()) -> None:
        """Each of the `roles` gets a metric for the share of the time that it waits."""
        self._origin = plan.started - plan.counters.wall_seconds
        self._incarnation = plan.counters.incarnation
        self._busy = dict.fromkeys(roles, 0.0)
        self.steps = plan.counters.env_steps
        self.checkpoint_seconds = 0.0
        self.reward_range: tuple[float, float] | None = None  # None for a loop that does not act.
        self._start = self._last_row = self._read()
        self._learning_start: _Reading | None = None
        self._end: _Reading | None = None

    @property
    def wall_seconds(self) -> float:
        return time.time() - self._origin

    @property
    def seconds_since_row(self) -> float:
        return time.monotonic() - self._last_row.time

    @property
    def episode_length(self) -> float:
        """The mean so far, which is too high while few have ended. 0 if nothing acts."""
        return 0

    @property
    def length_since_start(self) -> float:
        """About that of the episodes that have ended since the run began or resumed, or else 0."""
        return 0

    def refresh(self, learner_busy_seconds: float, evaluator_busy_seconds: float) -> None:
        """Brings the counts up to date."""

    def paused(self) -> contextlib.AbstractContextManager[object]:
        """Holds the loop still, so that a checkpoint's counts, learner and replay agree."""
        return contextlib.nullcontext()

    def note_rewound(self, steps: int) -> None:
        """Notes that so many steps were logged after the checkpoint that the run starts from."""

    def mark_learning(self) -> None:
        """The first mark follows compilation, and begins the steady state."""
        self._learning_start = self._learning_start or self._read()

    def mark_end(self) -> None:
        self._end = self._end or self._read()

    def totals(self) -> Row:
        """The entries of both rows and the summary, beside the steps."""
        return {"wall_seconds": self.wall_seconds}

    def take_row(self) -> Row:
        """What has happened since the last row."""
        now = self._end or self._read()
        row = now.rates_since(self._last_row)
        self._last_row = now
        return row

    def summary(self) -> dict[str, Any]:
        """The rates of the steady state or, if no step was taken in it, of the whole run."""
        end, start = self._end or self._read(), self._learning_start
        if start is None or start.steps >= end.steps:
            start = self._start
        return dict(end.rates_since(start))

    def to_store(self) -> dict[str, Any]:
        """The fields of a checkpoint's `Counters` that come from the counts."""
        return {
            "env_steps": self.steps,
            "wall_seconds": self.wall_seconds,
            "incarnation": self._incarnation,
        }

    def _read(self) -> _Reading:
        return _Reading(time.monotonic(), self.steps, dict(self._busy))


class ActingCounts(Counts):
    """The counts of a run that acts in an environment. Its loop adds blocks and episodes."""

    reward_range: tuple[float, float]  # Always holds 0.

    def __init__(self, plan: EnvPlan, limiter: RateLimiter, replay: Saveable) -> None:
        """On a resume, this restores the `limiter` to suit what `replay` now holds."""
        super().__init__(plan, roles=("actors", "learner", "evaluator"))
        counters = plan.counters
        self._config = plan.config
        self._limiter = limiter
        if plan.checkpoint:
            limiter.restore(counters.limiter, size=len(replay) * plan.task.layout.period)
        self._earlier_faults = Faults(**counters.faults)
        self._earlier_faults.dropped_transitions += _missing_from_replay(plan, limiter.size)
        self._earlier_faults.learner_restarts += plan.is_restart
        self.episodes = self._episodes_at_start = self._episodes_at_row = counters.episodes
        self.reward_range = counters.reward_range
        self._returns: list[float] = []  # These three are since the last row.
        self._epsilons: list[float] = []
        self._policy_lags: list[int] = []

    @property
    def actors(self) -> int:
        return 1

    @property
    def episode_length(self) -> float:
        return self.steps / max(1, self.episodes)

    @property
    def length_since_start(self) -> float:
        episodes = self.episodes - self._episodes_at_start
        if not episodes:
            return 0
        copies = self._config.actors * self._config.envs_per_actor
        return (self.steps - self._start.steps) / max(episodes, copies)

    def add_block(
        self, steps: int, epsilon: float, policy_lag: int = 0, busy_seconds: float = 0
    ) -> None:
        self.steps += steps
        self._epsilons.append(epsilon)
        self._policy_lags.append(policy_lag)
        self._busy["actors"] += busy_seconds

    def add_episodes(self, count: int, total_return: float) -> None:
        self.episodes += count
        self._returns.append(total_return)

    def add_rewards(self, lowest: float, highest: float) -> None:
        self.reward_range = min(self.reward_range[0], lowest), max(self.reward_range[1], highest)

    def faults(self, if_stopped_now: bool = False) -> Faults:
        """What failures have cost. `if_stopped_now` adds what a restart from here would lose."""
        return self._earlier_faults

    def refresh(self, learner_busy_seconds: float, evaluator_busy_seconds: float) -> None:
        self._busy["learner"] = learner_busy_seconds
        self._busy["evaluator"] = evaluator_busy_seconds

    def note_rewound(self, steps: int) -> None:
        self._earlier_faults.rewound_steps += steps

    def totals(self) -> Row:
        return {
            "episodes": self.episodes,
            **super().totals(),
            "checkpoint_seconds": self.checkpoint_seconds,
            "samples_per_insert": self._limiter.achieved_ratio,
            **dataclasses.asdict(self.faults()),
        }

    def take_row(self) -> Row:
        row = super().take_row()
        if episodes := self.episodes - self._episodes_at_row:
            row["episode_return"] = math.fsum(self._returns) / episodes
        if self._epsilons:
            row["epsilon"] = statistics.fmean(self._epsilons)
            row["policy_lag"] = statistics.fmean(self._policy_lags)
        self._episodes_at_row = self.episodes
        self._returns, self._epsilons, self._policy_lags = [], [], []
        row["actors"] = self.actors
        row["replay_size"] = self._replay_size
        row["importance_exponent"] = importance_exponent(self._config, self.steps)
        return row

    def to_store(self) -> dict[str, Any]:
        return {
            **super().to_store(),
            "episodes": self.episodes,
            "reward_range": self.reward_range,
            "replay_size": self._replay_size,
            "limiter": self._limiter.save(),
            "faults": dataclasses.asdict(self.faults(if_stopped_now=True)),
        }

    @property
    def _replay_size(self) -> int:
        return min(self._limiter.size, self._config.max_replay_size)


def _missing_from_replay(plan: EnvPlan, size: int) -> int:
    """The transitions that the checkpoint counted, and that a table of this size lacks."""
    counters = plan.counters
    missing = max(0, counters.replay_size - size)
    if plan.saved_replay and size >= plan.config.max_replay_size:
        # A full table lacks nothing in number, but it may be older than the checkpoint.
        saved_at = saved_at_step(plan.saved_replay) or counters.env_steps
        missing = max(missing, min(size, counters.env_steps - saved_at))
    return missing
