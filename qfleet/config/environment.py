"""The settings that fit qfleet to an environment as it was written."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

from qfleet.config.declare import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnvironmentSettings(Settings):
    """Environment"""

    wrappers: tuple[str | Callable[..., Any], ...] = setting(
        (),
        "module:callable names. Each takes the environment and gives another, in this order.",
        in_task=True,
        in_score=True,
    )
    observation_keys: tuple[str, ...] = setting(
        (), "The fields of a Dict to keep, as key or key/inner; empty keeps all.", fixed=True
    )
    action_mask: str | None = setting(
        "action_mask",
        "The key of the observation or info, or the method, that gives the allowed actions. auto "
        "looks in the usual places, and none uses no mask.",
        in_task=True,
        in_score=True,
    )
    mask_layout: Literal["combinations", "dimensions"] | None = setting(
        None,
        "What the entries of a MultiDiscrete mask stand for, if its shape could mean either.",
        in_task=True,
        in_score=True,
    )
    seat: str | None = setting(
        None,
        "In a game, the one player to train; none is all, by self-play or as a team.",
        fixed=True,
        in_task=True,
        in_score=True,
    )
    opponent: str | Callable[..., Any] = setting(
        "random",
        "random, or module:callable from an observation to an action. It plays the other seats or, "
        "in self-play, the other side in evaluation.",
        in_task=True,
        in_score=True,
    )
    cooperative: bool = setting(
        False, "Trains a team for the mean of its rewards even if one's gain is another's loss."
    )
    max_copies: int | None = setting(
        None, "The most copies of the environment that the whole run has open at once.", at_least=1
    )
