"""The evaluator: plays greedy episodes without noise, and writes nothing to replay."""

import dataclasses
import functools
import time
from collections.abc import Callable

import jax

from qfleet.actors.actor import Actor
from qfleet.actors.carry import Arrays
from qfleet.actors.forward import Behaviour, Forward, HostChoice
from qfleet.actors.greedy import GreedyForward, Match, greedy_sample, play_greedily
from qfleet.actors.scores import wait_in_training
from qfleet.config.settings import Config
from qfleet.envs.batched import BatchedEnv
from qfleet.messages import EvaluationJob, EvaluationReport, EvaluatorLink, Horizon, Params
from qfleet.system import interrupts

# Given the evaluator's environments, a seed and the most steps, it finds out if episodes end.
Search = Callable[[BatchedEnv, int, int], Horizon]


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
        search: Search,
        device: jax.Device | None = None,
        match: Match | None = None,
    ) -> None:
        self._config = config
        self._forward = Forward(behaviour, device=device)
        self._envs = envs
        self._queue = queue
        self._search = search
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
        with interrupts.allowed():
            if job.is_search:
                horizon = self._search(self._envs, job.seed, wait_in_training(self._config))
                report = EvaluationReport([], [], 0, 0, horizon=horizon)
            else:
                report = self._play(job)
        seconds = time.perf_counter() - started
        self._queue.report_returns(job.name, report._replace(busy_seconds=seconds))
        return True

    def close(self) -> None:
        self._envs.close()

    def _play(self, job: EvaluationJob) -> EvaluationReport:
        params, config = self._forward.place(job.snapshot.params), self._config
        if job.is_random:
            config = dataclasses.replace(config, eval_epsilon=1)
        trials, samples = self._trials(job), {}
        for name, (forward, match) in trials.items():
            samples[name] = greedy_sample(
                forward,
                params,
                self._envs,
                config,
                job.seed,
                job.horizon,
                is_final=job.is_final,
                spare_steps=job.spare_steps / len(trials),
                match=match,
            )
        returns = {name: sample.returns for name, sample in samples.items()}
        return EvaluationReport(
            returns=returns["returns"],
            without_rewards=returns.get("without_rewards", []),
            against_random=returns.get("against_random", ()),
            against_rival=returns.get("against_rival", ()),
            steps=sum(sample.steps for sample in samples.values()),
            busy_seconds=0,
            measure=samples["returns"].measure,
            horizon=samples["returns"].horizon,
        )

    def _trials(self, job: EvaluationJob) -> dict[str, tuple[GreedyForward, Match | None]]:
        """Who plays, and against whom, for each list of returns in the report."""
        forward, match = self._forward, self._match
        trials: dict[str, tuple[GreedyForward, Match | None]] = {"returns": (forward, match)}
        if self._config.has_memory and not job.is_random:
            # A caller need not pass rewards, so the policy that is kept must do without too.
            trials["without_rewards"] = _WithoutRewards(forward), match
        if match and match.rule and not job.is_random:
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
