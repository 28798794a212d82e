"""A variant of your own: DQN with the mellowmax operator (Asadi and Littman, 2017)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import qfleet
from qfleet import losses
from qfleet.agents import Head, LossOutput


class Mellowmax(Head):
    """Bootstraps from between the mean and the maximum of the next values."""

    sharpness = 20.0

    def loss(self, online: Callable, target: Callable, batch: Any) -> LossOutput:
        q_t = self.masked(self.values(target(batch.s_t)), batch.s_t)
        allowed = jnp.isfinite(q_t).sum(axis=-1)
        v_t = (jax.nn.logsumexp(self.sharpness * q_t, axis=-1) - jnp.log(allowed)) / self.sharpness
        loss, error = losses.q_v_learning(
            online(batch.s_tm1), batch.a_tm1, batch.r_t, batch.discount_t, v_t, **self.td_options
        )
        return LossOutput(loss, priority=jnp.abs(error), metrics={"mellow_value": v_t})


if __name__ == "__main__":
    result = qfleet.train("cartpole", agent=Mellowmax, steps=30_000)
    print(result.summary["eval_return"])
