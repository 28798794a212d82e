"""The support of C51 and HL-Gauss: the range of returns that their atoms span."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from qfleet.agents.head import Head
from qfleet.envs.actions import Actions
from qfleet.errors import notify
from qfleet.losses.rescaling import rescaled
from qfleet.messages import Params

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
