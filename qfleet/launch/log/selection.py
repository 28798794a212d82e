"""Keeps the best policy of a run on a log: by play if there is an environment, or by estimates."""

import dataclasses
from typing import Any, Protocol

import numpy as np

from qfleet.launch.log.plan import OfflinePlan
from qfleet.logs.estimators.decisions import Decider
from qfleet.logs.estimators.fitted_q import FittedQ
from qfleet.logs.estimators.steps import Steps
from qfleet.logs.estimators.worth import estimate_worth, possible_returns, too_few
from qfleet.logs.log import Log
from qfleet.messages import Snapshot
from qfleet.runs.selection import PolicySelection, read_kept, set_aside, write_kept
from qfleet.system import interrupts

_ROWS_TO_CHOOSE_BY, _FITS, _UNITS = 6000, 6, 64
_ROWS_FOR_THE_VERDICT = 10_000
_SURELY = 2.0  # Standard errors.
# All fits may overrate a half-trained policy alike, where it leaves the log's states.
_SHARED_ERROR = 1 / 3  # Of its estimated lead over the logger.


class Selection(Protocol):
    @property
    def has_reached_goal(self) -> bool: ...

    def offer(self, newest: Snapshot) -> None:
        """Keeps it, if no policy has been judged yet."""

    def judge(self, newest: Snapshot) -> float | None:
        """Keeps it if it is the best, and gives its score."""

    def conclude(self, last: Snapshot) -> tuple[float | None, dict[str, Any]]:
        """The last policy's score, and the summary's entries for the kept one."""

    def close(self) -> None: ...


def is_surely_worse(newest: np.ndarray, kept: np.ndarray, log: Log) -> bool:
    """By two policies' estimates, from the same draws of the log's episodes."""
    lead = 0 if log.is_tabular else max(0, np.median(kept) - log.returns.mean())
    error = np.hypot(np.std(kept - newest, ddof=1), _SHARED_ERROR * lead)
    return bool(np.mean(kept - newest) > _SURELY * error)


class ByEstimate:
    """Estimates are noisy, so the newest policy is kept unless it is surely worse.

    The choice rests on episodes that are trained on, which show a collapse as well as any. So the
    held-out ones have no say in it, and every score that is reported comes from them.
    """

    has_reached_goal = False

    def __init__(self, plan: OfflinePlan, about: dict[str, Any], newest: Snapshot) -> None:
        self._log, self._path, self._about = plan.log, plan.directory.policy, about
        self._held_out = np.setdiff1d(np.arange(len(plan.log)), plan.training)
        self._to_score = plan.log.at_most(_ROWS_TO_CHOOSE_BY, self._held_out)
        whole = plan.training[plan.log.is_whole[plan.training]]
        self._to_choose = plan.log.at_most(_ROWS_TO_CHOOSE_BY, whole)
        self._can_judge = bool(len(self._to_score) and len(self._to_choose))
        self._decider = Decider(dataclasses.replace(plan.algorithm, is_greedy=True))
        self._best, self._draws = newest, None
        kept, score = read_kept(self._path, newest)
        if kept is not newest and kept.version:
            set_aside(self._path)
        if score is not None and self._can_judge:
            self._best, self._draws = kept, self._estimates(kept, self._to_choose)

    def offer(self, newest: Snapshot) -> None:
        if self._draws is None:
            write_kept(self._path, self._about, newest, None)
            self._best = newest

    def judge(self, newest: Snapshot) -> float | None:
        if not self._can_judge:
            self.offer(newest)
            return None
        draws = self._estimates(newest, self._to_choose)
        score = float(np.median(self._estimates(newest, self._to_score)))
        if self._draws is None or not is_surely_worse(draws, self._draws, self._log):
            write_kept(self._path, self._about, newest, score)
            self._best, self._draws = newest, draws
        return score

    def conclude(self, last: Snapshot) -> tuple[float | None, dict[str, Any]]:
        score, logged = self.judge(last), self._log.score
        log = self._log.at_most(_ROWS_FOR_THE_VERDICT, self._held_out)
        worth = too_few(log, logged)
        if len(log):
            with interrupts.allowed():
                worth = estimate_worth(log, self._decider.decisions(self._best.params, log), logged)
        entries = {"eval_return": worth.estimate, "eval_interval": worth.interval}
        return score, entries | {"eval_episodes": worth.episodes, "cannot_tell": worth.cannot_tell}

    def close(self) -> None:
        pass

    def _estimates(self, snapshot: Snapshot, sample: Log) -> np.ndarray:
        """Each policy meets the same draws of the episodes."""
        steps = Steps(sample, self._decider.decisions(snapshot.params, sample))
        draws = [FittedQ(steps, _UNITS, x).first_value() for x in range(_FITS)]
        return np.nan_to_num(draws).clip(*possible_returns(steps))


class ByPlay:
    """As in any run, with the samples that the learner has drawn in place of an actor's steps."""

    def __init__(self, plan: OfflinePlan, about: dict[str, Any], newest: Snapshot) -> None:
        assert plan.task
        self._scale = plan.config.batch_size // 4 or 1
        config = dataclasses.replace(plan.config, eval_every=1)
        steps = self._scale * newest.version
        self._selection = PolicySelection(config, plan.directory.policy, about, newest, steps)
        self._evaluator = plan.task.evaluator(self._selection.queue)
        self.offer, self.close = self._selection.offer, self._evaluator.close
        self._play()  # On a resume, the kept policy is scored again.

    @property
    def has_reached_goal(self) -> bool:
        return self._selection.has_reached_goal

    def judge(self, newest: Snapshot) -> float | None:
        self._selection.ask_if_due(newest, self._scale * newest.version)
        return self._play()

    def conclude(self, last: Snapshot) -> tuple[float | None, dict[str, Any]]:
        self._selection.wind_up(last, self._scale * last.version)
        score = self._play()
        assert self._selection.outcome
        return score, self._selection.outcome.as_summary()

    def _play(self) -> float | None:
        newest = None
        while self._evaluator.step(0):
            newest = self._selection.take_score(0) or newest
        return newest and newest.mean
