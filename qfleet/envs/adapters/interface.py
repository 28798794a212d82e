"""What an adapter is given and gives, and the few helpers that adapters share."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, Protocol, TypeAlias

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from qfleet.config.settings import Config
from qfleet.errors import InputError, import_extra
from qfleet.system.lazy import deferring

# What every kind is adapted to. A `JaxEnv`, a `Team` and a game of turns are of the first sort.
Env: TypeAlias = gymnasium.Env[Any, Any] | VectorEnv


class Maker(NamedTuple):
    """The functions that make what `env` names, and what is known of their environments.

    Both functions take the user's keywords. A maker is sent to other processes, so it should hold
    no more of the config than it needs.
    """

    single: Callable[..., Any]
    # The library's own vector form. It takes a count first, and may decline by returning None.
    vector: Callable[..., VectorEnv | None] | None = None
    is_users: bool = False  # `single` is the user's own callable.
    is_trusted: bool = False  # Its copies are known to be independent, and to follow their seeds.
    vector_has_masks: bool = False  # `vector` gives the same masks in its info as `single` does.
    registration: EnvSpec | None = None  # Of a Gymnasium id.


class AdapterOptions(NamedTuple):
    """The settings that bear on how an environment is adapted."""

    action_mask: str | None
    cooperative: bool
    own_rewards: bool
    candidates: str | None


class Adapter(Protocol):
    """The functions of an adapter module. It needs only those that its row in `KINDS` calls for."""

    def adapt(self, env: Any, options: AdapterOptions) -> Env:
        """Puts an object of this kind behind Gymnasium's interface, or refuses it."""

    def find(self, env_id: str, config: Config) -> Maker | None:
        """The maker of an id. None if the text turns out to be `module:callable`."""

    def as_turns(self, env: Any) -> Any:
        """Puts an object of this kind behind PettingZoo's AEC interface."""


def library_threads(config: Config) -> int:
    """For a library's own thread pool, where 0 is one for each core. A fleet's actors get one."""
    return 0 if config.launch == "local" else 1


def import_without_drawing(module: str, extra: str) -> ModuleType:
    """Imports gymnax or MinAtar, less seaborn, which takes over a second and only draws."""
    with deferring("seaborn"):
        return import_extra(module, extra)


def unknown_keyword_error(keyword: str) -> InputError:
    return InputError(f"The environment takes no keyword {keyword!r}.")


def old_gym_error(cause: str) -> InputError:
    return InputError(
        f"{cause} the old gym package, and qfleet takes Gymnasium. Port it, which may only need "
        "`import gymnasium as gym`. Or install shimmy, and name a function that wraps it in "
        "GymV26CompatibilityV0, or in GymV21CompatibilityV0 if its step returns four values."
    )
