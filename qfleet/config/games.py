"""How the frames of a game are made."""

import dataclasses

from qfleet.config.declare import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class GameSettings(Settings):
    """Atari"""

    frame_skip: int = setting(
        4,
        "Frames for which an action is held.",
        at_least=1,
        at_most=10**4,
        fixed=True,
        in_task=True,
        in_score=True,
    )
    max_pool: bool = setting(
        True, "Shows the brighter of a step's last two frames, against flicker.", fixed=True
    )
    screen_size: int = setting(
        84, "The side of the grey square that is shown.", at_least=16, at_most=160, fixed=True
    )
    noop_max: int = setting(
        30,
        "A game begins with fewer than this many frames of no action.",
        at_least=0,
        at_most=10**4,
        in_task=True,
        in_score=True,
    )
    sticky_actions: float | None = setting(
        None,
        "The chance that a frame repeats the last action, in MinAtar too; none is 0.25 in Atari "
        "and 0.1 in MinAtar.",
        at_least=0,
        at_most=1,
        in_task=True,
        in_score=True,
    )
    full_action_space: bool = setting(
        False, "Offers all 18 actions, not only those that the game uses.", fixed=True
    )
    terminal_on_life_loss: bool = setting(
        False,
        "A lost life ends the return that is learned. The game and its score go on.",
        in_task=True,
    )


def is_atari(env: object) -> bool:
    return isinstance(env, str) and env.removeprefix("ale_py:").startswith("ALE/")


def is_minatar(env: object) -> bool:
    return isinstance(env, str) and (env.startswith("MinAtar/") or env.endswith("-MinAtar"))
