"""Fits the support of C51 or HL-Gauss to the scale of the rewards, and watches that it holds."""

import numpy as np

from qfleet.actors.context import Context
from qfleet.actors.forward import Choice
from qfleet.actors.loop import ActingLoop
from qfleet.envs.arrays import MASK
from qfleet.envs.batched import BatchedEnv, Step
from qfleet.envs.spec import Observation, Spec
from qfleet.errors import notify
from qfleet.losses.returns import learned_reward
from qfleet.seeds import derive_seed
from qfleet.settings.config import Config

_STEPS_OF_RANDOM_PLAY = 1000
_LONGEST_HORIZON = 1000
_WORRYING_EDGE_MASS = 0.1


class EdgeWatch:
    """Warns, once, if the learner's metrics show that the support is too narrow."""

    def __init__(self) -> None:
        self._has_warned = False

    def check(self, metrics: dict[str, float]) -> None:
        if metrics.get("edge_mass", 0) > _WORRYING_EDGE_MASS and not self._has_warned:
            self._has_warned = True
            notify(
                f"{metrics['edge_mass']:.0%} of the targets' mass is piling up at the edges of the "
                "support, so values are clipped. Start again with v_min and v_max further apart."
            )


def fit_support(config: Config, spec: Spec, envs: BatchedEnv) -> tuple[float, float]:
    """`v_min` and `v_max`, each the given one or else a guess from random play.

    Each edge allows for twice the most extreme return or reward seen. Good play may also make
    episodes last, so unless their length is fixed the top allows for the usual gain going on.
    """
    steps = [
        step._replace(reward=learned_reward(step.reward, config.reward_clip, 1.0))
        for step in _play_at_random(config, spec, envs)
    ]
    rewards = np.concatenate([step.reward[step.taken] for step in steps])
    returns, gamma = [np.zeros(envs.count)], max(config.discounts or [config.discount])
    for step in reversed(steps):
        sign = np.where(step.discount < 0, -1, 1)  # The turn passes.
        returns.append(step.reward + gamma * sign * ~step.ended * returns[-1])
    terminations = np.flatnonzero([step.discount[0] == 0 for step in steps])
    has_fixed_length = len(terminations) > 2 and np.ptp(np.diff(terminations)) == 0
    horizon = 1 if has_fixed_length else 1 / max(1 - gamma, 1 / _LONGEST_HORIZON)
    # Random play may never find a reward of the other sign, so both sides get some room.
    least = 2 * np.abs(rewards).max() or 1.0
    below = max(least, -2 * np.min(returns))
    above = max(least, 2 * np.max(returns), rewards.clip(min=0).mean() * horizon)
    if spec.players:  # What one side gains, the other loses.
        below = above = max(least, 2 * np.abs(returns).max())
    low, high = (float(f"{edge * config.reward_scale:.3g}") for edge in (-below, above))
    if config.v_min is not None:
        return config.v_min, high if high > config.v_min else config.v_min + high - low
    if config.v_max is not None:
        return low if low < config.v_max else config.v_max - high + low, config.v_max
    return low, high


def _play_at_random(config: Config, spec: Spec, envs: BatchedEnv) -> list[Step]:
    seed = derive_seed(config.seed, "support")
    random = np.random.default_rng(seed)

    def choose(frames: Observation) -> Choice:
        masks = frames.get(
            MASK, np.broadcast_to(spec.actions.exists, (envs.count, 1, *spec.choices))
        )[:, 0]
        return Choice(None, masks * random.random(masks.shape))

    loop = ActingLoop(envs, choose, Context(None), 1, seed, "the trial that fits the support")
    length = min(_STEPS_OF_RANDOM_PLAY, max(2, config.steps // envs.count))
    return [loop.step().step for _ in range(length)]
