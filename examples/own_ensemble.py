"""An agent with a state and a setting of its own: bootstrapped DQN (Osband et al., 2016)."""

from typing import Any

import jax
import jax.numpy as jnp

import qfleet
from qfleet import losses
from qfleet.agents import Agent, Choice, LossOutput, setting


class Ensemble(Agent):
    """Explores by following one member for a whole episode. Evaluation takes their mean."""

    members: int = setting(4, "Value functions in the ensemble.", at_least=1, fixed=True)

    def network(self, features: jax.Array) -> jax.Array:
        return self.layers(features, self.members)  # [batch, actions, members]

    def initial_state(self, count: int, key: Any) -> jax.Array:
        if key is None:
            return jnp.full((count, self.members), 1 / self.members)
        return jax.nn.one_hot(jax.random.randint(key, (count,), 0, self.members), self.members)

    def act(self, online: Any, observation: Any, state: jax.Array, key: Any) -> Choice:
        return Choice((online(observation) * state[:, None]).sum(axis=-1), state=state)

    def loss(self, online: Any, target: Any, batch: Any, key: Any, step: Any) -> LossOutput:
        def of_member(q_tm1: jax.Array, q_t: jax.Array) -> Any:
            v_t = self.masked(q_t, batch.s_t).max(axis=-1)
            return losses.q_v_learning(q_tm1, batch.a_tm1, batch.r_t, batch.discount_t, v_t)

        loss, error = jax.vmap(of_member, in_axes=-1)(online(batch.s_tm1), target(batch.s_t))
        return LossOutput(loss.mean(axis=0), priority=jnp.abs(error).mean(axis=0))


if __name__ == "__main__":
    result = qfleet.train("cartpole", agent=Ensemble, members=3, steps=30_000)
    print(result.summary["eval_return"])
