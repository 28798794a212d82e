"""The evaluator: plays greedy episodes without noise, and writes nothing to replay."""

import dataclasses
import functools
import time

import jax

from qfleet.actors.actor import Actor
from qfleet.actors.carry import Arrays
from qfleet.actors.following import RuleForward
from qfleet.actors.forward import Behaviour, Forward, HostChoice
from qfleet.actors.greedy import GreedyForward, Match, greedy_sample, play_greedily, search_for_end
from qfleet.config.settings import Config
from qfleet.envs.batched import BatchedEnv
from qfleet.envs.spec import Spec
from qfleet.messages import EvaluationJob, EvaluationReport, EvaluatorLink, Params, Play
from qfleet.system import interrupts


class _WithoutRewards:
    """A forward pass that is shown 0 for each reward."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self.behaviour = forward.behaviour
        self._names = forward.behaviour.inputs.for_greedy_play().rewards

    def __call__(self, params: Params, frames: Arrays) -> HostChoice:
        return self._forward(params, frames | {name: 0 * frames[name] for name in self._names})


class Evaluator:
    """The role that answers each job of the learner's queue with a sample of episodes."""

    def __init__(
        self,
        config: Config,
        behaviour: Behaviour,
        envs: BatchedEnv,
        queue: EvaluatorLink,
        spec: Spec,
        device: jax.Device | None = None,
        match: Match | None = None,
    ) -> None:
        self._config = config
        self._forward = Forward(behaviour, device=device)
        self._envs = envs
        self._queue = queue
        self._spec = spec
        self.meter = envs.meter
        self._match = match

    def warm_up(self, params: Params) -> None:
        """Plays one step, so that whatever an evaluation needs is compiled."""
        params = self._forward.place(params)
        _, moves = play_greedily(self._forward, params, self._envs, self._config, seed=0)
        next(moves)

    def step(self, timeout: float) -> bool:
        """Runs one evaluation, if one is asked for within the time-out."""
        job = self._queue.take_job(timeout)
        if job is None:
            return False
        started = time.perf_counter()
        job = job._replace(quota=job.quota.after(self.meter.count))  # Those of starting up.
        with interrupts.allowed():
            report = self._search(job) if job.play is Play.SEARCH else self._play(job)
        seconds = time.perf_counter() - started
        report = report._replace(steps=self.meter.take(), busy_seconds=seconds)
        self._queue.report_returns(job.name, report)
        return True

    def close(self) -> None:
        self._envs.close()

    def _search(self, job: EvaluationJob) -> EvaluationReport:
        wait = int(job.quota.most_steps) // (1 if self._envs.can_rest else self._envs.count)
        horizon = search_for_end(self._envs, self._spec, job.seed, wait)
        return EvaluationReport([], [], 0, 0, horizon=horizon)

    def _play(self, job: EvaluationJob) -> EvaluationReport:
        params, config = self._forward.place(job.snapshot.params), self._config
        if job.play is Play.RANDOM:
            config = dataclasses.replace(config, eval_epsilon=1)
        elif job.play is Play.RULE:
            config = dataclasses.replace(config, eval_epsilon=0)
        trials, samples = self._trials(job), {}
        quota, horizon = job.quota.shared_by(len(trials)), job.horizon
        for name, (forward, match) in trials.items():
            samples[name] = sample = greedy_sample(
                forward,
                params,
                self._envs,
                config,
                job.seed,
                horizon,
                is_final=job.play is not Play.CANDIDATE,
                quota=quota,
                match=match,
            )
            horizon = sample.horizon
        main = samples.pop("returns")
        others = {name: sample.returns for name, sample in samples.items() if not sample.ran_out}
        return EvaluationReport(
            returns=main.returns,
            without_rewards=others.get("without_rewards", []),
            against_random=others.get("against_random", ()),
            against_rival=others.get("against_rival", ()),
            steps=0,
            busy_seconds=0,
            horizon=horizon,
            measure=main.measure,
            places=main.places,
            length=main.length,
            ran_out=main.ran_out,
            amounts=main.amounts,
        )

    def _trials(self, job: EvaluationJob) -> dict[str, tuple[GreedyForward, Match | None]]:
        """Who plays, and against whom, for each list of returns in the report."""
        forward, match = self._forward, self._match
        if job.play is Play.RULE:
            return {"returns": (RuleForward(self._spec), match)}
        trials: dict[str, tuple[GreedyForward, Match | None]] = {"returns": (forward, match)}
        if job.play is not Play.CANDIDATE:
            return trials
        if self._config.has_memory:
            # A caller need not pass rewards, so the policy that is kept must do without too.
            trials["without_rewards"] = _WithoutRewards(forward), match
        if match and match.rule:
            trials["against_random"] = forward, Match(match.spec)
        if match and job.rival:
            rival = functools.partial(forward, forward.place(job.rival.params))
            trials["against_rival"] = forward, Match(match.spec, rival=rival)
        return trials


class EvaluatingActor:
    """An actor that lends its environments to each evaluation, which cuts its episodes off."""

    def __init__(self, actor: Actor, evaluator: Evaluator) -> None:
        self._actor = actor
        self._evaluator = evaluator

    def step(self, timeout: float) -> bool:
        if self._evaluator.step(0):
            with interrupts.allowed():
                self._actor.restart_episodes()
        return self._actor.step(timeout)

    def close(self) -> None:
        self._actor.close()
