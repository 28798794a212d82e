"""`Run`, which keeps a run's directory up to date for whatever loop does the learning."""

import contextlib
import math
import threading
import time
from collections.abc import Sequence
from typing import Any, Protocol

from qfleet.agents.algorithm import AgentWarning
from qfleet.learners.devices import Devices
from qfleet.learners.update import LearnerState
from qfleet.messages import Listener, Row, Snapshot
from qfleet.replay.table import Saveable
from qfleet.runs.checkpoints import Counters, save_checkpoint
from qfleet.runs.counts import Counts
from qfleet.runs.diagnosis import Diagnosis
from qfleet.runs.metrics import MetricsLog, is_row_due
from qfleet.runs.plans import Plan
from qfleet.runs.saved_replay import ReplaySaver
from qfleet.runs.selection import Outcome, Selection
from qfleet.system.malloc import release_freed_memory


class Learning(Protocol):
    """A learner, as its `Run` sees it."""

    devices: Devices
    snapshot: Snapshot
    metrics: dict[str, float]
    has_failed: bool  # It has diverged, or a call failed: its state must not be saved.

    @property
    def busy_seconds(self) -> float: ...

    def finish(self) -> None:
        """Waits for any call that is under way."""

    def save(self) -> LearnerState: ...


class Run:
    """The metrics, checkpoints, kept policy and summary of one run, and the decision to stop it.

    A loop claims the directory, and supplies a learner, its counts and a selection. It then calls
    `update` and `checkpoint_if_due` until the run `is_done`, and `close` whatever happens. The
    first checkpoint is taken at once.
    """

    def __init__(
        self,
        plan: Plan,
        listener: Listener,
        learner: Learning,
        counts: Counts,
        selection: Selection,
        replay: Saveable | None = None,
    ) -> None:
        self._plan = plan
        self._listener = listener
        self._learner = learner
        self._counts = counts
        self._selection = selection
        self._replay_saver = None
        if replay is not None:
            root = plan.directory.checkpoints
            self._replay_saver = ReplaySaver(root, plan.config, replay, plan.run_id)
        self._about = plan.policy_description
        self._unlogged: Row = {}
        self._warning = AgentWarning(plan.algorithm.agent)
        self._diagnosis = Diagnosis(plan.config)
        self._checkpointing = threading.Lock()  # `close` may come from another thread.
        self.stopped_by: str | None = None  # The setting that has ended the run before its budget.
        self._log = MetricsLog(plan.directory, plan.counters)
        counts.note_rewound(self._log.rewound_steps)
        self._save_learner()

    @property
    def is_training(self) -> bool:
        """Whether there are steps left to take."""
        return self.stopped_by is None and self._counts.steps < self._plan.config.steps

    @property
    def is_done(self) -> bool:
        """Whether the final scores are in."""
        return self._selection.outcome is not None

    @property
    def is_checkpoint_due(self) -> bool:
        seconds = time.monotonic() - self._last_checkpoint
        return self.is_training and 0 < self._plan.config.checkpoint_every <= seconds

    @property
    def is_replay_due(self) -> bool:
        return self._replay_saver is not None and self._replay_saver.is_due

    def update(self, has_learned: bool, is_finished: bool, timeout: float = 0) -> None:
        """Takes in what has happened, and does whatever is due but a checkpoint.

        `is_finished` says that the loop will neither act nor learn again. The final evaluations
        then begin, and a call waits up to `timeout` seconds for a score.
        """
        if has_learned:  # JSON has no NaN, which a head's own metric may be.
            metrics = self._learner.metrics
            self._unlogged |= {name: x for name, x in metrics.items() if math.isfinite(x)}
        self._take_scores(timeout if is_finished else 0)
        self._measure()
        if length := self._counts.length_since_start:
            self._selection.note_episodes(length)
        if is_finished:
            self._learner.finish()
            self._counts.mark_end()
            self._selection.wind_up(self._learner.snapshot, self._counts.steps)
            self._take_scores(0)
        elif self.is_training:  # The last row waits for the last score.
            self.evaluate_and_log()

    def evaluate_and_log(self) -> None:
        """Asks for an evaluation and writes a row, if they are due."""
        counts = self._counts
        self._selection.ask_if_due(self._learner.snapshot, counts.steps, counts.episode_length)
        self._take_scores(0)
        new_steps = counts.steps - self._log.last_env_steps
        is_due = is_row_due(counts.seconds_since_row, new_steps, self._plan.config.steps)
        if is_due or "eval_return" in self._unlogged:
            self._log_row()
            if self._plan.directory.stop_request.exists():
                self.stop("on_metrics")

    def stop(self, setting: str) -> None:
        """Ends training before its budget. The summary names the first setting that asked."""
        self.stopped_by = self.stopped_by or setting

    def checkpoint(self, with_replay: bool) -> None:
        started = time.monotonic()
        with self._checkpointing:
            try:
                self._log_row()
            finally:  # The user's callback may raise.
                with self._counts.paused():
                    self._measure()
                    self._save_learner()
                    if with_replay and self._replay_saver:
                        self._replay_saver.save(self._counts.steps)
        release_freed_memory()
        self._counts.checkpoint_seconds += time.monotonic() - started

    def close(self) -> None:
        """Takes a last checkpoint unless the learner has failed, and writes any summary."""
        with contextlib.closing(self._log):
            if self._learner.has_failed:
                return
            self._measure()
            self.checkpoint(with_replay=True)
            if self.is_done:
                self._plan.directory.write_summary(self._summary())

    def _take_scores(self, timeout: float) -> None:
        """Also follows each request, since a selection that needs no evaluator answers at once."""
        self._unlogged |= self._selection.take_scores(timeout)
        if self._selection.has_reached_goal:
            self.stop("stop_at_return")

    def _measure(self) -> None:
        self._counts.refresh(self._learner.busy_seconds, self._selection.busy_seconds)
        if self._learner.metrics:
            self._counts.mark_learning()

    def _totals(self) -> Row:
        return {
            "env_steps": self._counts.steps,
            "learner_steps": self._learner.snapshot.version,
            **self._counts.totals(),
        }

    def _log_row(self) -> None:
        if self._counts.steps <= self._log.last_env_steps:
            return
        row = {**self._totals(), **self._counts.take_row(), **self._unlogged}
        self._unlogged = {}
        self._log.write(row)
        self._warning.check(row)
        if self._counts.reward_range is not None:
            self._diagnosis.check_row(row, self._counts.reward_range)
        self._listener(row)

    def _save_learner(self) -> None:
        state = self._learner.save()
        counters = Counters(
            run_id=self._plan.run_id,
            simulator_steps=self._plan.step_account.spent,
            **self._counts.to_store(),
            **self._log.durable_position(),
        )
        save_checkpoint(self._plan.directory, state, counters, self._about)
        self._selection.offer(Snapshot(int(state.steps), state.params))
        self._last_checkpoint = time.monotonic()

    def _summary(self) -> dict[str, Any]:
        outcome, rewards = self._selection.outcome, self._counts.reward_range
        assert outcome is not None
        # A diagnosis rests on a whole budget of acting, and on scores from play.
        is_whole = self.stopped_by in (None, "max_simulator_steps")
        if is_whole and rewards is not None and isinstance(outcome, Outcome):
            self._diagnosis.check_end(self._totals(), rewards, outcome)
        if isinstance(outcome, Outcome):
            self._diagnosis.check_limits(outcome)
        return {
            **self._totals(),
            "simulator_steps": self._plan.step_account.spent,
            **self._counts.summary(),
            **outcome.as_summary(),
            "diagnoses": self._diagnosis.findings,
            "advice": self._diagnosis.advice,
            "stopped_by": self.stopped_by,
            "learner_device": self._learner.devices.platform,
        }


def checkpoint_if_due(runs: Sequence[Run]) -> None:
    """Saves runs that train together at one step, so that they can resume together."""
    if runs[0].is_checkpoint_due:
        with_replay = all(run.is_replay_due for run in runs)
        for run in runs:
            run.checkpoint(with_replay)
