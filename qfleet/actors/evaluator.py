"""The evaluator: plays greedy episodes without noise, and writes nothing to replay."""

import time

import numpy as np

from qfleet.actors.exploration import nearly_greedy
from qfleet.actors.forward import Behaviour, Forward, greedy_forward
from qfleet.actors.loop import Episodes
from qfleet.actors.variable_client import on_cpu
from qfleet.envs.batched import BatchedEnv
from qfleet.messages import EvaluatorLink, Params
from qfleet.seeds import derive_seed
from qfleet.settings.config import Config
from qfleet.system import interrupts


def greedy_returns(
    forward: Forward, params: Params, envs: BatchedEnv, config: Config, seed: int
) -> list[float]:
    """The returns of `config.eval_episodes` episodes.

    Each round takes the first episode of every environment. Taking whichever episodes end first
    would favour short ones.
    """
    returns: list[float] = []
    random = np.random.default_rng(seed)
    while (wanted := config.eval_episodes - len(returns)) > 0:
        round_seed = derive_seed(seed, "round", len(returns))
        episodes = Episodes(envs, round_seed, config.frame_stack, "the evaluator")
        playing = np.arange(envs.count) < wanted
        totals = np.zeros(envs.count)
        for _ in range(config.eval_max_steps):
            scores = forward(params, episodes.stack.frames)
            step = episodes.step(nearly_greedy(scores, config.eval_epsilon, random))
            totals += step.reward * playing
            playing &= ~step.ended
            if not playing.any():
                break
        returns += totals[:wanted].tolist()
    return returns


class Evaluator:
    def __init__(
        self, config: Config, behaviour: Behaviour, envs: BatchedEnv, queue: EvaluatorLink
    ) -> None:
        self._config = config
        self._forward = greedy_forward(behaviour)
        self._envs = envs
        self._queue = queue

    def step(self, timeout: float) -> bool:
        """Runs one evaluation, if one is asked for within the time-out."""
        job = self._queue.take_job(timeout)
        if job is None:
            return False
        started = time.perf_counter()
        params = on_cpu(job.snapshot.params)
        with interrupts.allowed():
            returns = greedy_returns(self._forward, params, self._envs, self._config, job.seed)
        self._queue.report_returns(job.seed, returns, time.perf_counter() - started)
        return True

    def close(self) -> None:
        self._envs.close()
