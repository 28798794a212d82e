"""The agents by name, and which settings each of them takes."""

from collections.abc import Mapping
from typing import Any

from qfleet.agents import ensemble, munchausen, offline, quantile, scalar, soft
from qfleet.agents.recipe import Recipe
from qfleet.errors import InputError, unknown_name
from qfleet.settings.config import Config
from qfleet.settings.declare import checked, declarations, defaults
from qfleet.settings.references import GIVEN_IN_PYTHON

AGENTS = {
    name: recipe._replace(head=f"{family.__name__}.heads:{recipe.head}")
    for family in (scalar, quantile, munchausen, soft, ensemble, offline)
    for name, recipe in family.RECIPES.items()
}
OFFLINE = [name for name, recipe in AGENTS.items() if recipe.online]  # The default comes first.
GENERAL = declarations(Config)
OF_AGENTS = {n: x for recipe in AGENTS.values() for n, x in declarations(recipe.settings).items()}
SETTINGS = GENERAL | OF_AGENTS


def is_users(agent: Any) -> bool:
    """Whether the `agent` setting is a class of the user's own, or a reference to one."""
    return callable(agent) or ":" in str(agent) or agent == GIVEN_IN_PYTHON


def recipe_of(agent: Any) -> Recipe:
    if not is_users(agent) and agent not in AGENTS:
        raise unknown_name("agent", agent, AGENTS)
    return AGENTS.get(agent, Recipe("", agent))


def takers_of(name: str) -> list[str]:
    return [agent for agent, recipe in AGENTS.items() if name in declarations(recipe.settings)]


def takes(agent: Any, name: str) -> bool:
    """A user's agent may declare any name."""
    return name in GENERAL or is_users(agent) or agent in takers_of(name)


def checked_settings(values: Mapping[str, Any], *agents: Any) -> dict[str, Any]:
    """If any agent in question is a user's, its own settings are left until it is imported."""
    if not any(map(is_users, (values.get("agent"), *agents))):
        return checked(SETTINGS, values)
    known = values.keys() & {*GENERAL, "demonstrations"}
    return {**values, **checked(SETTINGS, {name: values[name] for name in known})}


def make_config(values: Mapping[str, Any]) -> Config:
    """From settings by name. Another agent's may be among them, at their defaults."""
    values = checked_settings(values)
    own = {name: values.pop(name) for name in list(values) if name not in GENERAL}
    agent = values.get("agent", Config.agent)
    usual = defaults(declarations(recipe_of(agent).settings))
    for name in sorted(name for name in own if not takes(agent, name)):
        value, default = own.pop(name), SETTINGS[name].default
        if value is not None and (default is None or value != default):
            raise InputError(
                f"{name} is for {', '.join(takers_of(name))}, and {agent} has no use for it. "
                "Choose such an agent, or leave it out."
            )
    config = Config(**values, own=usual | own)
    if not recipe_of(agent).has_replay:
        _check_without_replay(config)
    if config.data is not None and not (is_users(agent) or agent in OFFLINE):
        raise InputError(
            f"{agent} learns by acting, and on a log it would overrate what was never tried. With "
            f"data, choose from {', '.join(OFFLINE)}. To start from a log and then act, see "
            "init_from and demonstrations."
        )
    return config


def _check_without_replay(config: Config) -> None:
    reason = f"{config.agent} learns from each rollout as soon as it is made, and keeps no replay"
    if config.launch not in ("local", "compiled"):
        raise InputError(
            f"{reason}. On launch={config.launch}, actors run ahead of the learner, and their "
            "rollouts would be stale. Use launch=local, with vectorization=workers for more cores."
        )
    if config.replay == "reverb":
        raise InputError(f"{reason}. Leave out replay=reverb.")
    if config.novelty_bonus:
        raise InputError(f"{reason}, where novelty_bonus is computed. Use dqn, or leave it out.")
    if config.samples_per_insert is None:
        raise InputError(f"{reason}. Give samples_per_insert, as the passes over a rollout.")
    if config.learner_devices > 1:
        raise InputError(f"{reason}, so one device shuffles it. Leave out learner_devices.")
