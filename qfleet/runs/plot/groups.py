"""Sorts runs into groups that differ only in their seed, and labels the groups."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from qfleet.errors import notify
from qfleet.runs.plot.records import Record
from qfleet.settings.presets import AGENTS

# The budget is among these because the schedules that follow from it are settings too.
_NO_EFFECT_ON_LEARNING = {
    "checkpoint_every",
    "checkpoint_replay",
    "eval_episodes",
    "eval_every",
    "on_metrics",
    "private_network",
    "progress",
    "run_dir",
    "seed",
    "steps",
}
_SUPPORT = ("v_min", "v_max")
_SET_BY_AGENT = {
    *(name for agent in AGENTS.values() for name in agent.parts),
    *_SUPPORT,
    "epsilon",
    "importance_sampling_anneal_steps",
}

Recipe = dict[str, str]  # The settings that affect learning, as text.


class Group(NamedTuple):
    label: str
    records: list[Record]


def group_runs(records: list[Record]) -> list[Group]:
    recipes: list[Recipe] = []
    members: list[list[Record]] = []
    for record, recipe in zip(records, _recipes(records), strict=True):
        if recipe not in recipes:
            recipes.append(recipe)
            members.append([])
        members[recipes.index(recipe)].append(record)
    names = _telling_names(recipes) or ["agent"]
    groups = [
        Group(", ".join(f"{name}={recipe[name]}" for name in names if name in recipe), runs)
        for recipe, runs in zip(recipes, members, strict=True)
    ]
    for group in groups:
        if len({record.settings.get("seed") for record in group.records}) < len(group.records):
            notify(f"Runs with {group.label} share a seed, so their band may be too narrow.")
    return groups


def _recipes(records: list[Record]) -> list[Recipe]:
    recipes = [_recipe(record.settings) for record in records]
    # Each run of `train --seeds` fits C51's support to its own random play.
    siblings: dict[tuple[Path, str], list[Recipe]] = {}
    for record, recipe in zip(records, recipes, strict=True):
        if re.fullmatch(r"seed-\d+", record.path.name):
            others = {name: text for name, text in recipe.items() if name not in _SUPPORT}
            siblings.setdefault((record.path.parent, str(others)), []).append(recipe)
    for family in siblings.values():
        if len({tuple(map(recipe.get, _SUPPORT)) for recipe in family}) > 1:
            for recipe in family:
                recipe.update(dict.fromkeys(_SUPPORT, "fitted"))
    return recipes


def _recipe(settings: dict[str, Any]) -> Recipe:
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

    return [
        name
        for name in dict.fromkeys(name for recipe in recipes for name in recipe)
        if variety(name) > 1
        and not (name in _SET_BY_AGENT and variety("agent", name) == variety("agent"))
    ]
