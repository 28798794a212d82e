"""Keeps a run's directory up to date, whatever loop does the learning."""

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Sequence
from typing import Any, Protocol

from qfleet.agents.support import EdgeWatch
from qfleet.config.learning import importance_exponent
from qfleet.learners.coordinator import Coordinator, Faults
from qfleet.learners.devices import Devices
from qfleet.learners.update import LearnerState
from qfleet.messages import Listener, Snapshot
from qfleet.replay.limiter import RateLimiter
from qfleet.replay.table import Saveable
from qfleet.runs.checkpoints import save_checkpoint
from qfleet.runs.counters import Counters
from qfleet.runs.diagnosis import Diagnosis
from qfleet.runs.meter import Meter
from qfleet.runs.metrics import MetricsLog, Row, is_row_due
from qfleet.runs.plan import Plan
from qfleet.runs.policy_file import describe_policy
from qfleet.runs.saved_replay import ReplaySaver, saved_at_step
from qfleet.runs.selection import Outcome, PolicySelection
from qfleet.system.malloc import release_freed_memory


class Learning(Protocol):
    """What the records need from a learner."""

    devices: Devices
    snapshot: Snapshot
    metrics: dict[str, float]
    has_failed: bool  # It has diverged, or a call failed: its state must not be saved.

    @property
    def busy_seconds(self) -> float: ...

    def finish(self) -> None: ...

    def save(self) -> LearnerState: ...


class Records:
    """Metrics, evaluations, checkpoints and the summary, and the coordinator that counts for them.

    The caller has claimed the directory, and calls `checkpoint_if_due`.
    """

    def __init__(
        self,
        plan: Plan,
        listener: Listener,
        learner: Learning,
        table: Saveable,
        limiter: RateLimiter,
        counters: Counters,
    ) -> None:
        config, directory = self._config, self._directory = plan.config, plan.directory
        self._listener = listener
        self._learner = learner
        self._limiter = limiter
        self._run_id = plan.run_id
        self._about = describe_policy(config, plan.task.spec)
        self._unlogged: Row = {}
        self._edge_watch = EdgeWatch()
        self._diagnosis = Diagnosis(config)
        self.stopped_by: str | None = None  # The setting that has ended the run before its budget.
        self._checkpointing = threading.Lock()  # `close` may come from another thread.
        if plan.checkpoint:
            limiter.restore(counters.limiter, size=len(table) * plan.task.layout.period)
        self._log = MetricsLog(directory, counters)
        faults = Faults(**counters.faults)
        faults.dropped_transitions += self._missing_from_replay(plan, counters)
        faults.learner_restarts += plan.is_restart
        faults.rewound_steps += self._log.rewound_steps
        snapshot = learner.snapshot
        self.coordinator = Coordinator(
            budget=config.steps,
            actors=config.actors,
            limiter=limiter,
            snapshot=snapshot,
            env_steps=counters.env_steps,
            incarnation=counters.incarnation,
            faults=faults,
            is_held=snapshot.version < plan.pretraining_steps,
        )
        self.selection = PolicySelection(
            config,
            directory.policy,
            self._about,
            snapshot,
            counters.env_steps,
            bool(plan.task.spec.players),
        )
        self._meter = Meter(config, counters, plan.started)
        self._replay_saver = ReplaySaver(directory.checkpoints, config, table, plan.run_id)
        self._save_learner()

    @property
    def is_done(self) -> bool:
        return self.selection.outcome is not None

    @property
    def is_checkpoint_due(self) -> bool:
        is_training = self._meter.env_steps < self.coordinator.budget
        seconds = time.monotonic() - self._last_checkpoint
        return is_training and 0 < self._config.checkpoint_every <= seconds

    @property
    def is_replay_due(self) -> bool:
        return self._replay_saver.is_due

    def update(self, has_learned: bool, timeout: float) -> None:
        """Does whatever is due. Once the budget is spent, it waits that long for a score."""
        if has_learned:  # JSON has no NaN, which a head's own metric may be.
            self._unlogged |= {k: x for k, x in self._learner.metrics.items() if math.isfinite(x)}
        is_finished = self.coordinator.is_finished()
        if (score := self.selection.take_score(timeout if is_finished else 0)) is not None:
            self._unlogged |= {"eval_return": score.mean, **self.selection.metrics}
        if self.selection.has_reached_goal:
            self.end_early("stop_at_return")
        self._measure()
        if length := self._meter.length_since_start:
            self.selection.note_episodes(length)
        if is_finished:
            self._learner.finish()
            self._meter.mark_end()
            self.selection.wind_up(self._learner.snapshot, self._meter.env_steps)
        elif self._meter.env_steps < self.coordinator.budget:  # The last row waits for a score.
            self.do_periodic_work()

    def do_periodic_work(self) -> None:
        meter = self._meter
        self.selection.ask_if_due(self._learner.snapshot, meter.env_steps, meter.episode_length)
        since_row = meter.seconds_since_row, meter.env_steps - self._log.last_env_steps
        if "eval_return" in self._unlogged or is_row_due(*since_row, self._config.steps):
            self._log_row()
            if self._directory.stop_request.exists():
                self.end_early("on_metrics")

    def end_early(self, setting: str) -> None:
        self.stopped_by = self.stopped_by or setting
        self.coordinator.end_early()

    def checkpoint(self, with_replay: bool) -> None:
        started = time.monotonic()
        with self._checkpointing:
            try:
                self._log_row()
            finally:  # The user's callback may raise.
                with self.coordinator.paused():  # So that counters and table agree.
                    self._measure()
                    self._save_learner()
                    if with_replay:
                        self._replay_saver.save(self._meter.env_steps)
        release_freed_memory()
        self._meter.checkpoint_seconds += time.monotonic() - started

    def close(self) -> None:
        """Takes a last checkpoint, unless the learner has failed."""
        self.coordinator.close()
        with contextlib.closing(self._log):
            if self._learner.has_failed:
                return
            self._measure()
            self.checkpoint(with_replay=True)
            if self.selection.outcome:
                self._directory.write_summary(self._summary(self.selection.outcome))

    def _summary(self, outcome: Outcome) -> dict[str, Any]:
        if not self.stopped_by:
            self._diagnosis.check_end(self._totals(), self._meter.reward_range, outcome)
        return {
            **self._totals(),
            **self._meter.steady_rates(),
            **outcome.as_summary(),
            "diagnoses": self._diagnosis.findings,
            "stopped_by": self.stopped_by,
            "learner_device": self._learner.devices.platform,
        }

    @property
    def _replay_size(self) -> int:
        return min(self._limiter.size, self._config.max_replay_size)

    def _missing_from_replay(self, plan: Plan, counters: Counters) -> int:
        missing = max(0, counters.replay_size - self._limiter.size)
        if plan.saved_replay and self._limiter.size >= self._config.max_replay_size:
            # A full table lacks nothing in number, but it may be older than the checkpoint.
            saved_at = saved_at_step(plan.saved_replay) or counters.env_steps
            missing = max(missing, min(self._limiter.size, counters.env_steps - saved_at))
        return missing

    def _measure(self) -> None:
        reports = self.coordinator.take_reports()
        busy = (self._learner.busy_seconds, self.selection.busy_seconds)
        self._meter.add(reports, self.coordinator.actor_count, *busy)
        if self._learner.metrics:
            self._meter.mark_learning()

    def _log_row(self) -> None:
        if self._meter.env_steps <= self._log.last_env_steps:
            return
        row = {
            **self._totals(),
            **self._meter.take_row(),
            "actors": self.coordinator.actor_count,
            "replay_size": self._replay_size,
            "importance_exponent": importance_exponent(self._config, self._meter.env_steps),
            **self._unlogged,
        }
        self._unlogged = {}
        self._log.write(row)
        self._edge_watch.check(row)
        self._diagnosis.check_row(row, self._meter.reward_range)
        self._listener(row)

    def _save_learner(self) -> None:
        state = self._learner.save()
        counters = Counters(
            env_steps=self._meter.env_steps,
            episodes=self._meter.episodes,
            wall_seconds=self._meter.wall_seconds,
            incarnation=self.coordinator.incarnation,
            **self._log.durable_position(),
            reward_range=self._meter.reward_range,
            replay_size=self._replay_size,
            run_id=self._run_id,
            limiter=self._limiter.save(),
            faults=dataclasses.asdict(self.coordinator.faults(if_stopped_now=True)),
        )
        save_checkpoint(self._directory, state, counters, self._about)
        self.selection.offer(Snapshot(int(state.steps), state.params))
        self._last_checkpoint = time.monotonic()

    def _totals(self) -> Row:
        return {
            "env_steps": self._meter.env_steps,
            "learner_steps": self._learner.snapshot.version,
            "episodes": self._meter.episodes,
            "wall_seconds": self._meter.wall_seconds,
            "checkpoint_seconds": self._meter.checkpoint_seconds,
            "samples_per_insert": self._limiter.achieved_ratio,
            **dataclasses.asdict(self.coordinator.faults()),
        }


def checkpoint_if_due(runs: Sequence[Records]) -> None:
    """Runs that train together are saved at one step, so that they can resume together."""
    if runs[0].is_checkpoint_due:
        with_replay = all(records.is_replay_due for records in runs)
        for records in runs:
            records.checkpoint(with_replay)
