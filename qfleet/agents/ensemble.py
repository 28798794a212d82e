"""Bootstrapped DQN with randomised priors (Osband et al., 2018)."""

import functools
from collections.abc import Mapping
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from qfleet import losses
from qfleet.actors.forward import Choice
from qfleet.agents.algorithm import BoundNetwork
from qfleet.agents.base import Agent, Apply
from qfleet.learners.update import Batch, LossOutput
from qfleet.networks.dense import streams, trunk
from qfleet.networks.network import Frames
from qfleet.replay.items import Transitions

_PRIOR = "prior"


class Bootstrapped(Agent[jax.Array]):
    """An ensemble of value functions, of which an environment follows one for an episode.

    Each member learns to cancel its own random prior, so they disagree where data is lacking. The
    state is the member that is followed. Evaluation takes the mean of them all.
    """

    rescales = True
    # Scaled up, the small costs on the way to a first reward would outweigh the priors.
    least_reward_size = 1.0

    def network(self, features: jax.Array) -> jax.Array:
        """Values of shape [members, batch, actions]. Only the last hidden layer is not shared."""
        settings, actions = self.settings, self.action_spec.count
        x = trunk(features, settings)
        member = hk.transform(lambda x: streams(x, actions, 1, settings)[..., 0])
        keys = hk.next_rng_keys(settings.ensemble_size) if hk.running_init() else None
        params = hk.lift(jax.vmap(member.init, (0, None)), name="members")(keys, x)
        return jax.vmap(member.apply, (0, None, None))(params, hk.maybe_next_rng_key(), x)

    def optimizers(self) -> Mapping[str, optax.GradientTransformation]:
        return {_PRIOR: optax.set_to_zero()}

    def initial_state(self, count: int, key: jax.Array | None) -> jax.Array | None:
        size = self.settings.ensemble_size
        return None if key is None else jax.random.randint(key, (count,), 0, size)

    def act(
        self,
        online: BoundNetwork,
        observation: Frames,
        state: jax.Array | None,
        key: jax.Array | None,
    ) -> Choice:
        values = self.values(online(observation) + self._prior(online, observation))
        if state is None:
            return Choice(values.mean(axis=0))
        is_followed = jnp.arange(len(values))[:, None] == state
        return Choice(values.mean(axis=0), (values * is_followed[..., None]).sum(axis=0), state)

    def loss(
        self,
        online: BoundNetwork,
        target: BoundNetwork,
        batch: Batch,
        key: jax.Array,
        step: jax.Array,
    ) -> LossOutput:
        assert isinstance(batch, Transitions)
        q_tm1 = online(batch.s_tm1) + self._prior(online, batch.s_tm1)
        prior_t = self._prior(online, batch.s_t)

        def with_prior(network: BoundNetwork) -> Apply[jax.Array]:
            return lambda s, /, **options: network(s) + prior_t

        q_t, selector = self.bootstrap(with_prior(online), with_prior(target), batch.s_t)
        of_member: Any = functools.partial(losses.double_q_learning, **self.td_options)
        loss, error = jax.vmap(of_member, (0, None, None, None, 0, 0))(
            q_tm1, batch.a_tm1, batch.r_t, batch.discount_t, q_t, selector
        )
        metrics = {"value": selector.mean(axis=0).max(axis=-1)}
        return LossOutput(loss.mean(axis=0), abs(error).mean(axis=0), metrics)

    def _prior(self, online: BoundNetwork, observation: Frames) -> jax.Array:
        outputs = online.separate(_PRIOR)(observation)
        return self.settings.prior_scale * jax.lax.stop_gradient(outputs)
