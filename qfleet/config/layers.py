"""Lays what the user gave over a preset, a file or a stored run, to make one Config."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qfleet.agents.registry import (
    AGENTS,
    OFFLINE,
    SETTINGS,
    checked_settings,
    make_config,
    recipe_of,
    takes,
)
from qfleet.config import trust
from qfleet.config.declare import Declaration, checked, declarations
from qfleet.config.files import read_config
from qfleet.config.presets import MEMORY_DEFAULTS, PRESETS, SEQUENCES_PER_BATCH, Preset
from qfleet.config.presets.offline import defaults_on_a_log
from qfleet.config.presets.untuned import UNTUNED, defaults_for, explores_by_itself
from qfleet.config.settings import TABLES, Config
from qfleet.errors import InputError, unknown_name

if TYPE_CHECKING:
    from qfleet.envs.fields import Field

_SCHEDULE = {"epsilon_start", "epsilon_end", "epsilon_decay_steps"}
_SUPPORT = ("v_min", "v_max")
_IN_EVERY_RUNS_FILE = {
    "replay",
    "progress",
    "adam_epsilon",
    "sigma_zero",
    "noop_max",
    "eval_epsilon",
}


def new_config(
    base: str | os.PathLike[str] | None,
    given: Mapping[str, Any],
    fields: "Sequence[Field] | None" = None,
    inherited: Mapping[str, Any] | None = None,
    is_self_play: bool = False,
) -> Config:
    """From weakest to strongest: memory's defaults, a preset or else the defaults for an
    observation with these `fields`, the preset's changes for several actors, the agent's parts, the
    preset's changes for it, the settings `inherited` from a starting policy, a file, and `given`.
    """
    stored = agreed_settings(base, given)
    is_stored, given = _is_runs_own(stored), _over_file(stored, given)
    given = _with_inherited(given, inherited) if inherited else given
    preset = PRESETS.get(str(base), Preset({}, {}))
    if given.get("data") is not None and not is_stored:
        given = {"agent": OFFLINE[0], **given}
        preset = Preset(preset.settings | defaults_on_a_log(given), {})
    elif fields is not None and base not in PRESETS and not is_stored:
        preset = Preset(defaults_for(fields, given, is_self_play), {})
    agent = given.get("agent", preset.settings.get("agent", Config.agent))
    chosen = {**recipe_of(agent).parts, **preset.agents.get(agent, {}), **given}
    changes = preset.distributional if chosen.get("distributional") else {}
    if chosen.get("hl_gauss"):
        changes = {name: x for name, x in preset.distributional.items() if name in _SUPPORT}
    scale = chosen.get("reward_scale", preset.settings.get("reward_scale", 1))
    changes = {name: x * scale if name in _SUPPORT else x for name, x in changes.items()}
    several = preset.several_actors if given.get("actors", Config.actors) > 1 else {}
    values = {**preset.settings, **several, **changes, **chosen}
    if values.get("memory", "none") != "none":
        # A preset's batch counts transitions.
        batch = {} if "batch_size" in given else {"batch_size": SEQUENCES_PER_BATCH}
        values = MEMORY_DEFAULTS | values | batch
    if given.get("demonstrations") is not None and "epsilon" not in given:
        values.pop("epsilon", None)  # A preset's is for finding what the demonstrations show.
    if given.keys() & _SCHEDULE and "exploration" not in given:
        values.pop("exploration", None)
    if base in PRESETS and "envs_per_actor" not in given:
        # More environments would leave each too few steps of the budget to finish its episodes.
        total = values.get("envs_per_actor", Config.envs_per_actor)
        values["envs_per_actor"] = max(1, total // values.get("actors", Config.actors))
    if "min_replay_size" not in given:
        values["min_replay_size"] = _min_replay_size(values)
    searches = {} if is_stored else {"action_mask": "auto"}
    return make_config({**_implied(values, given), **searches, **values})


def chosen_by_user(base: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` and a file's settings, but not those of a run's own file, which names them all."""
    stored = file_settings(base, given.get("agent"))
    given = checked_settings(given, stored.get("agent"))
    return given if _is_runs_own(stored) else stored | given


def _is_runs_own(stored: Mapping[str, Any]) -> bool:
    """Such a file lacks only the settings of later releases, which keep their declared defaults."""
    return stored.keys() >= _IN_EVERY_RUNS_FILE


def resumed_config(stored: Mapping[str, Any], given: Mapping[str, Any]) -> Config:
    """A stored run's settings with the user's changes, if the run can go on under them."""
    agent = stored.get("agent", Config.agent)
    given = checked_settings(given, agent)
    # A user's class may have to be given again, and only it knows its own settings.
    declared = SETTINGS if agent in AGENTS else declarations(Config)
    is_given_again = not {agent, given.get("agent")} & AGENTS.keys()
    require_unchanged(declared, stored, given | {"agent": agent} if is_given_again else given)
    values = override(stored, given)
    values.setdefault("replay", TABLES[values.get("launch", Config.launch)][0])
    return make_config(values)


def require_unchanged(
    declared: Mapping[str, Declaration], stored: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    for name in (name for name in given if name in declared and declared[name].fixed):
        before = checked(declared, {name: stored.get(name, declared[name].default)})
        if before != checked(declared, {name: given[name]}):
            raise InputError(
                f"{name} cannot change on resume: what the run has stored depends on it. "
                "Leave it out, or start a new run (init_from can carry the policy over)."
            )


def repeated_config(
    stored: Mapping[str, Any], base: str | None, given: Mapping[str, Any]
) -> Config:
    """A stored run's settings, for a command that may have started it and is now run again."""
    agent = stored.get("agent")
    given = _over_file(agreed_settings(base, given, agent), given, agent)
    if base in PRESETS:
        env = given.get("env", PRESETS[str(base)].settings["env"])
        if env != stored["env"]:
            raise InputError(f"run_dir holds a run on {stored['env']}, not {env}. Choose another.")
    # A run of an earlier release has stored the ends that it fitted in place of these.
    fitted = [name for name in _SUPPORT if given.get(name) is None]
    return resumed_config(stored, {name: given[name] for name in given if name not in fitted})


def override(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Lays `given` over a file, less what the file only says because of what `given` replaces."""
    stale: set[str] = set()
    launch = given.get("launch", stored.get("launch"))
    if launch != stored.get("launch"):
        stale |= {"private_network", "address"}
        if stored.get("replay") not in TABLES[launch]:
            stale.add("replay")
    if "exploration" in given or given.keys() & _SCHEDULE:
        stale |= {"epsilon", "exploration"}
    if stored.get("noisy") and given.get("noisy") is False and stored.get("epsilon") == 0:
        stale.add("epsilon")
    if "env_kwargs" in given:
        given = {**given, "env_kwargs": stored.get("env_kwargs", {}) | given["env_kwargs"]}
    before = {"agent": stored.get("agent", Config.agent)}
    if stored.get("memory") not in (None, recipe_of(before["agent"]).parts.get("memory", "none")):
        before["memory"] = stored["memory"]
    after = before | {name: given[name] for name in ("agent", "memory") if name in given}
    if after != before:
        parts = recipe_of(after["agent"]).parts if after["agent"] != before["agent"] else {}
        stale |= {name for name in stored if not takes(after["agent"], name)}
        steps = stored.get("steps", Config.steps)
        old, new = _usual(stored, before), _usual({**stored, **given, "steps": steps}, after)
        if explores_by_itself(stored) and stored.get("epsilon") == 0:
            old["epsilon"] = 0.0  # It was that agent's, with or without a preset.
        changed = {n: new[n] for n in new if n in stored and stored[n] == old.get(n) != new[n]}
        stored = {**stored, **changed, **parts}
    return {**{name: stored[name] for name in stored if name not in stale}, **given}


def _over_file(
    stored: Mapping[str, Any], given: Mapping[str, Any], agent: Any = None
) -> dict[str, Any]:
    """`given`, checked, over a file's settings, if there are any."""
    given = checked_settings(given, stored.get("agent"), agent)
    return override(stored, given) if stored else given


def agreed_settings(base: Any, given: Mapping[str, Any], agent: Any = None) -> dict[str, Any]:
    """A file's settings, to act on. A run's file may be a stranger's, and name any code."""
    stored = file_settings(base, given.get("agent", agent))
    if stored:
        given = checked_settings(given, stored.get("agent"), agent)
        trust.require_agreed_file(Path(base), stored, given, _is_runs_own(stored))
    return stored


def file_settings(base: Any, agent: Any) -> dict[str, Any]:
    if base is None or base in PRESETS:
        return {}
    if Path(base).suffix.lower() != ".toml" and not Path(base).is_file():
        hint = f"Choose from {', '.join(PRESETS)}, or name an environment with --env."
        raise unknown_name("preset", str(base), PRESETS, hint)
    return read_config(Path(base), agent)


def _with_inherited(given: Mapping[str, Any], inherited: Mapping[str, Any]) -> dict[str, Any]:
    old, new = inherited["agent"], given.get("agent")
    if old not in AGENTS and new in (None, *AGENTS):
        raise InputError(
            "init_from holds the policy of a head of your own, and a policy file may not name "
            "code to run. Give that head as agent."
        )
    if old in AGENTS and new is None and (old in OFFLINE) != (given.get("data") is not None):
        new = AGENTS[old].online or ("qr-cql" if old == "qr-dqn" else OFFLINE[0])
        given = {**given, "agent": new}
    if old in AGENTS and new not in (None, old):
        needed = recipe_of(new).parts
        suits = all(inherited.get(name, x) == x for name, x in needed.items())
        # Unless a name sets a network that the other cannot have, its shapes are left to judge.
        if suits and not inherited.keys() & AGENTS[old].parts.keys() - {"layer_norm"}:
            return {name: x for name, x in inherited.items() if takes(new, name)} | {**given}
        raise InputError(
            f"init_from holds a {old} policy, whose network does not fit agent={new}. "
            "Leave one of the two out."
        )
    return {**inherited, **given}


def _usual(values: Mapping[str, Any], choice: dict[str, Any]) -> dict[str, Any]:
    """What an agent and its memory would have if the user had set nothing that they imply."""
    kept = (n for n in ("steps", "demonstrations") if n in values and takes(choice["agent"], n))
    given = {"env": "any"} | {name: values[name] for name in kept} | choice
    if values.get("data") is not None and choice["agent"] in OFFLINE:
        given["data"] = "any"
    # A file does not say whether it came from a preset, but no preset has this schedule.
    is_untuned = values.get("learning_rate_schedule") == UNTUNED["learning_rate_schedule"]
    return new_config(None, given, () if is_untuned else None).flat()


def _min_replay_size(values: Mapping[str, Any]) -> int:
    """A preset's, or else the usual one, unless the run is so short that it would learn nothing."""
    steps = values.get("steps", Config.steps)
    if values.get("min_replay_size", steps) < steps:
        return values["min_replay_size"]
    most = values.get("max_replay_size", Config.max_replay_size)
    return min(Config.min_replay_size, max(1, steps // 2), most)


def _implied(values: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Defaults that depend on other settings. Schedules become absolute steps here."""
    steps = values.get("steps", Config.steps)
    implied = {
        "replay": TABLES[values.get("launch", Config.launch)][0],
        "epsilon_decay_steps": max(1, steps // 5),
    }
    agent = recipe_of(values.get("agent", Config.agent))
    if agent.anneals:
        implied["importance_sampling_anneal_steps"] = steps
    if "exploration" not in given and not given.keys() & _SCHEDULE:
        implied |= _implied_exploration(values)
    return implied


def _implied_exploration(values: Mapping[str, Any]) -> dict[str, Any]:
    """A constant epsilon or the ladder, but never both: the first would overrule the second."""
    has_ladder = values.get("actors", Config.actors) > 1 or values.get("exploration") == "ladder"
    if "epsilon" in values:
        epsilon = values["epsilon"]
    elif explores_by_itself(values):
        epsilon = 0.0
    elif values.get("demonstrations") is not None:
        epsilon = 0.01  # Random play would throw away what they taught.
    elif values.get("novelty_bonus") and not has_ladder:
        epsilon = 0.1  # Random play would not follow the bonus.
    else:
        epsilon = None
    if epsilon is None and has_ladder:
        return {"exploration": "ladder"}
    return {"epsilon": epsilon}
