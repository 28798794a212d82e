"""The short way to write an agent that has no state."""

from typing import Any

import jax

from qfleet.agents.agent import Agent
from qfleet.agents.base import AgentBase, Apply
from qfleet.learners.update import LossOutput
from qfleet.replay.items import Transitions

_DELEGATED = ("network", "values", "scores", "masked", "steps", "optimizers", "first_priorities")


class Head(AgentBase):
    """Subclass it, write `loss`, and pass the class as `agent`. See docs/own-agents.md."""

    def loss(self, online: Apply, target: Apply, batch: Transitions) -> LossOutput:
        raise NotImplementedError


class HeadAgent(Agent):
    """A head as an agent. A head is not one itself, so that `Agent` can grow without a clash."""

    def __init__(self, head: Head) -> None:
        super().__init__(head.settings, head._actions)
        self.head = head
        for name in (*_DELEGATED, "_scores_at", "_after_loss"):
            setattr(self, name, getattr(head, name))

    def loss(
        self, online: Any, target: Any, batch: Any, key: jax.Array, step: jax.Array
    ) -> LossOutput:
        return self.head.loss(online, target, batch)
