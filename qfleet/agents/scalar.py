"""Heads with one value per action and a hard maximum in the target."""

import jax
import jax.numpy as jnp
import numpy as np

from qfleet import losses
from qfleet.agents.base import Apply, Head, as_priority
from qfleet.learners.update import LossOutput
from qfleet.losses.td import selected_value
from qfleet.networks.dense import streams, trunk
from qfleet.replay.items import Transitions

# Added to priorities, which keeps demonstrations in play (Hester et al., 2018).
_DEMONSTRATED, _PLAYED = 1.0, 0.001


class ScalarHead(Head[jax.Array]):
    """A head that regresses one value per action, so that `hl_gauss` can replace its loss."""

    rescales = True

    def td(
        self, online: Apply[jax.Array], target: Apply[jax.Array], batch: Transitions
    ) -> LossOutput:
        """As `loss`, with the signed TD error in place of the priority."""
        return self.double_q_error(online, target, batch)

    def loss(
        self, online: Apply[jax.Array], target: Apply[jax.Array], batch: Transitions
    ) -> LossOutput:
        return as_priority(self.td(online, target, batch))


class DoubleQ(ScalarHead):
    """DQN (Mnih et al., 2015), with double Q-learning (van Hasselt et al., 2016)."""


class QLambda(ScalarHead):
    """Peng's Q(lambda). Every step begins an item, so only an item's first step is trained."""

    def steps(self) -> int:
        return self.settings.n_step

    def td(
        self, online: Apply[jax.Array], target: Apply[jax.Array], batch: Transitions
    ) -> LossOutput:
        q_tm1, steps = online(batch.s_tm1), batch.steps
        assert steps is not None
        q_t, selector = self.bootstrap(online, target, steps.s_t)
        v_t = selected_value(q_t, selector, self._rescale_eps)
        returns = losses.lambda_returns(steps.r_t, steps.discount_t, v_t, self.settings.trace_decay)
        nothing = jnp.zeros_like(batch.r_t)  # The return has done the bootstrapping.
        loss, error = losses.q_v_learning(
            q_tm1, batch.a_tm1, returns[:, 0], nothing, nothing, **self.td_options
        )
        return LossOutput(loss, error, {"value": v_t[:, 0]})


class FromRollouts(ScalarHead):
    """PQN (Gallici et al., 2025). Each item's reward is already its whole lambda return."""

    def td(
        self, online: Apply[jax.Array], target: Apply[jax.Array], batch: Transitions
    ) -> LossOutput:
        q_tm1, nothing = online(batch.s_tm1), jnp.zeros_like(batch.r_t)
        loss, error = losses.q_v_learning(
            q_tm1, batch.a_tm1, batch.r_t, nothing, nothing, **self.td_options
        )
        value = self.masked(self.values(q_tm1), batch.s_tm1).max(axis=-1)
        return LossOutput(loss, error, {"value": value})


class FromDemonstrations(Head[jax.Array]):
    """DQfD (Hester et al., 2018): DQN, and a margin by which demonstrated actions must lead."""

    rescales = True

    def steps(self) -> int:
        return 1

    def first_priorities(self, targets: np.ndarray, values: np.ndarray) -> np.ndarray:
        return super().first_priorities(targets, values) + _PLAYED

    def loss(
        self, online: Apply[jax.Array], target: Apply[jax.Array], batch: Transitions
    ) -> LossOutput:
        # A forbidden action is no rival to the demonstrated one.
        q_tm1 = self.masked(online(batch.s_tm1), batch.s_tm1)
        first = jax.tree.map(lambda x: x[:, 0], batch.steps)
        q_t, selector = self.bootstrap(online, target, batch.s_t)
        q_1, selector_1 = self.bootstrap(online, target, first.s_t)
        is_demo = jnp.zeros_like(batch.r_t) if batch.is_demo is None else batch.is_demo
        result = losses.dqfd(
            q_tm1,
            batch.a_tm1,
            batch.r_t,
            batch.discount_t,
            q_t,
            selector,
            first.r_t,
            first.discount_t,
            q_1,
            selector_1,
            is_demo,
            margin=self.settings.margin,
            margin_weight=self.settings.margin_weight,
            n_step_weight=self.settings.n_step_weight,
            **self.td_options,
        )
        priority = jnp.abs(result.td_error_1) + jnp.where(is_demo, _DEMONSTRATED, _PLAYED)
        metrics = {"demonstration_share": is_demo, "margin_loss": result.margin_loss}
        return LossOutput(result.loss, priority, {"value": selector.max(axis=-1), **metrics})


class Branching(Head[jax.Array]):
    """BDQ (Tavakoli et al., 2018): a branch for each dimension of the action.

    Values are [batch, branches, choices], and the branches share one state value.
    """

    rescales = True
    has_action_branches = True

    def network(self, features: jax.Array) -> jax.Array:
        branches, choices = self.action_spec.exists.shape
        x = trunk(features, self.settings)
        return streams(x, choices, branches, self.settings, value_outputs=1).swapaxes(1, 2)

    def first_priorities(self, targets: np.ndarray, values: np.ndarray) -> np.ndarray:
        return super().first_priorities(targets, values) * len(self.action_spec.sizes)

    def loss(
        self, online: Apply[jax.Array], target: Apply[jax.Array], batch: Transitions
    ) -> LossOutput:
        q_tm1 = online(batch.s_tm1)
        q_t, selector = self.bootstrap(online, target, batch.s_t)
        loss, errors = losses.branching_q_learning(
            q_tm1,
            batch.a_tm1,
            batch.r_t,
            batch.discount_t,
            q_t,
            selector,
            branch_target=self.settings.branch_target,
            **self.td_options,
        )
        return LossOutput(loss, jnp.abs(errors).sum(axis=-1), {"value": selector.max(axis=-1)})
