"""The evaluator: plays greedy episodes without noise, and writes nothing to replay."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from qfleet.actors.context import Context
from qfleet.actors.exploration import exploration_noise
from qfleet.actors.forward import Behaviour, Choice, Forward
from qfleet.actors.loop import ActingLoop, Move
from qfleet.envs.batched import BatchedEnv
from qfleet.envs.spec import LAST_REWARD, Observation
from qfleet.envs.worker_link import EpisodesLost
from qfleet.messages import EvaluatorLink, Params
from qfleet.seeds import derive_seed
from qfleet.settings.config import Config
from qfleet.system import interrupts


def play_greedily(
    forward: Forward, params: Params, envs: BatchedEnv, config: Config, seed: int
) -> tuple[Observation, Iterator[Move]]:
    """The first observation, and up to `eval_max_steps` moves, each made when it is asked for."""
    choose = functools.partial(forward, params)
    context = Context(forward.behaviour.last_action_shape)
    loop = ActingLoop(envs, choose, context, config.frame_stack, seed, "the evaluator")
    epsilon, shape = config.eval_epsilon, loop.scores_shape
    random = np.random.default_rng(seed)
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
) -> list[float]:
    """The returns of `config.eval_episodes` episodes.

    Each round takes the first episode of every environment. Taking whichever episodes end first
    would favour short ones. A `listener` is told of each round and move, as an adder is.
    """
    returns: list[float] = []
    while (wanted := config.eval_episodes - len(returns)) > 0:
        round_seed = derive_seed(seed, "round", len(returns))
        first, moves = play_greedily(forward, params, envs, config, round_seed)
        playing, totals = np.arange(envs.count) < wanted, np.zeros(envs.count)
        if listener:
            listener.restart(first)
        try:
            for move in moves:
                if listener:
                    listener.add(*move)
                totals += move.step.reward * playing
                playing &= ~move.step.ended
                if not playing.any():
                    break
        except EpisodesLost:
            if listener:  # It has heard a part of this round, which is now played again.
                raise
            continue
        returns += totals[:wanted].tolist()
    return returns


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
    ) -> None:
        self._config = config
        self._forward = Forward(behaviour, device=device)
        self._envs = envs
        self._queue = queue

    def step(self, timeout: float) -> bool:
        """Runs one evaluation, if one is asked for within the time-out."""
        job = self._queue.take_job(timeout)
        if job is None:
            return False
        started = time.perf_counter()
        params = self._forward.place(job.snapshot.params)
        play: Any = functools.partial(
            greedy_returns, envs=self._envs, config=self._config, seed=job.seed
        )
        with interrupts.allowed():
            returns = play(self._forward, params)
            if self._config.memory != "none":
                # A caller need not pass rewards, so the policy that is kept must do without too.
                returns += play(_WithoutRewards(self._forward), params)
        self._queue.report_returns(job.seed, returns, time.perf_counter() - started)
        return True

    def close(self) -> None:
        self._envs.close()
