"""The support of C51 and HL-Gauss: the range of returns that their atoms span."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from qfleet.actors.context import Context
from qfleet.actors.forward import Choice
from qfleet.actors.loop import ActingLoop
from qfleet.agents.head import Head
from qfleet.envs.actions import Actions
from qfleet.envs.arrays import MASK
from qfleet.envs.batched import BatchedEnv, Step
from qfleet.envs.spec import Observation, Spec
from qfleet.errors import notify
from qfleet.losses.rescaling import rescaled
from qfleet.losses.returns import learned_reward
from qfleet.messages import Params
from qfleet.seeds import derive_seed
from qfleet.settings.config import Config

_STEPS_OF_RANDOM_PLAY = 1000
_LONGEST_HORIZON = 1000
_FIRST_REACH = 1e-6  # Less than any reward, so that the rewards alone set the scale.
_WORRYING_EDGE_MASS = 0.1


class Histograms(NamedTuple):
    logits: jax.Array  # [..., actions, atoms]
    reach: jax.Array | None = None  # [...], the same throughout. None if both ends are given.


class HeadWithSupport(Head):
    """A head that gives logits over a support, which widens to hold its targets.

    An end that the user has not given lies `reach` from 0, so widening leaves a value of 0 where
    it is. The reach is a parameter, so actors, checkpoints and saved policies have it. The target
    network has its own, so widening does not feed on itself: as with values, each new target can
    add only the rewards of one item.
    """

    def __init__(self, settings: Any, actions: Actions) -> None:
        super().__init__(settings, actions)
        self._given_low, self._given_high = (
            None if end is None else float(rescaled(end, self._rescale_eps))
            for end in (settings.v_min, settings.v_max)
        )
        self._follows_returns = None in (self._given_low, self._given_high)

    def network(self, features: jax.Array) -> Histograms:
        logits = self.layers(features, self.settings.num_atoms)
        if not self._follows_returns:
            return Histograms(logits)
        first = max(_FIRST_REACH, abs(self._given_low or 0), abs(self._given_high or 0))
        with hk.name_scope("support"):
            reach = hk.get_parameter("reach", (), init=hk.initializers.Constant(first))
        return Histograms(logits, jnp.full(len(logits), jax.lax.stop_gradient(reach)))

    def _after_loss(self, params: Params, metrics: Mapping[str, Any]) -> Params:
        # A network that does not learn could not follow the atoms as they move.
        if not (self._follows_returns and self.settings.learning_rate):
            return params
        reach = params["head"]["support"]["reach"] * metrics["support_growth"]
        return params | {"head": params["head"] | {"support": {"reach": reach}}}

    def _ends(self, outputs: Histograms) -> tuple[Any, Any]:
        """The lowest and highest return, as numbers or as arrays that broadcast with the logits."""
        return self._ends_at(None if outputs.reach is None else outputs.reach[..., None, None])

    def _batch_ends(self, outputs: Histograms) -> tuple[Any, Any]:
        """The same as two scalars, for a loss."""
        return self._ends_at(None if outputs.reach is None else outputs.reach.max())

    def _ends_at(self, reach: Any) -> tuple[Any, Any]:
        below, above = self._origins
        low = below - reach if self._given_low is None else self._given_low
        high = above + reach if self._given_high is None else self._given_high
        return low, high

    @property
    def _origins(self) -> tuple[float, float]:
        """Where the reach of each end is measured from: 0, unless the other end is beyond it."""
        return min(0, self._given_high or 0), max(0, self._given_low or 0)

    def _support_metrics(
        self, outputs: Histograms, targets: jax.Array, cut_below: jax.Array, cut_above: jax.Array
    ) -> dict[str, jax.Array]:
        """How much the support must widen to hold `targets`, and the mass cut at given ends."""
        metrics, (below, above) = {}, self._origins
        needed, cut = [], []
        if self._given_low is None:
            needed.append(below - targets.min())
        else:
            cut.append(cut_below)
        if self._given_high is None:
            needed.append(targets.max() - above)
        else:
            cut.append(cut_above)
        if outputs.reach is not None:
            metrics["support_growth"] = (jnp.stack(needed).max() / outputs.reach.max()).clip(min=1)
        if cut:
            metrics["edge_mass"] = jnp.stack(cut).sum(axis=0)
        return metrics


class EdgeWatch:
    """Warns, once, if the learner's metrics show that a given end of the support cuts returns."""

    def __init__(self) -> None:
        self._has_warned = False

    def check(self, metrics: dict[str, float]) -> None:
        if metrics.get("edge_mass", 0) > _WORRYING_EDGE_MASS and not self._has_warned:
            self._has_warned = True
            notify(
                f"{metrics['edge_mass']:.0%} of the targets' mass is piling up at the edges of the "
                "support, so values are clipped at v_min or v_max. A new run that leaves them out "
                "has a support that follows the returns."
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
