"""Plays the run's rule wherever a policy's forward pass would play."""

import dataclasses

import numpy as np

from qfleet.actors.carry import Arrays, Inputs
from qfleet.actors.forward import HostChoice
from qfleet.envs.arrays import MASK
from qfleet.envs.rules import RULE_ACTION
from qfleet.envs.spec import Spec
from qfleet.messages import Params


@dataclasses.dataclass(frozen=True)
class _Blind:
    """The behaviour of what is shown nothing beside the observation."""

    inputs: Inputs = dataclasses.field(default_factory=Inputs)


class RuleForward:
    """Stands in for a greedy `Forward`: its best action is the one that came with the observation.

    So it needs environments that ask the rule, as those of a `Task` with a `rule` do.
    """

    def __init__(self, spec: Spec) -> None:
        self.behaviour = _Blind()
        self._actions = spec.actions

    def __call__(self, params: Params, frames: Arrays) -> HostChoice:
        allowed = self._actions.exists
        if MASK in frames:
            allowed = self._actions.choosable(frames[MASK][:, -1])
        is_chosen = frames[RULE_ACTION][:, -1, ..., None] == np.arange(allowed.shape[-1])
        scores = np.where(allowed, is_chosen, -np.inf)
        return HostChoice(scores, scores)
