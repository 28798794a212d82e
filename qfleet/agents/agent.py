"""The interface of an agent: how it acts, and how it learns."""

from typing import Any, ClassVar, Literal

import jax

from qfleet.actors.forward import Choice
from qfleet.agents.base import AgentBase
from qfleet.learners.update import LossOutput
from qfleet.messages import Params


class Agent(AgentBase):
    """Subclass it, write `loss`, and pass the class as `agent`. See docs/own-agents.md.

    `online` and `target` are the network under each set of parameters: `online(observation)` is
    `online.run(self.network, online.features(observation))`. Without a `key` there is no noise,
    as in evaluation.
    """

    items: ClassVar[Literal["transitions", "sequences"]] = "transitions"  # What `loss` is given.

    def initial_state(self, count: int, key: jax.Array | None) -> Any:
        """A nest of arrays, [count, ...], with which that many episodes begin."""
        return None

    def act(self, online: Any, observation: Any, state: Any, key: jax.Array | None) -> Choice:
        """It must run each Haiku module that the loss uses, since that makes the parameters."""
        outputs = online(observation)
        return Choice(self.values(outputs), self._scores_at(outputs, observation, key), state)

    def loss(
        self, online: Any, target: Any, batch: Any, key: jax.Array, step: jax.Array
    ) -> LossOutput:
        raise NotImplementedError

    def after_update(self, params: Params, key: jax.Array, step: jax.Array) -> Params:
        """May change `params["torso"]` and `params["head"]` after each step of the optimiser."""
        return params

    def _observe(self, params: Params, batches: Any) -> Params:
        """For statistics of the batches, which come with one more axis in front."""
        return params
