"""Has the policy evaluated as it learns, and keeps the best in `policy.safetensors`."""

import enum
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qfleet.actors.horizon import needs_search
from qfleet.actors.scores import Score
from qfleet.config.settings import Config
from qfleet.errors import notify
from qfleet.learners.evaluations import EvaluationQueue
from qfleet.messages import EvaluationJob, EvaluationReport, Horizon, Snapshot
from qfleet.seeds import derive_seed
from qfleet.system.files import write_atomically
from qfleet.system.tensors import DamagedFile, read_tensors, write_tensors


class _Purpose(enum.Enum):
    TRAINING = enum.auto()
    RESCORING = enum.auto()  # After a resume, since the simulator may no longer be the same.
    CONFIRMING = enum.auto()  # That `stop_at_return` was not reached by luck.
    EVALUATING_LAST = enum.auto()
    PLAYING_OFF = enum.auto()  # The best so far may owe that to luck, so it meets the last's seeds.
    EVALUATING_BEST = enum.auto()  # Again, since the score that made it best is an overestimate.
    PLAYING_AT_RANDOM = enum.auto()


# Of the steps of training. Steps stand in for time, so that a run repeats.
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
    """Of a run, from episodes that had no say in choosing the kept policy or in stopping."""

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
    """The best policy is that by the measure that it acts on: the mean, unless `cvar` is set.

    In self-play a fixed opponent soon stops telling good policies apart. So the newest is kept,
    unless it surely does worse against those than the kept one did, or surely loses to it.
    """

    def __init__(
        self,
        config: Config,
        path: Path,
        about: dict[str, Any],
        newest: Snapshot,
        env_steps: int,
        is_self_play: bool = False,
    ) -> None:
        self._config = config
        self._path = path
        self._about = about
        self._is_self_play = is_self_play
        self.metrics: dict[str, float] = {}  # Of the newest evaluation, beside its mean.
        self._purpose = _Purpose.TRAINING
        self._first_step = self._last_asked = env_steps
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

    def note_episodes(self, length: float) -> None:
        """Notes that episodes have ended in training, after about so many steps."""
        if not self._horizon.longest:
            self._revise(self._horizon._replace(longest=length))

    def ask_if_due(self, newest: Snapshot, env_steps: int, episode_length: float = 0) -> None:
        """A slow evaluator makes evaluations rarer; it never holds up training."""
        period = self._config.eval_period
        is_due = period and env_steps // period > self._last_asked // period
        if not is_due or self.has_reached_goal or not self.queue.is_idle:
            return
        spare = _SHARES[_Purpose.TRAINING] * (env_steps - self._first_step) - self._spent_steps
        length = min(episode_length, self._config.eval_max_steps or math.inf)
        is_affordable = spare >= length * self._config.least_eval_episodes
        if self._config.eval_every or self._horizon.is_endless or is_affordable:
            self._last_asked = env_steps
            self._ask(_Purpose.TRAINING, newest, spare)
        elif needs_search(self._config, self._horizon):
            self._search(newest)

    def wind_up(self, last: Snapshot, env_steps: int) -> None:
        """Call until there is an `outcome`."""
        if self.queue.is_idle and self.outcome is None:
            self._last_asked = env_steps
            if self.has_reached_goal:
                self._ask(_Purpose.EVALUATING_BEST, self._best)
            else:
                self._ask(_Purpose.EVALUATING_LAST, last)

    def take_score(self, timeout: float) -> Score | None:
        """That of the newest parameters, when an evaluation of them has just ended."""
        if (evaluation := self.queue.take_result(timeout)) is None:
            return None
        job, report = evaluation
        self.busy_seconds += report.busy_seconds
        self._spent_steps += report.steps
        self._revise(report.horizon)
        if not job.is_search:
            return self._judge(job.snapshot, report)
        if self._after_search:
            self.queue.ask(self._after_search._replace(horizon=self._horizon))
        return None

    def _judge(self, snapshot: Snapshot, report: EvaluationReport) -> Score | None:
        """Acts on a score, which may mean asking for the next."""
        purpose, rival = self._purpose, report.against_rival
        score = self._scores[purpose] = Score.of(report.returns, report.measure)
        returns = [*report.returns, *report.without_rewards, *report.against_random]
        self.metrics = _metrics_of(report)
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
        """A tie goes to the later policy. One with no returns is kept only until one has."""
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
        return mean_of_worst(returns, self._config.own.get("cvar", 1))

    def _ask(self, purpose: _Purpose, snapshot: Snapshot, spare: float | None = None) -> None:
        self._purpose, env_steps = purpose, self._last_asked
        spare = self._effort * _SHARES[purpose] * env_steps if spare is None else spare
        if self._config.eval_episodes and purpose is not _Purpose.CONFIRMING:
            spare = 0
        episodes = _Purpose.EVALUATING_LAST if purpose is _Purpose.PLAYING_OFF else purpose
        seed = derive_seed(self._config.seed, episodes.name, env_steps, self._effort)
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
        """Asks whether episodes end."""
        self._after_search = then
        seed = derive_seed(self._config.seed, "search", self._last_asked)
        self.queue.ask(EvaluationJob(f"search {seed}", seed, snapshot, is_search=True))


def _metrics_of(report: EvaluationReport) -> dict[str, float]:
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
