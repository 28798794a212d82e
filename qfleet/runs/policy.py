"""A trained policy, loaded to act."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from qfleet.actors.acting import greedy_forward
from qfleet.actors.variable_client import on_cpu
from qfleet.envs.spec import MASK, Observation, SpecError
from qfleet.envs.stacking import FrameStack
from qfleet.errors import InputError
from qfleet.runs.policy_file import SavedPolicy


def load(
    run_dir: str | os.PathLike[str],
    *,
    last: bool = False,
    torso: Callable[..., Any] | None = None,
) -> "Policy":
    """The run's best policy, or with `last` the one in its newest checkpoint.

    Loading runs no code that the files name, so a run with its own `torso` needs it again.
    """
    return Policy(SavedPolicy.read(run_dir, last), torso)


class Policy:
    """Acts greedily, on the CPU. Get one from `qfleet.load`.

    It takes one observation as the environment gives it, or a batch with one more leading axis.
    """

    def __init__(self, saved: SavedPolicy, torso: Callable[..., Any] | None) -> None:
        algorithm = saved.algorithm(torso)
        self._spec = algorithm.spec
        self._depth = algorithm.frame_stack
        self._reward_scale = saved.settings["reward_scale"]
        self._params = on_cpu(saved.params(algorithm))
        self._forward = greedy_forward(algorithm)
        self._history: FrameStack | None = None

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        """The best action, in the environment's own form. A frame stack moves on by one."""
        flat, is_batch = self._flatten(observation, action_mask)
        self._history = self._with(flat)
        best = self._forward(self._params, self._history.frames).argmax(axis=-1)
        actions = self._spec.actions.values[best]
        if is_batch:
            return actions
        return actions[0] if self._spec.actions.shape else int(actions[0])

    def q_values(self, observation: Any, action_mask: Any = None) -> np.ndarray:
        """Each action's expected discounted return; minus infinity where it is masked."""
        flat, is_batch = self._flatten(observation, action_mask)
        values = self._forward(self._params, self._with(flat).frames) / self._reward_scale
        return values if is_batch else values[0]

    def reset(self) -> None:
        """Starts a new episode. Only a policy trained with `frame_stack` needs this."""
        self._history = None

    def _with(self, flat: Observation) -> FrameStack:
        stack = FrameStack(flat, self._depth)
        if self._history is not None and self._depth > 1:
            if any(len(x) != len(flat[name]) for name, x in self._history.frames.items()):
                raise InputError("The batch size changed within an episode. Call reset() first.")
            stack.frames = self._history.peek(flat)
        return stack

    def _flatten(self, observation: Any, mask: Any) -> tuple[Observation, bool]:
        spec, field = self._spec, self._spec.fields[0]
        if mask is not None and not spec.mask_source:
            raise InputError("This policy was trained without action masks, so it takes none.")
        try:
            leaf = np.asarray(field.pick(observation))
            is_batch = leaf.ndim == len(field.shape) + 1
            if mask is None and spec.mask_source == "info":
                warnings.warn(
                    "This policy was trained with info['action_mask'], and may choose forbidden "
                    "actions without it. Pass action_mask=info['action_mask'].",
                    stacklevel=3,
                )
                mask = np.ones((*leaf.shape[:is_batch], spec.actions.count))
            if is_batch:
                return spec.flatten(observation, {MASK: mask}), True
            return spec.stack([observation], [{MASK: mask}]), False
        except SpecError as error:
            raise InputError(f"The policy cannot take this observation: {error}") from None
