"""What an agent's name stands for."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Recipe(NamedTuple):
    about: str
    head: str  # Its class in the family's `heads`, which is imported late because it needs JAX.
    parts: Mapping[str, Any] = {}  # General settings that it changes. They beat a preset's.
    settings: type = object  # The class that declares its own settings.
    acts_softly: bool = False  # It can explore without epsilon.
    explores_deeply: bool = False  # It keeps to one plan for an episode, which epsilon would spoil.
    anneals: bool = False  # Its importance exponent rises to 1 over the budget.
    has_replay: bool = True  # Or else it learns from each block once, as a rollout.
    untuned: Mapping[str, Any] = {}  # Its own defaults for a run that names no preset.
    online: str | None = None  # For one that learns from logs: the agent that goes on from it.
