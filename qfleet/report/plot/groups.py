"""Sorts runs into groups that differ only in their seed, and labels the groups."""

import os
from typing import Any, NamedTuple

from qfleet.agents.registry import AGENTS, OF_AGENTS, SETTINGS
from qfleet.config.declare import defaults
from qfleet.config.stored import secrets_in
from qfleet.errors import printable
from qfleet.report.plot.histories import History

# The budget is among these because the schedules that follow from it are settings too.
_NO_EFFECT_ON_LEARNING = {
    "address",
    "checkpoint_every",
    "checkpoint_replay",
    "cpus_per_actor",
    "eval_episodes",
    "eval_every",
    "max_restarts",
    "on_metrics",
    "private_network",
    "progress",
    "replay_compression",
    "run_dir",
    "seed",
    "step_timeout",
    "steps",
    "stop_at_return",
}
_SET_BY_AGENT = {
    *(name for agent in AGENTS.values() for name in agent.parts),
    *OF_AGENTS,
    "v_min",
    "v_max",
    "epsilon",
    "epsilon_end",
    "epsilon_decay_steps",
    "importance_sampling_anneal_steps",
}
_MOST_NAMES = 3

Recipe = dict[str, str]  # The settings that affect learning, as text.


class Group(NamedTuple):
    label: str
    histories: list[History]

    @property
    def by_seed(self) -> list[list[History]]:
        """Runs with one seed are no independent evidence: on one machine they are the same run."""
        runs: dict[Any, list[History]] = {}
        for history in self.histories:
            runs.setdefault(history.settings.get("seed"), []).append(history)
        return list(runs.values())


def group_runs(histories: list[History]) -> list[Group]:
    recipes: list[Recipe] = []
    members: list[list[History]] = []
    for history in histories:
        recipe = _recipe(history.settings)
        if recipe not in recipes:
            recipes.append(recipe)
            members.append([])
        members[recipes.index(recipe)].append(history)
    names = _telling_names(recipes) or ["agent"]
    stand_ins = _stand_ins(histories)
    groups = []
    for recipe, runs in zip(recipes, members, strict=True):
        pairs = [(name, recipe[name]) for name in names if name in recipe]
        label = ", ".join(stand_ins.get(pair, "=".join(pair)) for pair in pairs)
        groups.append(Group(printable(label), runs))
    return groups


def _stand_ins(histories: list[History]) -> dict[tuple[str, str], str]:
    """A keyword that may be a token is never drawn. A run that has it is named instead."""
    top = os.path.commonpath([history.path.parent for history in histories])
    stand_ins: dict[tuple[str, str], str] = {}
    for history in histories:
        for key, value in history.settings.get("env_kwargs", {}).items():
            if any(secrets_in(value)):
                name, run = f"env_kwargs.{key}", history.path.relative_to(top)
                stand_ins.setdefault((name, _as_text(value)), f"{name} as in {run}")
    return stand_ins


def _recipe(settings: dict[str, Any]) -> Recipe:
    settings = defaults(SETTINGS) | settings  # An older run lacks the newer settings.
    flat = {name: value for name, value in settings.items() if name not in _NO_EFFECT_ON_LEARNING}
    flat |= {f"env_kwargs.{key}": value for key, value in flat.pop("env_kwargs", {}).items()}
    return {name: _as_text(value) for name, value in flat.items()}


def _as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _telling_names(recipes: list[Recipe]) -> list[str]:
    """The settings that differ, less those that the agent's name already gives away."""

    def variety(*names: str) -> int:
        return len({tuple(map(recipe.get, names)) for recipe in recipes})

    names = [
        name
        for name in dict.fromkeys(name for recipe in recipes for name in recipe)
        if variety(name) > 1
        and not (name in _SET_BY_AGENT and variety("agent", name) == variety("agent"))
    ]
    if len(names) > _MOST_NAMES:  # A legend has no room for two whole recipes.
        while len(names) > 1 and variety(*names[:-1]) == len(recipes):
            names.pop()
    return names
