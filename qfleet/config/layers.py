"""Takes in what the user gave, for a new run or a stored one, and checks it.

`resolve.py` then gives every other setting its value.
"""

import dataclasses
import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qfleet.agents.registry import AGENTS, SETTINGS, checked_settings
from qfleet.config import trust
from qfleet.config.config_file import ConfigFile, read_config
from qfleet.config.declare import Declaration, asks_for_rule, checked
from qfleet.config.presets import PRESETS, Preset
from qfleet.config.resolve import (
    GIVEN,
    NO_FACTS,
    SCHEDULE,
    STORED,
    Facts,
    Resolver,
    Sourced,
    dense_defaults,
    resolve,
    with_flags,
)
from qfleet.config.settings import GENERAL, Config, steps_within
from qfleet.errors import InputError, spell_command, spell_setting, unknown_name

Base = str | os.PathLike[str] | Preset | None  # A preset or its name, a config file, or neither.


@dataclasses.dataclass(frozen=True)
class Layers:
    """The user's input for a new run: a preset, a file's settings, and flags or keywords."""

    preset: Preset | None
    preset_name: str | None
    file: ConfigFile
    flags: Mapping[str, Any]

    @classmethod
    def of(cls, base: Base, settings: Mapping[str, Any], agent: Any = None) -> "Layers":
        """Refuses unknown names, bad values, and code in a run's file that may be a stranger's.

        `agent` is one that was chosen elsewhere, whose own settings these may hold.
        """
        file, name = ConfigFile(), None
        if isinstance(base, str) and base in PRESETS:
            name = base
        elif isinstance(base, str | os.PathLike):
            file = _read(Path(base), settings.get("agent", agent))
            name = file.preset
        elif not isinstance(base, Preset | None):
            raise InputError("The first argument must be a preset's name or a config file's path.")
        flags = checked_settings(settings, file.get("agent"), agent)
        if file and isinstance(base, str | os.PathLike):
            trust.require_agreed_file(Path(base), file, flags, file.is_stored)
        if name is not None and name not in PRESETS:
            raise unknown_name("preset", name, PRESETS)
        preset = base if isinstance(base, Preset) else PRESETS.get(name or "")
        return cls(preset, name, file, flags)

    @functools.cached_property
    def provisional(self) -> Config:
        """The config before any fact is known, which says how to read the environment or log."""
        return resolve(self)

    @property
    def given(self) -> dict[str, Any]:
        """The settings that the user gave, in the file or over it."""
        chosen = {name: Sourced(self.file[name], GIVEN) for name in self.file.given_names()}
        chosen = with_flags(chosen, self.file, self.flags, tables=())
        return {name: sourced.value for name, sourced in chosen.items()}


def new_config(base: Base, settings: Mapping[str, Any], facts: Facts = NO_FACTS) -> Config:
    """The config of a new run in one call, for a caller that has no facts to find out first."""
    return resolve(Layers.of(base, settings), facts)


def stored_config(
    stored: Mapping[str, Any], changes: Mapping[str, Any] = {}, tables: tuple[str, ...] = ()
) -> Config:
    """The config that a run or a policy has stored, with any changes by the user.

    Every other value stays as it was, even one that followed from a changed setting. Only `steps`
    follows a new cap, and a table that was sized by `steps` grows with it. `tables` are as in
    `Facts`, for a new `launch`.
    """
    file = stored if isinstance(stored, ConfigFile) else ConfigFile(is_stored=True)
    stored = checked_settings(stored, changes.get("agent"))
    changes = _checked_changes(stored, changes)
    given = file.given or ()
    chosen = {name: Sourced(x, GIVEN if name in given else STORED) for name, x in stored.items()}
    # A new way to explore takes the place of any that would overrule it.
    of_exploration = changes.keys() & {*SCHEDULE, "exploration"}
    changed = {name for name in of_exploration if changes[name] != stored.get(name)}
    if changed:
        chosen["epsilon"] = Sourced(None, STORED)
    if changed - {"exploration"}:
        chosen["exploration"] = Sourced("schedule", STORED)
    steps = changes.get("steps")
    if steps is None and changes.get("max_simulator_steps") and _has_steps_for_its_cap(stored):
        steps = steps_within(changes["max_simulator_steps"], bool(stored.get("limits")))
        chosen["steps"] = Sourced(steps, chosen["steps"].origin)
    if steps and _has_table_for_its_budget(file):
        size = dense_defaults(max(stored["steps"], steps))["max_replay_size"]
        chosen["max_replay_size"] = Sourced(size, STORED)
    chosen = with_flags(chosen, stored, changes, tables)
    preset_name = file.preset if file.preset in PRESETS else None
    resolver = Resolver(chosen, PRESETS.get(preset_name or ""), preset_name, Facts(tables=tables))
    config = resolver.config()
    origins = dict(config.origins)
    for name, origin in config.origins.items():
        if origin == STORED and not resolver.is_changed(name):
            origins[name] = resolver.default(name).origin
    return dataclasses.replace(config, origins=origins)


def resumed_config(
    stored: Mapping[str, Any], changes: Mapping[str, Any], tables: tuple[str, ...] = ()
) -> Config:
    """A stored run's config with the user's changes, if the run can go on under them."""
    changes = _checked_changes(stored, changes)
    agent = stored.get("agent", Config.agent)
    if agent in AGENTS:
        require_unchanged(SETTINGS, stored, changes)
    elif changes.get("agent") in AGENTS:
        require_unchanged(GENERAL, stored, changes)
    else:  # A user's class may have to be given again, and only it knows its own settings.
        require_unchanged(GENERAL, stored, changes | {"agent": agent})
    return stored_config(stored, changes, tables)


def repeated_config(
    stored: Mapping[str, Any], layers: Layers, tables: tuple[str, ...] = ()
) -> Config:
    """A stored run's config, for a command that may have started it and is now run again."""
    chosen = {name: Sourced(value, GIVEN) for name, value in layers.file.items()}
    chosen = with_flags(chosen, layers.file, layers.flags, tables)
    changes = {name: sourced.value for name, sourced in chosen.items()}
    if layers.preset:
        env = changes.get("env", layers.preset.settings["env"])
        if env != stored["env"]:
            raise InputError(f"run_dir holds a run on {stored['env']}, not {env}. Choose another.")
    for end in ("v_min", "v_max"):  # Some stored runs have the ends that they fitted, for none.
        if changes.get(end) is None:
            changes.pop(end, None)
    if layers.file.is_whole:  # It names every setting, and only some are the user's.
        unmarked = layers.file.keys() - layers.given.keys()
        changes = {n: x for n, x in changes.items() if n not in unmarked or x != stored.get(n)}
    return resumed_config(stored, changes, tables)


def require_unchanged(
    declared: Mapping[str, Declaration], stored: Mapping[str, Any], changes: Mapping[str, Any]
) -> None:
    """Refuses a new value for any of the `declared` settings that a resume must keep."""
    for name, value in changes.items():
        if name not in declared or not declared[name].fixed:
            continue
        before = checked(declared, {name: stored.get(name, declared[name].default)})
        if before != checked(declared, {name: value}):
            raise InputError(
                f"{name} cannot change on resume: what the run has stored depends on it. "
                "Leave it out, or start a new run (init_from can carry the policy over)."
            )


def _has_steps_for_its_cap(stored: Mapping[str, Any]) -> bool:
    """Whether `steps` followed from `max_simulator_steps`."""
    cap = stored.get("max_simulator_steps")
    if not cap or stored.get("data") is not None:
        return False
    return bool(stored["steps"] == steps_within(cap, bool(stored.get("limits"))))


def _has_table_for_its_budget(file: ConfigFile) -> bool:
    """Whether `max_replay_size` follows `steps`, as for dense rewards. Reverb's cannot grow."""
    if file.given is None or "max_replay_size" in file.given or file["replay"] == "reverb":
        return False
    return bool(file["max_replay_size"] == dense_defaults(file["steps"])["max_replay_size"])


def _checked_changes(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The changes to a stored run, less any `auto`: that was resolved when the run began."""
    changes = checked_settings(changes, stored.get("agent"))
    return {name: x for name, x in changes.items() if not asks_for_rule(SETTINGS.get(name), x)}


def _read(path: Path, agent: Any) -> ConfigFile:
    if (path / "config.toml").is_file():
        raise InputError(
            f"{path} is a run. Go on with it by `{spell_command('resume', path)}`, or repeat it by "
            f"`{spell_command('train', path / 'config.toml')}`."
        )
    if path.suffix.lower() != ".toml" and not path.is_file():
        if re.search(r"-v\d+$|:", str(path)):
            remedy = spell_setting("env", str(path))
            raise InputError(
                f"{path} is no preset or config file. For an environment, give {remedy}."
            )
        hint = (
            f"Choose from {', '.join(PRESETS)}, or name an environment by {spell_setting('env')}."
        )
        raise unknown_name("preset", str(path), PRESETS, hint)
    return read_config(path, agent)
