"""How long an evaluation plays: whole episodes, or a window of a task that has no end.

Nothing declares that a task has no end, so one episode is played to see whether it ends.
"""

from typing import NamedTuple

import numpy as np

from qfleet.config.settings import Config
from qfleet.envs.batched import BatchedEnv
from qfleet.envs.spec import Spec
from qfleet.envs.worker_link import EpisodesLost
from qfleet.messages import Horizon

LONGEST_WAIT = 100_000  # Steps for which an episode's end is awaited.
_SHORTEST_WAIT = 25_000
_LEAST_CUT = 10_000
_LONGEST_WINDOW = 10_000


class PlayLimits(NamedTuple):
    """The steps for which an episode is played."""

    cut_at: int  # One that does not end counts for what it had earned by then.
    wait: int  # It is played this far, in case it does end.
    is_per_step: bool = False


def limits_of(config: Config, horizon: Horizon, is_final: bool = True) -> PlayLimits:
    """How long an evaluation plays each episode.

    Those that are not final only draw a curve and rank policies, so they are brief.
    """
    if config.eval_max_steps:
        return PlayLimits(config.eval_max_steps, config.eval_max_steps)
    if horizon.is_endless:
        window = _window(config, is_final)
        return PlayLimits(window, window, is_per_step=True)
    cut_at = max(_LEAST_CUT, 10 * round(horizon.longest))
    if is_final and not horizon.waited:
        return PlayLimits(cut_at, max(cut_at, LONGEST_WAIT))
    return PlayLimits(cut_at, cut_at)


def warm_up_steps(window: int) -> int:
    """The start of a window, which is not scored since it shows the state that `reset` gave."""
    return window // 5


def needs_search(config: Config, horizon: Horizon) -> bool:
    """Whether it must first be found out if episodes end."""
    return not (config.eval_max_steps or horizon.longest or horizon.waited)


def wait_in_training(config: Config) -> int:
    """The steps that a run spends on that search, which are fewer if its budget is small."""
    return min(max(5 * config.steps, _SHORTEST_WAIT), LONGEST_WAIT)


def search_for_end(envs: BatchedEnv, spec: Spec, seed: int, most_steps: int) -> Horizon:
    """Plays at random until an episode ends."""
    random, observation = np.random.default_rng(seed), None
    for time in range(1, most_steps + 1):
        try:
            observation = observation or envs.reset(seed)
            actions = spec.random_actions(observation, random)
            step = envs.step(np.resize(actions, (envs.count, *actions.shape[1:])))
        except EpisodesLost:
            observation = None
            continue
        if step.ended.any():
            return Horizon(longest=time)
        observation = step.observation
    return Horizon(waited=most_steps)


def _window(config: Config, is_final: bool) -> int:
    """The steps of each copy, such that ten copies use about an evaluation's share of steps."""
    if is_final:
        return min(max(config.steps // 200, 300), _LONGEST_WINDOW)
    return min(max(config.eval_period // 50, 50), _LONGEST_WINDOW)
