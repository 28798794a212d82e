"""Heads that learn quantiles of the return: [batch, actions, quantiles]."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

from qfleet import losses
from qfleet.agents.base import Apply, Head, Outputs
from qfleet.learners.update import LossOutput
from qfleet.losses.distributional import binned_mean, even_levels, midpoints
from qfleet.networks.dense import quantiles_at, trunk
from qfleet.networks.rows import RowFeatures, row_quantiles_at
from qfleet.replay.items import Transitions


class _Quantiles(Head[Outputs]):
    """A head whose priority is its quantile loss."""

    def first_priorities(self, targets: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Roughly the loss if every quantile were off by the same error."""
        return np.abs(targets - values) * self.settings.num_quantiles / 2

    def _trunk(self, features: jax.Array | RowFeatures) -> Any:
        return features if isinstance(features, RowFeatures) else trunk(features, self.settings)

    def _at(self, levels: jax.Array, x: jax.Array | RowFeatures) -> jax.Array:
        settings = self.settings
        if isinstance(x, RowFeatures):
            return row_quantiles_at(levels, x, settings.cosines, settings)
        return quantiles_at(levels, x, self.action_spec.count, settings.cosines, settings)


class EvenQuantiles(_Quantiles[jax.Array]):
    """QR-DQN (Dabney et al., 2018a): quantiles at evenly spaced levels."""

    def network(self, features: jax.Array) -> jax.Array:
        return self.layers(features, self.settings.num_quantiles)

    def values(self, outputs: jax.Array) -> jax.Array:
        return outputs.mean(axis=-1)

    def loss(
        self, online: Apply[jax.Array], target: Apply[jax.Array], batch: Transitions
    ) -> LossOutput:
        dist_tm1 = online(batch.s_tm1)
        dist_t, selector = self.bootstrap(online, target, batch.s_t)
        loss = losses.quantile_q_learning(
            dist_tm1,
            batch.a_tm1,
            batch.r_t,
            batch.discount_t,
            dist_t,
            selector,
            kappa=self.settings.kappa,
        )
        return LossOutput(loss, loss, {"value": selector.max(axis=-1)})


class Drawn(NamedTuple):
    """IQN's outputs: the levels that were drawn, and the quantiles at them."""

    levels: jax.Array
    quantiles: jax.Array


class ImplicitQuantiles(_Quantiles[Drawn]):
    """IQN (Dabney et al., 2018b): quantiles at levels that are drawn at random."""

    def network(self, features: jax.Array, count: int | None = None) -> Drawn:
        """The quantiles at `count` levels, or else at those for acting.

        With no random key the levels are evenly spaced.
        """
        settings = self.settings
        shape = (len(features), count or settings.acting_quantiles)
        key = hk.maybe_next_rng_key()
        levels = even_levels(shape[1]) if key is None else jax.random.uniform(key, shape)
        levels = jnp.broadcast_to(levels * (1 if count else settings.cvar), shape)
        return Drawn(levels, self._at(levels, self._trunk(features)))

    def values(self, outputs: Drawn) -> jax.Array:
        return outputs.quantiles.mean(axis=-1)

    def loss(self, online: Apply[Drawn], target: Apply[Drawn], batch: Transitions) -> LossOutput:
        settings = self.settings
        levels, dist_tm1 = online(batch.s_tm1, count=settings.num_quantiles)
        after, selector = self.bootstrap(online, target, batch.s_t, count=settings.target_quantiles)
        loss = losses.iqn(
            dist_tm1,
            batch.a_tm1,
            batch.r_t,
            batch.discount_t,
            after.quantiles,
            levels,
            selector,
            kappa=settings.kappa,
        )
        return LossOutput(loss, loss, {"value": selector.max(axis=-1)})


class Proposed(NamedTuple):
    """FQF's outputs: the edges of the bins of levels, and the quantiles in them."""

    edges: jax.Array
    entropy: jax.Array  # Of the bins' widths.
    quantiles: jax.Array  # At the bins' midpoints, and then at any other levels.


class ProposedQuantiles(_Quantiles[Proposed]):
    """FQF (Yang et al., 2019): quantiles at levels that a network proposes."""

    def network(
        self, features: jax.Array, edges: jax.Array | None = None, at_edges: bool = False
    ) -> Proposed:
        """Given `edges` replace the proposed ones. `at_edges` adds quantiles at the inner ones."""
        x = self._trunk(features)
        propose = hk.Linear(self.settings.num_quantiles, w_init=jnp.zeros, name="fractions")
        log_widths = jax.nn.log_softmax(propose(jax.lax.stop_gradient(getattr(x, "context", x))))
        widths = jnp.exp(log_widths)
        if edges is None:
            edges = jnp.pad(widths.cumsum(axis=-1), [(0, 0), (1, 0)])
        levels = midpoints(edges)
        if at_edges:
            levels = jnp.concatenate([levels, edges[:, 1:-1]], axis=-1)
        levels = jax.lax.stop_gradient(levels)
        return Proposed(edges, -(widths * log_widths).sum(axis=-1), self._at(levels, x))

    def values(self, outputs: Proposed) -> jax.Array:
        return binned_mean(outputs.edges, outputs.quantiles)

    def optimizers(self) -> Mapping[str, optax.GradientTransformation]:
        return {"fractions": optax.rmsprop(self.settings.fraction_learning_rate, decay=0.95)}

    def loss(
        self, online: Apply[Proposed], target: Apply[Proposed], batch: Transitions
    ) -> LossOutput:
        settings = self.settings
        edges, entropy, both = online(batch.s_tm1, at_edges=True)
        dist_tm1, dist_at_edges = jnp.split(both, [settings.num_quantiles], axis=-1)
        dist_t = target(batch.s_t, edges=edges).quantiles
        selecting = (online if settings.double else target)(batch.s_t)
        selector = self.masked(self.values(selecting), batch.s_t)
        loss = losses.fqf(
            dist_tm1,
            batch.a_tm1,
            batch.r_t,
            batch.discount_t,
            dist_t,
            edges,
            selecting.edges,
            # A forbidden action gets a finite number, since a bin may have no width.
            jnp.where(jnp.isneginf(selector)[..., None], -1e30, selecting.quantiles),
            kappa=settings.kappa,
        )
        proposal = losses.fqf_fraction(edges, batch.a_tm1, dist_tm1, dist_at_edges)
        proposal -= settings.fraction_entropy_weight * entropy
        proposal -= jax.lax.stop_gradient(proposal)  # Only its gradient has a meaning.
        metrics = {"value": selector.max(axis=-1), "fraction_entropy": entropy}
        return LossOutput(loss + proposal, loss, metrics)
