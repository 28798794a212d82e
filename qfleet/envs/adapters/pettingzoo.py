"""PettingZoo's environments: a parallel one is a team, and an AEC one a game of turns."""

import warnings
from typing import Any

from qfleet.config import references
from qfleet.envs.adapters.interface import AdapterOptions, Env
from qfleet.envs.games import EachForItself, SelfPlay, Team
from qfleet.errors import InputError


def adapt(env: Any, options: AdapterOptions) -> Env:
    _require_agents(env)
    if _is_aec(env):
        return SelfPlay(env)
    if options.own_rewards:
        return EachForItself(env)
    return Team(env, options.action_mask, options.cooperative)


def as_turns(env: Any) -> Any:
    _require_agents(env)
    if _is_aec(env):
        return env
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*render_mode")
        return references.import_module("pettingzoo.utils").parallel_to_aec(env)


def _is_aec(env: Any) -> bool:
    return hasattr(env, "agent_iter")


def _require_agents(env: Any) -> None:
    if not hasattr(env, "possible_agents"):
        raise InputError("This PettingZoo environment must list its possible_agents.")
