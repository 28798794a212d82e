"""The evaluator: plays greedy episodes without noise, and writes nothing to replay."""

import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from qfleet.actors.actor import Actor
from qfleet.actors.context import Context
from qfleet.actors.exploration import exploration_noise
from qfleet.actors.forward import Behaviour, Choice, Forward
from qfleet.actors.loop import ActingLoop, Move
from qfleet.actors.matches import Match
from qfleet.actors.scores import Score
from qfleet.envs.batched import BatchedEnv
from qfleet.envs.spec import LAST_REWARD, Observation
from qfleet.envs.worker_link import EpisodesLost
from qfleet.messages import EvaluationJob, EvaluationReport, EvaluatorLink, Params
from qfleet.seeds import derive_seed
from qfleet.settings.config import Config
from qfleet.system import interrupts

_PRECISION = 0.01  # Of the score, for half its interval.
_EPISODES_TO_BE_SURE = 100  # Fewer may all be alike, and hide a rare outcome.
_MOST_EPISODES = 5000


def play_greedily(
    forward: Forward,
    params: Params,
    envs: BatchedEnv,
    config: Config,
    seed: int,
    match: Match | None = None,
    first_game: int = 0,
) -> tuple[Observation, Iterator[Move]]:
    """The first observation, and up to `eval_max_steps` moves, each made when it is asked for."""
    choose = functools.partial(forward, params)
    context = Context(forward.behaviour.last_action_shape)
    loop = ActingLoop(envs, choose, context, config.frame_stack, seed, "the evaluator")
    epsilon, shape = config.eval_epsilon, loop.scores_shape
    random = np.random.default_rng(seed)
    if match:
        return loop.first_observation, match.moves(loop, config, random, first_game)
    return loop.first_observation, (
        loop.step(exploration_noise(epsilon, shape, random) if epsilon else None)
        for _ in range(config.eval_max_steps)
    )


def greedy_returns(
    forward: Forward,
    params: Params,
    envs: BatchedEnv,
    config: Config,
    seed: int,
    listener: Any = None,
    spare_steps: float = 0,
    match: Match | None = None,
) -> tuple[list[float], int]:
    """The returns of `config.least_eval_episodes` episodes or more, and the steps that they took.

    Each round takes the first episode of every environment. Taking whichever episodes end first
    would favour short ones. A `listener` is told of each round and move, as an adder is.
    """
    returns: list[float] = []
    steps = 0
    while wanted := _wanted(returns, config.least_eval_episodes, envs.count, steps, spare_steps):
        round_seed = derive_seed(seed, "round", len(returns))
        first, moves = play_greedily(forward, params, envs, config, round_seed, match, len(returns))
        playing, totals = np.arange(envs.count) < wanted, np.zeros(envs.count)
        if listener:
            listener.restart(first)
        try:
            for move in moves:
                if listener:
                    listener.add(*move)
                steps += envs.count
                totals += move.step.reward * playing
                playing &= ~move.step.ended
                if not playing.any():
                    break
        except EpisodesLost:
            if listener:  # It has heard a part of this round, which is now played again.
                raise
            continue
        returns += totals[:wanted].tolist()
    return returns, steps


def _wanted(returns: list[float], least: int, width: int, steps: int, spare_steps: float) -> int:
    """How many episodes the next round should have."""
    if (count := len(returns)) < least:
        return min(width, least - count)
    if count >= _MOST_EPISODES or steps * (1 + width / count) > spare_steps:
        return 0
    if count < _EPISODES_TO_BE_SURE:
        return width
    score = Score.of(returns)
    return 0 if score.margin <= _PRECISION * abs(score.mean) else width


class _WithoutRewards:
    def __init__(self, forward: Forward) -> None:
        self._forward, self.behaviour = forward, forward.behaviour

    def __call__(self, params: Params, frames: Observation) -> Choice:
        return self._forward(params, frames | {LAST_REWARD: 0 * frames[LAST_REWARD]})


class Evaluator:
    def __init__(
        self,
        config: Config,
        behaviour: Behaviour,
        envs: BatchedEnv,
        queue: EvaluatorLink,
        device: Any = None,
        match: Match | None = None,
    ) -> None:
        self._config, self._match = config, match
        self._forward = Forward(behaviour, device=device)
        self._envs = envs
        self._queue = queue

    def warm_up(self, params: Params) -> None:
        """Plays one step, so that whatever an evaluation needs is compiled."""
        forward = self._forward
        next(play_greedily(forward, forward.place(params), self._envs, self._config, seed=0)[1])

    def step(self, timeout: float) -> bool:
        """Runs one evaluation, if one is asked for within the time-out."""
        job = self._queue.take_job(timeout)
        if job is None:
            return False
        started = time.perf_counter()
        params = self._forward.place(job.snapshot.params)
        config = (
            dataclasses.replace(self._config, eval_epsilon=1) if job.is_random else self._config
        )
        trials = self._trials(job)
        each, steps = job.spare_steps / len(trials), 0
        played: dict[str, Any] = {"without_rewards": []}
        with interrupts.allowed():
            for name, (forward, match) in trials.items():
                played[name], taken = greedy_returns(
                    forward, params, self._envs, config, job.seed, None, each, match
                )
                steps += taken
        seconds = time.perf_counter() - started
        report = EvaluationReport(**played, steps=steps, busy_seconds=seconds)
        self._queue.report_returns(job.name, report)
        return True

    def _trials(self, job: EvaluationJob) -> dict[str, tuple[Any, Match | None]]:
        """Who plays, and against whom, for each list of returns in the report."""
        forward, match = self._forward, self._match
        trials: dict[str, tuple[Any, Match | None]] = {"returns": (forward, match)}
        if self._config.memory != "none" and not job.is_random:
            # A caller need not pass rewards, so the policy that is kept must do without too.
            trials["without_rewards"] = _WithoutRewards(forward), match
        if match and match.rule and not job.is_random:
            trials["against_random"] = forward, Match(match.spec)
        if match and job.rival:
            rival = functools.partial(forward, forward.place(job.rival.params))
            trials["against_rival"] = forward, Match(match.spec, rival=rival)
        return trials

    def close(self) -> None:
        self._envs.close()


class EvaluatingActor:
    """An actor that lends its environments to each evaluation, which cuts its episodes off."""

    def __init__(self, actor: Actor, evaluator: Evaluator) -> None:
        self._actor, self._evaluator, self.close = actor, evaluator, actor.close

    def step(self, timeout: float) -> bool:
        if self._evaluator.step(0):
            with interrupts.allowed():
                self._actor.restart_episodes()
        return self._actor.step(timeout)
