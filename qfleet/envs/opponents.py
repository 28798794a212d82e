"""The other side of a game: a user's rule, or random play."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from qfleet.config import references
from qfleet.config.settings import Config
from qfleet.envs.masks import checked_flags
from qfleet.envs.rules import Rule
from qfleet.errors import InputError


def opponent_rule(config: Config) -> Callable[..., Any] | None:
    """None stands for random play."""
    if config.opponent == references.GIVEN_IN_PYTHON:
        raise InputError("opponent was a function that a config file cannot name. Give it again.")
    return None if config.opponent == "random" else references.resolve(config.opponent, "opponent")


def illegal_move(action: Any) -> InputError:
    return InputError(f"The opponent chose {action!r}, which is not an allowed action there.")


class Opponent:
    """Plays one seat for one game."""

    def __init__(
        self, space: Any, rule: Callable[..., Any] | None, random: np.random.Generator
    ) -> None:
        self._space = copy.deepcopy(space)  # A game's copies may share one, and its random stream.
        self._space.seed(int(random.integers(2**31)))
        self._rule = rule and Rule("opponent", rule)

    def __call__(self, observation: Any, info: dict[str, Any], mask: Any) -> Any:
        space = self._space
        if isinstance(mask, np.ndarray | list):
            mask = checked_flags(np.array([mask]))[0].astype(np.int8)
        if not self._rule:
            return space.sample(mask)
        action = self._rule(observation, info)
        if isinstance(space, spaces.Discrete):
            allowed = np.arange(space.n) if mask is None else np.flatnonzero(mask)
            if np.ndim(action) or action not in (space.start + allowed).tolist():
                raise illegal_move(action)
            return int(action)
        return action
