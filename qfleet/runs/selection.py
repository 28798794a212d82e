"""The choice of the kept policy: evaluations during training, and the final scores."""

import enum
import math
import statistics
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from qfleet.actors.scores import Score, needs_search
from qfleet.agents.registry import worst_share
from qfleet.config.settings import Config
from qfleet.errors import notify
from qfleet.messages import EvaluationJob, EvaluationReport, Horizon, Row, Snapshot
from qfleet.seeds import derive_seed
from qfleet.system.files import write_atomically
from qfleet.system.tensors import DamagedFile, read_tensors, write_tensors

if TYPE_CHECKING:
    from qfleet.runs.plans import EnvPlan

Evaluation = tuple[EvaluationJob, EvaluationReport]


class FinalScores(Protocol):
    """How a run ended, by play or by estimates."""

    def as_summary(self) -> dict[str, Any]: ...


class Selection(Protocol):
    """Scores a run's policies as it learns, and keeps the best in `policy.safetensors`."""

    has_reached_goal: bool  # The kept policy surely earns `stop_at_return`.
    busy_seconds: float

    @property
    def outcome(self) -> FinalScores | None:
        """None until `wind_up` has had all its scores."""

    def offer(self, snapshot: Snapshot) -> None:
        """Keeps the policy, if none has been scored yet."""

    def note_episodes(self, length: float) -> None:
        """Notes that episodes have ended in training, after about so many steps."""

    def ask_if_due(self, newest: Snapshot, steps: int, episode_length: float = 0) -> None:
        """Has the policy scored, if it is time for that."""

    def wind_up(self, last: Snapshot, steps: int) -> None:
        """Has the last policy and the kept one scored. Call it until there is an `outcome`."""

    def take_scores(self, timeout: float) -> Row:
        """The metrics of an evaluation of the newest policy, if one has just ended."""


class EvaluationQueue:
    """Hands jobs to the evaluator and takes its reports, one evaluation at a time.

    A job stays on offer until it is answered, so it outlives an evaluator that dies.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._job: EvaluationJob | None = None
        self._result: Evaluation | None = None

    @property
    def is_idle(self) -> bool:
        with self._changed:
            return self._job is None and self._result is None

    def ask(self, job: EvaluationJob) -> None:
        with self._changed:
            self._job = job
            self._changed.notify_all()

    def take_job(self, timeout: float) -> EvaluationJob | None:
        with self._changed:
            return self._changed.wait_for(lambda: self._job, timeout)

    def report_returns(self, name: str, report: EvaluationReport) -> None:
        """Takes the report of the open job, and passes over any other."""
        with self._changed:
            if self._job and self._job.name == name:
                self._result = self._job, report
                self._job = None
                self._changed.notify_all()

    def take_result(self, timeout: float) -> Evaluation | None:
        with self._changed:
            self._changed.wait_for(lambda: self._job is None, timeout)
            result, self._result = self._result, None
            return result


class _Purpose(enum.Enum):
    """Why an evaluation was asked for. The names go into its seed."""

    TRAINING = enum.auto()
    RESCORING = enum.auto()  # After a resume, since the simulator may no longer be the same.
    CONFIRMING = enum.auto()  # That `stop_at_return` was not reached by luck.
    EVALUATING_LAST = enum.auto()
    PLAYING_OFF = enum.auto()  # The best so far may owe that to luck, so it meets the last's seeds.
    EVALUATING_BEST = enum.auto()  # Again, since the score that made it best is an overestimate.
    PLAYING_AT_RANDOM = enum.auto()


# Each purpose's share of the steps of training. Steps stand in for time, so that a run repeats.
_SHARES = {
    _Purpose.TRAINING: 0.2,
    _Purpose.RESCORING: 0.05,
    _Purpose.CONFIRMING: 0.1,
    _Purpose.EVALUATING_LAST: 0.03,
    _Purpose.PLAYING_OFF: 0.03,
    _Purpose.EVALUATING_BEST: 0.05,
    _Purpose.PLAYING_AT_RANDOM: 0.03,
}
_CLOSER_LOOK = 3  # Times as many steps, once, if the policy and random play cannot be told apart.


class Outcome(NamedTuple):
    """A run's final scores, from episodes that had no say in choosing the policy or in stopping."""

    kept: Score
    last: Score
    random: Score

    def as_summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = {"eval_episodes": self.kept.episodes}
        for name, score in (("eval", self.kept), ("random", self.random)):
            summary[f"{name}_return"] = score.mean
            summary[f"{name}_interval"] = score.interval
            summary |= {f"{name}_{key}": x for key, x in score.measure.as_json().items()}
        return summary | {"random_episodes": self.random.episodes}


def mean_of_worst(returns: Sequence[float], share: float) -> float:
    """The conditional value at risk. A return that the share cuts through counts in part."""
    count = share * len(returns)
    return math.fsum(x * min(1, max(0, count - i)) for i, x in enumerate(sorted(returns))) / count


def write_kept(path: Path, about: dict[str, Any], snapshot: Snapshot, score: float | None) -> None:
    about = about | {"eval_return": score, "learner_steps": snapshot.version}
    write_tensors(path, {"params": snapshot.params}, about)


def read_kept(path: Path, newest: Snapshot) -> tuple[Snapshot, float | None]:
    """The kept policy and its score, or else the newest with none."""
    if not path.exists():
        return newest, None
    try:
        saved = read_tensors(path)
    except DamagedFile as error:
        notify(f"{error} The checkpoint's policy takes its place.")
        return newest, None
    params = saved.as_nest(newest.params, "params/")
    return Snapshot(saved.about["learner_steps"], params), saved.about["eval_return"]


def set_aside(path: Path) -> None:
    """Copies the kept policy to policy-N.safetensors, since a resume may replace it."""
    copy = path.with_stem(f"{path.stem}-{read_tensors(path).about['learner_steps']}")
    if not copy.exists():
        write_atomically(copy, path.read_bytes())


class PolicySelection:
    """The `Selection` that judges by play, which it asks of an evaluator through `queue`.

    The best policy is that by the measure that it acts on: the mean, or that of its worst returns.

    In self-play a fixed opponent soon stops telling good policies apart. So the newest is kept,
    unless it surely does worse against those than the kept one did, or surely loses to it.
    """

    def __init__(
        self,
        config: Config,
        path: Path,
        about: dict[str, Any],
        newest: Snapshot,
        steps: int,
        is_self_play: bool = False,
        period: int | None = None,
        step_cost: int = 1,
    ) -> None:
        """`period` is the steps between evaluations, in place of `eval_every`.

        Evaluation may spend a share of training's effort. `step_cost` is the effort of one step of
        the run, in steps of an environment.
        """
        self._period = config.eval_period if period is None else period
        self._keeps_to_period = period is not None or bool(config.eval_every)
        self._step_cost = step_cost
        self._config = config
        self._path = path
        self._about = about
        self._is_self_play = is_self_play
        self._purpose = _Purpose.TRAINING
        self._first_step = self._last_asked = steps
        self._spent_steps, self._effort = 0, 1
        self._best, self._best_score = read_kept(path, newest)
        self._scores: dict[_Purpose, Score] = {}
        self._last: tuple[Snapshot, list[float], Sequence[float]]
        self.queue = EvaluationQueue()
        self.busy_seconds = 0.0
        self.has_reached_goal = False
        self.outcome: Outcome | None = None
        self._horizon = Horizon()
        self._after_search: EvaluationJob | None = None
        if self._best_score is not None:
            set_aside(path)
            self._best_score = -math.inf
            self._ask(_Purpose.RESCORING, self._best)

    @classmethod
    def of(cls, plan: "EnvPlan", newest: Snapshot) -> "PolicySelection":
        path, about, steps = plan.directory.policy, plan.policy_description, plan.counters.env_steps
        return cls(plan.config, path, about, newest, steps, bool(plan.task.spec.players))

    def note_episodes(self, length: float) -> None:
        if not self._horizon.longest:
            self._revise(self._horizon._replace(longest=length))

    def ask_if_due(self, newest: Snapshot, steps: int, episode_length: float = 0) -> None:
        """Asks only an idle evaluator: a slow one makes scores rarer, and holds nothing up."""
        period = self._period
        is_due = period and steps // period > self._last_asked // period
        if not is_due or self.has_reached_goal or not self.queue.is_idle:
            return
        training = self._step_cost * (steps - self._first_step)
        spare = _SHARES[_Purpose.TRAINING] * training - self._spent_steps
        length = min(episode_length, self._config.eval_max_steps or math.inf)
        is_affordable = spare >= length * self._config.least_eval_episodes
        if self._keeps_to_period or self._horizon.is_endless or is_affordable:
            self._last_asked = steps
            self._ask(_Purpose.TRAINING, newest, spare)
        elif needs_search(self._config, self._horizon):
            self._search(newest)

    def wind_up(self, last: Snapshot, steps: int) -> None:
        if self.queue.is_idle and self.outcome is None:
            self._last_asked = steps
            if self.has_reached_goal:
                self._ask(_Purpose.EVALUATING_BEST, self._best)
            else:
                self._ask(_Purpose.EVALUATING_LAST, last)

    def take_scores(self, timeout: float) -> Row:
        evaluation = self.queue.take_result(timeout)
        if evaluation is None:
            return {}
        job, report = evaluation
        self.busy_seconds += report.busy_seconds
        self._spent_steps += report.steps
        self._revise(report.horizon)
        if job.is_search:
            if self._after_search:
                self.queue.ask(self._after_search._replace(horizon=self._horizon))
            return {}
        score = self._judge(job.snapshot, report)
        return {} if score is None else {"eval_return": score.mean, **_metrics_of(report)}

    def _judge(self, snapshot: Snapshot, report: EvaluationReport) -> Score | None:
        """Acts on a report, which may mean asking for the next. Gives any score to log."""
        purpose, rival = self._purpose, report.against_rival
        score = self._scores[purpose] = Score.of(report.returns, report.measure)
        returns = [*report.returns, *report.without_rewards, *report.against_random]
        goal = self._config.stop_at_return
        reaches_goal = goal is not None and score.mean >= goal
        match purpose:
            case _Purpose.RESCORING:
                self._keep(snapshot, returns)
            case _Purpose.TRAINING | _Purpose.EVALUATING_LAST if self._is_outdated(purpose):
                self._ask(purpose, snapshot)
            case _Purpose.TRAINING:
                self.offer(snapshot, returns, rival)
                if reaches_goal:
                    self._ask(_Purpose.CONFIRMING, snapshot)
                return score
            case _Purpose.CONFIRMING if reaches_goal:
                self._keep(snapshot, returns)
                self.has_reached_goal = True
            case _Purpose.EVALUATING_LAST:
                self.offer(snapshot, returns, rival)
                self._last = snapshot, returns, rival
                plays_off = self._best is not snapshot and self._config.eval_episodes is None
                self._ask(
                    _Purpose.PLAYING_OFF if plays_off else _Purpose.EVALUATING_BEST, self._best
                )
                return score
            case _Purpose.PLAYING_OFF if self._is_outdated(_Purpose.EVALUATING_LAST):
                self._ask(_Purpose.EVALUATING_LAST, self._last[0])
            case _Purpose.PLAYING_OFF:
                self._keep(snapshot, returns)
                self.offer(*self._last)
                self._ask(_Purpose.EVALUATING_BEST, self._best)
            case _Purpose.EVALUATING_BEST:
                self._ask(_Purpose.PLAYING_AT_RANDOM, self._best)
            case _Purpose.PLAYING_AT_RANDOM if self._is_outdated(_Purpose.EVALUATING_BEST):
                self._ask(_Purpose.EVALUATING_BEST, self._best)
            case _Purpose.PLAYING_AT_RANDOM:
                self._conclude(score)
        return None

    def _revise(self, shown: Horizon) -> None:
        """Adds to what is known of the episodes. Rewards per step are no bar for returns."""
        was_endless = self._horizon.is_endless
        self._horizon = self._horizon.joined(shown)
        if was_endless and not self._horizon.is_endless and self._best_score is not None:
            self._best_score = -math.inf

    def _is_outdated(self, purpose: _Purpose) -> bool:
        """Whether that score is per step, though an episode has since been seen to end."""
        return self._scores[purpose].measure.is_per_step and not self._horizon.is_endless

    def offer(
        self, snapshot: Snapshot, returns: Sequence[float] = (), against_kept: Sequence[float] = ()
    ) -> None:
        """Keeps the policy if it is at least as good. One with no returns is kept until one has."""
        if self._best_score is None or (
            returns and self._is_as_good(returns, against_kept, self._best_score)
        ):
            self._keep(snapshot, returns)

    def _is_as_good(
        self, returns: Sequence[float], against_kept: Sequence[float], bar: float
    ) -> bool:
        if not against_kept:
            return self._measure(returns) >= bar
        fixed, direct = Score.of(returns), Score.of(against_kept)
        # The bar is about as unsure as the score that is held against it.
        return fixed.mean + math.sqrt(2) * fixed.margin >= bar and direct.mean + direct.margin >= 0

    def _conclude(self, random: Score) -> None:
        kept = self._scores[_Purpose.EVALUATING_BEST]
        is_close = kept.mean > random.mean and not kept.is_surely_above(random)
        if self.has_reached_goal:
            self.outcome = Outcome(kept, kept, random)
        elif is_close and self._effort == 1 and self._config.eval_episodes is None:
            self._effort = _CLOSER_LOOK
            self._ask(_Purpose.EVALUATING_BEST, self._best)
        else:
            self.outcome = Outcome(kept, self._scores[_Purpose.EVALUATING_LAST], random)

    def _keep(self, snapshot: Snapshot, returns: Sequence[float]) -> None:
        mean = statistics.fmean(returns) if returns else None
        write_kept(self._path, self._about, snapshot, mean)
        self._best, self._best_score = snapshot, self._measure(returns) if returns else None

    def _measure(self, returns: Sequence[float]) -> float:
        return mean_of_worst(returns, worst_share(self._config))

    def _ask(self, purpose: _Purpose, snapshot: Snapshot, spare: float | None = None) -> None:
        self._purpose = purpose
        training = self._step_cost * self._last_asked
        if spare is None:
            spare = self._effort * _SHARES[purpose] * training
        if self._config.eval_episodes and purpose is not _Purpose.CONFIRMING:
            spare = 0
        episodes = _Purpose.EVALUATING_LAST if purpose is _Purpose.PLAYING_OFF else purpose
        seed = derive_seed(self._config.seed, episodes.name, training, self._effort)
        is_random = purpose is _Purpose.PLAYING_AT_RANDOM
        is_challenger = purpose in (_Purpose.TRAINING, _Purpose.EVALUATING_LAST)
        rival = self._best if self._is_self_play and is_challenger else None
        is_final = purpose not in (_Purpose.TRAINING, _Purpose.RESCORING)
        name = f"{purpose.name} {seed} {self._horizon.is_endless}"
        job = EvaluationJob(name, seed, snapshot, spare, is_random, rival, self._horizon, is_final)
        if needs_search(self._config, self._horizon):
            self._search(snapshot, then=job)
        else:
            self.queue.ask(job)

    def _search(self, snapshot: Snapshot, then: EvaluationJob | None = None) -> None:
        """Asks the evaluator whether episodes end, and `then` for a score."""
        self._after_search = then
        seed = derive_seed(self._config.seed, "search", self._step_cost * self._last_asked)
        self.queue.ask(EvaluationJob(f"search {seed}", seed, snapshot, is_search=True))


def _metrics_of(report: EvaluationReport) -> Row:
    """What a row tells of an evaluation, beside its mean."""
    others = {
        "eval_against_random": report.against_random,
        "eval_against_kept": report.against_rival,
    }
    metrics = {name: statistics.fmean(returns) for name, returns in others.items() if returns}
    if report.measure.cut_at and report.measure.is_per_step:
        metrics["eval_window"] = report.measure.cut_at
    elif report.measure.cut:
        metrics["eval_cut_episodes"] = report.measure.cut
    return metrics
