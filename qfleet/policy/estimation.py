"""Estimates a saved policy's worth from a log."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qfleet.agents.registry import checked_settings
from qfleet.data.sources import load_log_for
from qfleet.errors import InputError, notify
from qfleet.estimators.decisions import Decider
from qfleet.estimators.worth import FEWEST_EPISODES, Worth, estimate_worth, too_few
from qfleet.runs.directory import RunDirectory
from qfleet.runs.offline.held_out import unseen_episodes
from qfleet.runs.policy_file import SavedPolicy

_MOST_ROWS, _MOST_ROWS_OF_LONG_EPISODES = 60_000, 150_000
_SETTINGS = {"data", "columns", "seed", "torso", "agent"}


def estimate_saved(directory: RunDirectory, changes: Mapping[str, Any], last: bool) -> Worth:
    """The run's own names for columns hold, unless `changes` has others."""
    for name in changes.keys() - _SETTINGS:
        raise InputError(f"{name} is for play in an environment. With data, leave it out.")
    stored = {} if directory.path.is_file() else directory.read_config()
    settings = stored | checked_settings(changes, stored.get("agent"))
    saved = SavedPolicy.read(directory.path, last)
    if saved.spec.players:
        raise InputError("A log shows one player's episodes, and this policy plays both sides.")
    algorithm = saved.algorithm(settings.get("torso"), settings.get("agent"))
    columns = dict(settings.get("columns", {}))
    if "columns" not in changes and saved.spec.columns:  # They are found by name.
        columns.pop("ignore", None)
    whole = load_log_for(saved.spec, settings["data"], columns, allows_other_actions=True)
    logged, unseen = whole.score, unseen_episodes(directory, whole)
    if len(unseen) < len(whole):
        notify(
            f"The run trained on {len(whole) - len(unseen):,} of these episodes, which would "
            f"flatter it. The estimate rests on the other {len(unseen):,}; a fresh log narrows it."
        )
    needed = 2 * FEWEST_EPISODES * int(np.diff(whole.starts).mean())
    log = whole.at_most(min(max(_MOST_ROWS, needed), _MOST_ROWS_OF_LONG_EPISODES), unseen)
    if len(log) < FEWEST_EPISODES:
        return too_few(log, logged)
    decisions = Decider(algorithm).decisions(saved.params(algorithm), log)
    return estimate_worth(log, decisions, logged, settings["seed"] if "seed" in changes else 0)
