"""Has the policy evaluated as it learns, and keeps the best in `policy.safetensors`."""

import enum
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qfleet.data.tensors import DamagedFile, read_tensors, write_tensors
from qfleet.errors import notify
from qfleet.learners.evaluations import EvaluationQueue
from qfleet.messages import EvaluationJob, Snapshot
from qfleet.seeds import derive_seed
from qfleet.settings.config import Config


class _Stage(enum.Enum):
    TRAINING = enum.auto()
    EVALUATING_LAST = enum.auto()
    EVALUATING_BEST = enum.auto()  # Again, since the score that made it best is an overestimate.


def mean_of_worst(returns: Sequence[float], share: float) -> float:
    """The conditional value at risk. A return that the share cuts through counts in part."""
    count = share * len(returns)
    return math.fsum(x * min(1, max(0, count - i)) for i, x in enumerate(sorted(returns))) / count


class PolicySelection:
    """The best policy is that by the measure that it acts on: the mean, unless `cvar` is set."""

    def __init__(
        self, config: Config, path: Path, about: dict[str, Any], newest: Snapshot, env_steps: int
    ) -> None:
        self._config = config
        self._path = path
        self._about = about
        self._stage = _Stage.TRAINING
        self._last_asked = env_steps
        self._best, self._best_score = self._read_best(newest)
        self.queue = EvaluationQueue()
        self.busy_seconds = 0.0
        self.fresh_score: float | None = None

    def ask_if_due(self, newest: Snapshot, env_steps: int) -> None:
        """A slow evaluator makes evaluations rarer; it never holds up training."""
        period = self._config.eval_every
        if period and env_steps // period > self._last_asked // period and self.queue.is_idle:
            self._ask(newest, env_steps)

    def rescore_best(self, env_steps: int) -> None:
        """For when the stored score is of another task or measure, and so no bar to go by."""
        if self._best_score is not None:
            self._best_score = -math.inf
            self._ask(self._best, env_steps)

    def wind_up(self, last: Snapshot, env_steps: int) -> None:
        """Call until there is a `fresh_score`."""
        if self.queue.is_idle and self._stage is _Stage.TRAINING:
            self._stage = _Stage.EVALUATING_LAST
            self._ask(last, env_steps)
        elif self.queue.is_idle and self._stage is _Stage.EVALUATING_LAST:
            self._stage = _Stage.EVALUATING_BEST
            self._ask(self._best, env_steps)

    def take_score(self, timeout: float) -> float | None:
        """The mean return of the newest parameters, when an evaluation of them has just ended."""
        evaluation = self.queue.take_result(timeout)
        if evaluation is None:
            return None
        self.busy_seconds += evaluation.busy_seconds
        # Any further episodes were played with the rewards hidden, and only help to choose.
        mean = statistics.fmean(evaluation.returns[: self._config.eval_episodes])
        if self._stage is _Stage.EVALUATING_BEST:
            self.fresh_score = mean
            return None
        was_rescoring = self._best_score == -math.inf
        self.offer(evaluation.snapshot, evaluation.returns)
        return None if was_rescoring else mean

    def offer(self, snapshot: Snapshot, returns: Sequence[float] = ()) -> None:
        """A tie goes to the later policy. One with no returns is kept only until one has."""
        score = mean_of_worst(returns, self._config.own.get("cvar", 1)) if returns else None
        if self._best_score is None or (score is not None and score >= self._best_score):
            mean = statistics.fmean(returns) if returns else None
            about = self._about | {"eval_return": mean, "learner_steps": snapshot.version}
            write_tensors(self._path, {"params": snapshot.params}, about)
            self._best, self._best_score = snapshot, score

    def _ask(self, snapshot: Snapshot, env_steps: int) -> None:
        self._last_asked = env_steps
        seed = derive_seed(self._config.seed, self._stage.name, env_steps)
        self.queue.ask(EvaluationJob(seed, snapshot))

    def _read_best(self, newest: Snapshot) -> tuple[Snapshot, float | None]:
        if not self._path.exists():
            return newest, None
        try:
            saved = read_tensors(self._path)
        except DamagedFile as error:
            notify(f"{error} The checkpoint's policy takes its place.")
            return newest, None
        params = saved.as_nest(newest.params, "params/")
        return Snapshot(saved.about["learner_steps"], params), saved.about["eval_return"]
