"""C51 and HL-Gauss: heads that give logits over a support, the range of returns that atoms span."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from qfleet import losses
from qfleet.agents.base import AgentSettings, Apply, Head
from qfleet.agents.scalar import ScalarHead
from qfleet.envs.actions import Actions
from qfleet.learners.update import LossOutput, Metrics
from qfleet.losses.distributional import atoms_of, expected_values, histogram_means
from qfleet.losses.scaling import rescaled
from qfleet.losses.shared import of_action
from qfleet.networks.network import Frames, ParamTree
from qfleet.replay.items import Transitions

_FIRST_REACH = 1e-6  # Less than any reward, so that the rewards alone set the scale.
_WORRYING_EDGE_MASS = 0.1
_TAIL = 0.01  # The mass at each end of a target that the support need not widen for.
_SPARE_BINS = 2  # Beyond each end. A Gaussian that is cut off there would have another mean.
FEWEST_BINS = 2 * _SPARE_BINS + 1


class Histograms(NamedTuple):
    """A histogram of returns for each action, and how far their support reaches."""

    logits: jax.Array  # [..., actions, atoms]
    reach: jax.Array | None = None  # [...], the same throughout. None if both ends are given.


class HeadWithSupport(Head[Histograms]):
    """A head that gives logits over a support, which widens to hold its targets.

    An end that the user has not given lies `reach` from 0, so widening leaves a value of 0 where
    it is. The reach is a parameter, so actors, checkpoints and saved policies have it. The target
    network has its own, so widening does not feed on itself: as with values, each new target can
    add only the rewards of one item.
    """

    def __init__(self, settings: AgentSettings, actions: Actions) -> None:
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

    def follow_metrics(self, params: ParamTree, metrics: Metrics) -> ParamTree:
        # A network that does not learn could not follow the atoms as they move.
        if not (self._follows_returns and self.settings.learning_rate):
            return params
        reach = params["head"]["support"]["reach"] * metrics["support_growth"]
        return params | {"head": params["head"] | {"support": {"reach": reach}}}

    def warning_for_metrics(self, metrics: Mapping[str, float]) -> str | None:
        if metrics.get("edge_mass", 0) > _WORRYING_EDGE_MASS:
            return (
                f"{metrics['edge_mass']:.0%} of the targets' mass is piling up at the edges of the "
                "support, so values are clipped at v_min or v_max. A new run that leaves them out "
                "has a support that follows the returns."
            )
        return None

    def _ends(self, outputs: Histograms) -> tuple[Any, Any]:
        """The lowest and highest return, as numbers or as arrays that broadcast with the logits."""
        return self._ends_at(None if outputs.reach is None else outputs.reach[..., None, None])

    def _batch_ends(self, outputs: Histograms) -> tuple[Any, Any]:
        """The lowest and highest return as two scalars, for a loss."""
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
        below, above = self._origins
        metrics = {}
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


class C51(HeadWithSupport):
    """C51 (Bellemare et al., 2017): learns each action's distribution over the atoms."""

    def values(self, outputs: Histograms) -> jax.Array:
        return expected_values(outputs.logits, *self._ends(outputs))

    def first_priorities(self, targets: np.ndarray, values: np.ndarray) -> np.ndarray:
        low, high = self.settings.v_min, self.settings.v_max
        if low is None or high is None:
            # An actor has no scale for errors, so it supposes a large one.
            return np.full_like(targets, np.log(self.settings.num_atoms))
        return np.abs(targets - values) / self._spacing(low, high)

    def loss(
        self, online: Apply[Histograms], target: Apply[Histograms], batch: Transitions
    ) -> LossOutput:
        now = online(batch.s_tm1)
        after, selector = self.bootstrap(online, target, batch.s_t)
        low, high = self._batch_ends(now)
        low_t, high_t = self._batch_ends(after)
        # The loss takes one support, so the reward and the discount map it to the target's.
        stretch = (high_t - low_t) / (high - low)
        r_t = batch.r_t + batch.discount_t * (low_t - stretch * low)
        loss, kl, probs = losses.categorical_q_learning(
            now.logits,
            batch.a_tm1,
            r_t,
            batch.discount_t * stretch,
            after.logits,
            selector,
            v_min=low,
            v_max=high,
        )
        # Mass at an edge does harm only if the step would have carried it further out.
        margin = 1e-3 * self._spacing(low, high)
        cut_below = probs[:, 0] * (batch.r_t + batch.discount_t * low_t < low - margin)
        cut_above = probs[:, -1] * (batch.r_t + batch.discount_t * high_t > high + margin)
        tails_t = _tails(of_action(after.logits, selector.argmax(axis=-1)), low_t, high_t)
        tails = batch.r_t + batch.discount_t * tails_t
        metrics = self._support_metrics(now, tails, cut_below, cut_above)
        return LossOutput(loss, kl, {"value": selector.max(axis=-1), **metrics})

    def _spacing(self, low: float, high: float) -> float:
        return (high - low) / (self.settings.num_atoms - 1)


def _tails(logits: jax.Array, low: float, high: float) -> jax.Array:
    """The atoms at which each distribution's two tails begin: [2, batch]."""
    below = jax.nn.softmax(logits).cumsum(axis=-1)
    places = jnp.stack([(below > level).argmax(axis=-1) for level in (_TAIL, 1 - _TAIL)])
    return atoms_of(logits, low, high)[places]


class HistogramHead(HeadWithSupport):
    """HL-Gauss (Farebrother et al., 2024): a scalar head that learns by cross-entropy.

    The scalar head gets the means of the histograms as its outputs, and gives the targets.
    """

    def __init__(self, scalar: ScalarHead) -> None:
        super().__init__(scalar.settings, scalar.action_spec)
        self._scalar = scalar

    def values(self, outputs: Histograms) -> jax.Array:
        return self._scalar.values(self._means(outputs))

    def scores(self, outputs: Histograms, key: jax.Array | None) -> jax.Array | None:
        return self._scalar.scores(self._means(outputs), key)

    def steps(self) -> int:
        return self._scalar.steps()

    def loss(
        self, online: Apply[Histograms], target: Apply[Histograms], batch: Transitions
    ) -> LossOutput:
        now = online(batch.s_tm1)
        low, high = self._batch_ends(now)

        def online_means(s: Frames, /, **options: object) -> jax.Array:
            # A second pass would have other noise.
            return self._means(now if s is batch.s_tm1 else online(s))

        def target_means(s: Frames, /, **options: object) -> jax.Array:
            after = target(s)
            means = self._means(after)
            # A mean among the spare bins would widen the support with no reward to show for it.
            return means.clip(*self._batch_ends(after)) if self._follows_returns else means

        _, error, metrics = self._scalar.td(online_means, target_means, batch)
        wanted = of_action(self._means(now), batch.a_tm1) + error
        held = wanted.clip(low, high)
        loss = losses.hl_gauss(now.logits, batch.a_tm1, held, **self._edges(low, high)).loss
        margin = (high - low) / self.settings.num_atoms / 10
        support = self._support_metrics(now, wanted, wanted < low - margin, wanted > high + margin)
        return LossOutput(loss, abs(error + held - wanted), {**metrics, **support})

    def _means(self, outputs: Histograms) -> jax.Array:
        return histogram_means(outputs.logits, **self._edges(*self._ends(outputs)))

    def _edges(self, low: Any, high: Any) -> dict[str, Any]:
        """The outer edges of the outermost bins, as keywords."""
        bins = self.settings.num_atoms
        middle, half = (low + high) / 2, (high - low) / (bins - 2 * _SPARE_BINS) * bins / 2
        return {"v_min": middle - half, "v_max": middle + half}
