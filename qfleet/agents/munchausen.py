"""Heads that add the log-policy to the reward (Vieillard et al., 2020)."""

from typing import Any

import jax

from qfleet import losses
from qfleet.agents.base import Apply, Head
from qfleet.agents.quantile import Drawn, ImplicitQuantiles
from qfleet.agents.scalar import ScalarHead
from qfleet.learners.update import LossOutput
from qfleet.losses.td import Munchausen, soft_expectation
from qfleet.replay.items import Transitions


class MunchausenQ(ScalarHead):
    """M-DQN: DQN with the Munchausen bonus and a soft target."""

    def td(
        self, online: Apply[jax.Array], target: Apply[jax.Array], batch: Transitions
    ) -> LossOutput:
        q_tm1, q_tm1_target, q_t = online(batch.s_tm1), target(batch.s_tm1), target(batch.s_t)
        result, metrics = _munchausen(self, q_tm1, q_tm1_target, q_t, batch)
        metrics["value"] = self.masked(self.values(q_t), batch.s_t).max(axis=-1)
        return LossOutput(result.loss, result.td_error, metrics)


class MunchausenQuantiles(ImplicitQuantiles):
    """M-IQN: IQN with the Munchausen bonus and a soft target."""

    def loss(self, online: Apply[Drawn], target: Apply[Drawn], batch: Transitions) -> LossOutput:
        settings = self.settings
        levels, dist_tm1 = online(batch.s_tm1, count=settings.num_quantiles)
        after = target(batch.s_t, count=settings.target_quantiles)
        q_tm1 = self.values(target(batch.s_tm1))
        q_t = self.values(after if settings.cvar == 1 else target(batch.s_t))
        scalar, metrics = _munchausen(self, q_tm1, q_tm1, q_t, batch)
        q_t = self.masked(q_t, batch.s_t)
        # Each quantile, averaged over the soft policy, stands in for the one next action.
        dist_t = soft_expectation(
            q_t[:, None] / settings.temperature,
            after.quantiles.swapaxes(1, 2),
            settings.temperature,
        )
        reward = batch.r_t + scalar.bonus
        loss = losses.iqn(
            dist_tm1,
            batch.a_tm1,
            reward,
            batch.discount_t,
            dist_t[:, None],
            levels,
            kappa=settings.kappa,
        )
        return LossOutput(loss, loss, metrics | {"value": q_t.max(axis=-1)})


def _munchausen(
    head: Head[Any], q_tm1: jax.Array, q_tm1_target: jax.Array, q_t: jax.Array, batch: Transitions
) -> tuple[Munchausen, dict[str, jax.Array]]:
    """The scalar loss under the head's masks and settings, and its metrics."""
    result = losses.munchausen(
        q_tm1,
        batch.a_tm1,
        batch.r_t,
        batch.discount_t,
        head.masked(q_tm1_target, batch.s_tm1),
        head.masked(q_t, batch.s_t),
        temperature=head.settings.temperature,
        alpha=head.settings.munchausen_alpha,
        clip_min=head.settings.munchausen_clip,
        **head.td_options,
    )
    return result, {"action_gap": result.action_gap, "clip_fraction": result.clipfrac}
