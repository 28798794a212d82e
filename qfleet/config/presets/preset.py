"""A recipe, and how it changes with the agent."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Preset(NamedTuple):
    settings: dict[str, Any]
    distributional: dict[str, Any]  # Changes for C51.
    several_actors: Mapping[str, Any] = {}  # Changes for more than one actor.
    agents: Mapping[str, Mapping[str, Any]] = {}  # Changes for single agents.
