"""The choice of the kept policy: evaluations during training, and the final scores."""

import math
import statistics
import threading
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from scipy.special import stdtrit

from qfleet.actors.measuring import Measured, keeps, measured, watched_entries
from qfleet.actors.scores import LONGEST_WAIT, Score, needs_search
from qfleet.agents.limited import shifted
from qfleet.agents.registry import worst_share
from qfleet.config.settings import Config
from qfleet.envs.metering import StepAccount
from qfleet.errors import notify
from qfleet.messages import (
    MARGIN,
    MEASURE,
    EvaluationJob,
    EvaluationReport,
    Horizon,
    Measure,
    Play,
    Quota,
    Row,
    Snapshot,
)
from qfleet.runs.allowance import Allowance
from qfleet.runs.calibration import ATTEMPTS, ROUNDS, Calibration
from qfleet.seeds import derive_seed
from qfleet.system.files import write_atomically
from qfleet.system.tensors import DamagedFile, read_tensors, write_tensors

if TYPE_CHECKING:
    from qfleet.runs.plans import EnvPlan
    from qfleet.runs.task import Task

T = TypeVar("T")
# A series of evaluations: it yields each job, is sent its report, and ends with a result.
_Script: TypeAlias = Generator[EvaluationJob, EvaluationReport, T]

EVALUATOR = "evaluator"  # Its name in the run's `StepAccount`.
_SURELY = 2.0  # Standard errors, or more if there are few pairs.
_SHORT_RUN = 50_000  # Steps, below which training may well spoil the policy that it starts from.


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

    A job stays on offer until it is answered, so it outlives an evaluator that dies. Each time that
    it is taken, the `account` holds its steps anew.
    """

    def __init__(self, account: StepAccount) -> None:
        self._account = account
        self._changed = threading.Condition()
        self._job: EvaluationJob | None = None
        self._result: EvaluationReport | None = None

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
            job = self._changed.wait_for(lambda: self._job, timeout)
            if job is None:
                return None
            most_steps = self._account.hold(EVALUATOR, job.quota.most_steps)
            return job._replace(quota=job.quota._replace(most_steps=most_steps))

    def report_returns(self, name: str, report: EvaluationReport) -> None:
        """Takes the report of the open job, and passes over any other."""
        with self._changed:
            if self._job and self._job.name == name:
                self._account.settle(EVALUATOR, report.steps)
                self._result = report
                self._job = None
                self._changed.notify_all()

    def take_result(self, timeout: float) -> EvaluationReport | None:
        with self._changed:
            self._changed.wait_for(lambda: self._job is None, timeout)
            result, self._result = self._result, None
            return result


class AgainstRule(NamedTuple):
    """The rule's score, and the policy's lead over it, episode by episode."""

    rule: Score | None = None
    lead: Score | None = None


class Outcome(NamedTuple):
    """A run's final scores, from episodes that had no say in choosing the policy or in stopping.

    A score is None if no steps were left for it.
    """

    kept: Score | None
    last: Score | None  # That one did have a say.
    random: Score | None
    against_rule: AgainstRule | None = None
    watched: Mapping[str, Any] = {}  # The summary's entries on measures and limits.

    def as_summary(self) -> dict[str, Any]:
        summary = _entries("eval", self.kept) | _entries("random", self.random) | dict(self.watched)
        if self.against_rule is None:
            return summary
        rule, lead = self.against_rule
        return {
            **summary,
            **_entries("rule", rule),
            "lead_over_rule": lead.mean if lead else None,
            "lead_interval": lead.interval if lead else None,
        }


def _entries(name: str, score: Score | None) -> dict[str, Any]:
    entries = {"return": None, "interval": None, "episodes": 0, **Measure().as_json()}
    if score:
        entries = {"return": score.mean, "interval": score.interval, "episodes": score.episodes}
        entries |= score.measure.as_json()
    return {f"{name}_{key}": value for key, value in entries.items()}


def shortfalls(returns: Sequence[float], share: float) -> np.ndarray:
    """A number for each return, such that their mean is that of the worst `share` of the returns.

    So the conditional value at risk can be compared in pairs (Rockafellar and Uryasev, 2000).
    """
    if share == 1:
        return np.array(returns, float)
    at_risk = sorted(returns)[math.ceil(share * len(returns)) - 1]
    return at_risk + np.minimum(np.array(returns) - at_risk, 0) / share


def is_surely_positive(leads: Sequence[float]) -> bool:
    """Whether the mean of some paired differences is above 0 by more than chance would make it."""
    if len(leads) < 2:
        return False
    errors = max(_SURELY, stdtrit(len(leads) - 1, 0.95))
    return bool(statistics.fmean(leads) > errors * np.std(leads, ddof=1) / math.sqrt(len(leads)))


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

    All evaluations during training play the same seeds, and the policy that does best on them is
    kept, in case learning collapses. But on a noisy task that lead is mostly luck, and the last
    policy is the best as a rule. So in the end the last is kept, unless the other is surely better.
    A policy is judged by the measure that it acts on: the mean, or that of its worst returns.

    In self-play a fixed opponent soon stops telling good policies apart. So there the newest is
    always kept, unless it surely does worse than the kept one, or surely loses to it. Under
    limits an earlier return may be owed to a breach, so the last is kept, once it is calibrated.
    """

    def __init__(
        self,
        config: Config,
        path: Path,
        about: dict[str, Any],
        newest: Snapshot,
        steps: int,
        task: "Task | None" = None,
        account: StepAccount | None = None,
        period: int | None = None,
        step_cost: int = 1,
    ) -> None:
        """`period` is the steps between evaluations, in place of `eval_every`.

        Evaluation may spend a share of training's effort. `step_cost` is the effort of one step of
        the run, in steps of an environment.
        """
        account = account or StepAccount()
        self._period = config.eval_period if period is None else period
        self._keeps_to_period = period is not None or bool(config.eval_every)
        self._config = config
        self._watched = config.watched
        self._calibration: Calibration | None = None
        self._path = path
        self._about = about
        self._is_self_play = bool(task and task.spec.players)
        self._time_limit = task.source.time_limit if task else None
        copies = task.copies_stepped_as_one if task else 1
        self._allowance = Allowance(config, account, copies, step_cost)
        self._first_step = self._last_asked = self._steps = steps
        self._horizon = Horizon()
        self._length = 0.0  # Of the episodes of the latest evaluation, or else of training.
        self._script: _Script[None] | None = None
        self._jobs = 0
        self._room = 0.0  # The steps that the ending has left.
        self._row: Row = {}
        self.queue = EvaluationQueue(account)
        self.busy_seconds = 0.0
        self.has_reached_goal = False
        self.outcome: Outcome | None = None

        self._kept, score = read_kept(path, newest)
        # On the seeds of training. A resume has none, since the simulator may have changed.
        self._kept_report: EvaluationReport | None = None
        self._is_contender = score is not None or self._keeps_its_start
        if score is not None:
            set_aside(path)
            if read_tensors(path).about.get("eval_is_per_step"):  # That spares a second search.
                self._horizon = Horizon(waited=1)
        elif self._keeps_its_start:
            self._write(self._kept, None)

    @classmethod
    def of(cls, plan: "EnvPlan", newest: Snapshot) -> "PolicySelection":
        path, about, steps = plan.directory.policy, plan.policy_description, plan.counters.env_steps
        return cls(plan.config, path, about, newest, steps, plan.task, plan.step_account)

    def offer(self, snapshot: Snapshot) -> None:
        if not self._is_contender:
            self._kept = snapshot
            self._write(snapshot, None)

    def note_episodes(self, length: float) -> None:
        if not self._horizon.longest:
            self._horizon, self._length = self._horizon._replace(longest=length), length

    def ask_if_due(self, newest: Snapshot, steps: int, episode_length: float = 0) -> None:
        """Asks only an idle evaluator: a slow one makes scores rarer, and holds nothing up."""
        period = self._period
        is_due = period and steps // period > self._last_asked // period
        if is_due and not (self.has_reached_goal or self._script):
            self._steps = steps
            if self._last_asked == self._first_step:
                self._length = episode_length or self._length
            self._go_on(self._evaluate(newest), None)

    def wind_up(self, last: Snapshot, steps: int) -> None:
        if not (self._script or self.outcome):
            self._steps = steps
            self._go_on(self._end(last), None)

    def take_scores(self, timeout: float) -> Row:
        report = self.queue.take_result(timeout)
        if report is not None and self._script:
            self.busy_seconds += report.busy_seconds
            self._horizon = self._horizon.joined(report.horizon)
            self._go_on(self._script, report)
        row, self._row = self._row, {}
        return row

    def _go_on(self, script: _Script[None], report: Any) -> None:
        """Takes a script up to its next job, or to its end."""
        self._script = None
        try:
            job = script.send(report)
        except StopIteration:
            return
        self._script = script
        self.queue.ask(job)

    # During training.

    def _evaluate(self, newest: Snapshot) -> _Script[None]:
        if not (yield from self._settle_horizon(can_wait=not self._keeps_to_period)):
            return
        allowance, since, length = self._allowance, self._last_asked, self._usual_length
        quota = allowance.curve(self._steps, since, length, self._period, self._keeps_to_period)
        if quota is None:
            return
        self._last_asked = self._steps
        if self._is_contender and not (self._is_incumbent or self._is_current(self._kept_report)):
            quota = quota.shared_by(2)
            self._kept_report = yield from self._play_curve(self._kept, quota, None)
        report = yield from self._play_curve(newest, quota, self._rival)
        if report.ran_out:
            return
        self._log(report)
        leads = self._leads(self._kept_report, report)
        if self._is_self_play:
            is_worse = is_surely_positive(leads) or _surely_loses(report)
        else:
            is_worse = math.fsum(leads) > 0
        if not (is_worse or self._is_incumbent):
            self._keep(newest, report)
        if self._reaches_goal(report):
            quota = allowance.confirmation(self._steps, quota, self._usual_length)
            fresh = yield from self._play(Play.POLICY, "confirming", newest, quota)
            allowance.charge_curve(fresh.steps)
            if self._reaches_goal(fresh):
                self._keep(newest, report)
                self.has_reached_goal = True

    def _settle_horizon(self, can_wait: bool) -> _Script[bool]:
        """Decides whether episodes end, unless it is cheaper to wait for training to show it."""
        config, patience = self._config, self._allowance.search_steps
        if not needs_search(config, self._horizon):
            return True
        if self._time_limit and self._time_limit <= LONGEST_WAIT:
            if not can_wait:
                self.note_episodes(self._time_limit)
            return not can_wait
        if config.data is None:
            copies = config.actors * config.envs_per_actor
            played = (self._steps - self._first_step) // copies
            if played >= patience:
                self._horizon = self._horizon._replace(waited=played)
                return True
            if can_wait and (config.steps / 2 - self._first_step) / copies >= patience:
                return False
        quota = self._allowance.search(self._steps)
        report = yield from self._play(Play.SEARCH, "search", self._kept, quota)
        self._length = report.horizon.longest
        return True

    def _play_curve(
        self, snapshot: Snapshot, quota: Quota, rival: Snapshot | None
    ) -> _Script[EvaluationReport]:
        report = yield from self._play(Play.CANDIDATE, None, snapshot, quota, rival)
        self._allowance.charge_curve(report.steps)
        return report

    def _reaches_goal(self, report: EvaluationReport) -> bool:
        goal = self._config.stop_at_return
        if goal is None or not self._is_current(report):
            return False
        keeps_limits = keeps(self._watched.limits, self._measured(report))
        return keeps_limits and statistics.fmean(report.returns) >= goal

    # The ending.

    def _end(self, last: Snapshot) -> _Script[None]:
        yield from self._settle_horizon(can_wait=False)
        has_finished = self._steps >= self._config.steps or self._allowance.is_cap_spent
        self._room = self._allowance.ending(self._steps, has_finished)
        of_last = None
        if self._watched.limits:
            last = yield from self._calibrate(self._kept if self.has_reached_goal else last)
        elif not self.has_reached_goal:
            of_last = yield from self._choose(last)
        was_endless = self._horizon.is_endless
        kept, outcome = yield from self._score()
        if outcome.kept and outcome.kept.measure.is_per_step and not self._horizon.is_endless:
            kept, outcome = yield from self._score()  # The rule or random play has found an end.
        if (
            not (of_last or self.has_reached_goal)
            and kept.returns
            and self._kept.version == last.version
        ):
            self._log(kept)
        if outcome.kept:
            self._write(self._kept, outcome.kept.mean)
        if of_last and was_endless == self._horizon.is_endless and self._kept is not last:
            outcome = outcome._replace(last=Score.of(of_last.returns, of_last.measure))
        self.outcome = outcome

    def _choose(self, last: Snapshot) -> _Script[EvaluationReport | None]:
        """Keeps the last policy or the earlier one. Gives the last's report, if it had to play."""
        earlier, is_incumbent = self._kept, self._is_incumbent
        quota = self._allowance.candidate(self._room, self._usual_length, is_incumbent)
        if not self._is_contender or earlier.version == last.version or quota is None:
            self._keep(last, None)
            return None
        leads: list[float] = []  # Of the earlier policy.
        reports: list[EvaluationReport] = []
        if self._kept_report and self._is_current(self._kept_report):
            same = quota._replace(places=self._kept_report.places)
            reports.append((yield from self._play(Play.CANDIDATE, None, last, same, self._rival)))
            leads += self._leads(self._kept_report, reports[0])
        if not leads or math.fsum(leads) > 0:  # A lead on the seeds that chose it may be luck.
            ours = yield from self._play(Play.CANDIDATE, "play-off", last, quota, self._rival)
            same = quota._replace(places=ours.places)
            theirs = yield from self._play(Play.CANDIDATE, "play-off", earlier, same)
            reports.append(ours)
            if not self._is_current(self._kept_report):
                leads = []
            leads += self._leads(theirs, ours)
        reports = [report for report in reports if self._is_current(report)]
        if reports:
            self._log(reports[0])
        if is_incumbent and len(leads) > 1 and not is_surely_positive([-x for x in leads]):
            notify("Training has not surely improved on the policy in init_from, so that is kept.")
        elif not (is_surely_positive(leads) or any(map(_surely_loses, reports))):
            self._keep(last, None)
        return reports[-1] if reports else None

    def _calibrate(self, snapshot: Snapshot) -> _Script[Snapshot]:
        """Keeps this policy, at the prices with which it should just keep the limits."""
        allowance, self._calibration = self._allowance, Calibration(self._watched.limits)
        quota, rounds = allowance.calibration(self._room, ROUNDS, self._usual_length)
        room_for_score = self._room - rounds * quota.spare_steps
        final = allowance.score(room_for_score, self._horizon.longest)
        final_steps = final.spare_steps or final.episodes * (self._usual_length or quota.window)
        self._keep(snapshot, None)
        for number in range(rounds):
            report = yield from self._play(Play.POLICY, f"calibrating {number}", self._kept, quota)
            if self._is_current(report):
                self._calibration.add(self._measured(report), report.steps)
            self._calibration.move(final_steps)
            self._shift_kept()
        return self._kept

    def _shift_kept(self) -> None:
        assert self._calibration
        self._kept = self._kept._replace(params=shifted(self._kept.params, self._calibration.shift))

    def _play_kept(self, quota: Quota) -> _Script[tuple[str, EvaluationReport]]:
        """The final episodes, and the purpose of their seeds.

        If they leave a limit in doubt, its price is raised and new episodes take their place.
        """
        purpose, room, calibration = "score", self._room, self._calibration
        played = yield from self._play(Play.POLICY, purpose, self._kept, quota)
        for attempt in range(1, ATTEMPTS):
            scores = self._measured(played)
            if not calibration or calibration.accepts(scores) or not self._is_current(played):
                break
            calibration.add(scores, played.steps)
            if not (self._allowance.can_repeat(room) and calibration.move(played.steps, True)):
                break
            self._shift_kept()
            purpose, self._room = f"score {attempt}", room
            played = yield from self._play(Play.POLICY, purpose, self._kept, quota)
        return purpose, played

    def _score(self) -> _Script[tuple[EvaluationReport, Outcome]]:
        """Plays the kept policy on new seeds, and then any rule and random play on the same."""
        allowance = self._allowance
        quota = allowance.score(self._room, self._horizon.longest)
        purpose, played = yield from self._play_kept(quota)
        snapshot, scores = self._kept, {"": self._measured(played), "random_": {}}
        kept, random, against_rule = _score_of(played), None, None
        if self._config.rule is not None:
            against_rule, scores["rule_"] = AgainstRule(), {}
            if not played.ran_out:
                same = allowance.rule(self._room, quota, _places(played))
                of_rule = yield from self._play(Play.RULE, purpose, snapshot, same)
                if self._is_current(of_rule) and self._is_current(played):
                    kept, against_rule = _in_pairs(played, of_rule)
                    scores["rule_"] = self._measured(of_rule)
        length = None if self._horizon.is_endless else min(self._length, self._horizon.longest)
        if of_random := allowance.random_play(self._steps, self._room, quota, length):
            report = yield from self._play(Play.RANDOM, purpose, snapshot, of_random)
            random = None if report.ran_out else _score_of(report)
            scores["random_"] = self._measured(report)
        entries: dict[str, Any] = {}
        for prefix, each in scores.items():
            entries |= watched_entries(self._watched, each, prefix)
        return played, Outcome(kept, kept, random, against_rule, entries)

    # What both share.

    def _play(
        self,
        play: Play,
        purpose: str | None,
        snapshot: Snapshot,
        quota: Quota,
        rival: Snapshot | None = None,
    ) -> _Script[EvaluationReport]:
        """Each `purpose` has new seeds at each step of the run. None has those of training."""
        seed = derive_seed(self._config.seed, "curve")
        if purpose:
            seed = derive_seed(self._config.seed, purpose, self._steps)
        self._jobs += 1
        name = f"{play.name} {seed} {self._steps} {self._jobs}"
        report = yield EvaluationJob(name, play, seed, snapshot, quota, self._horizon, rival)
        self._room = max(0, self._room - report.steps)
        if play is Play.CANDIDATE and not report.ran_out:
            self._length = report.length or self._length
        return report

    def _leads(self, first: EvaluationReport | None, second: EvaluationReport) -> list[float]:
        """By how much the first did better, in each episode that both have played."""
        # Better players may well earn less between them, and so may one that keeps a limit.
        if self._config.own_rewards or self._watched.limits:
            return []
        if not (first and self._is_current(first) and self._is_current(second)):
            return []
        ours, theirs = (_merits(x, worst_share(self._config)) for x in (first, second))
        return [ours[place] - theirs[place] for place in ours if place in theirs]

    def _measured(self, report: EvaluationReport) -> Measured:
        return {} if report.ran_out else measured(self._watched, report.amounts, report.measure)

    def _is_current(self, report: EvaluationReport | None) -> bool:
        """Whether it has a score, and none per step from before an episode was seen to end."""
        if report is None or report.ran_out:
            return False
        return self._horizon.is_endless or not report.measure.is_per_step

    def _keep(self, snapshot: Snapshot, report: EvaluationReport | None) -> None:
        self._write(snapshot, statistics.fmean(report.returns) if report else None)
        self._kept, self._kept_report, self._is_contender = snapshot, report, True

    def _write(self, snapshot: Snapshot, score: float | None) -> None:
        about = self._about | {"eval_is_per_step": self._horizon.is_endless}
        write_kept(self._path, about, snapshot, score)

    def _log(self, report: EvaluationReport) -> None:
        self._row = {"eval_return": statistics.fmean(report.returns), **_metrics_of(report)}
        for name, score in self._measured(report).items():
            if score:
                self._row[MEASURE + name] = score.mean
            if score and score.interval:
                self._row[MARGIN + name] = score.margin

    @property
    def _usual_length(self) -> float | None:
        """Of an episode. None if the task has no end."""
        if self._horizon.is_endless:
            return None
        cut = self._config.eval_max_steps or math.inf
        return min(self._length or self._horizon.longest or cut, cut)

    @property
    def _rival(self) -> Snapshot | None:
        return self._kept if self._is_self_play else None

    @property
    def _keeps_its_start(self) -> bool:
        """Whether the kept policy is still the one that `init_from` gave."""
        config = self._config
        is_first = self._kept.version == 0
        return bool(config.init_from) and config.data is None and is_first and not config.limits

    @property
    def _is_incumbent(self) -> bool:
        """Whether the kept policy stays unless the last is surely better, and not the reverse."""
        return self._keeps_its_start and self._config.steps < _SHORT_RUN


def _places(report: EvaluationReport) -> list[int]:
    return list(report.places or range(len(report.returns)))


def _merits(report: EvaluationReport, share: float) -> dict[int, float]:
    """What each place counts for in choosing a policy, over all the ways in which it was played."""
    ways = [x for x in (report.returns, report.without_rewards, report.against_random) if x]
    count = min(map(len, ways))
    merits = np.mean([shortfalls(returns[:count], share) for returns in ways], axis=0)
    return dict(zip(_places(report), merits.tolist(), strict=False))


def _surely_loses(report: EvaluationReport) -> bool:
    """In self-play, against the kept policy."""
    return is_surely_positive([-result for result in report.against_rival])


def _score_of(report: EvaluationReport) -> Score | None:
    return Score.of(report.returns, report.measure) if report.returns else None


def _in_pairs(policy: EvaluationReport, rule: EvaluationReport) -> tuple[Score | None, AgainstRule]:
    """The policy's score and the rule's, on the episodes that both have played."""
    ours, theirs = (dict(zip(_places(x), x.returns, strict=True)) for x in (policy, rule))
    pairs = [(ours[place], theirs[place]) for place in ours if place in theirs]
    both = Measure(are_identical=policy.measure.are_identical and rule.measure.are_identical)
    lead = Score.of([first - second for first, second in pairs], both)
    first, second = zip(*pairs, strict=True)
    return Score.of(first, policy.measure), AgainstRule(Score.of(second, rule.measure), lead)


def _metrics_of(report: EvaluationReport) -> Row:
    """What a row tells of an evaluation, beside its mean."""
    others = {
        "eval_without_rewards": report.without_rewards,
        "eval_against_random": report.against_random,
        "eval_against_kept": report.against_rival,
    }
    metrics = {name: statistics.fmean(returns) for name, returns in others.items() if returns}
    if report.measure.cut_at and report.measure.is_per_step:
        metrics["eval_window"] = report.measure.cut_at
        if report.measure.is_timed:
            metrics["eval_is_per_time"] = 1
    elif report.measure.cut:
        metrics["eval_cut_episodes"] = report.measure.cut
    return metrics
