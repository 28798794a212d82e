"""Estimates a saved policy's worth from a log."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qfleet.agents.registry import OFFLINE, checked_settings
from qfleet.config import trust
from qfleet.config.logs import IS_BORROWED, IS_TRAINED_ON, ONE_DECISION, LogSettings
from qfleet.errors import InputError, notify
from qfleet.logs import checks, held_out
from qfleet.logs.estimators.decisions import Decider
from qfleet.logs.estimators.worth import FEWEST_EPISODES, Worth, estimate_worth, too_few
from qfleet.logs.log import Log, UnsureOrder
from qfleet.logs.sources import load_log_for
from qfleet.logs.trained import read_trained
from qfleet.runs.directory import RunDirectory
from qfleet.runs.policy_file import SavedPolicy

_MOST_ROWS, _MOST_ROWS_OF_LONG_EPISODES = 60_000, 150_000
_OF_A_TABLE = {"columns", ONE_DECISION}
_SETTINGS = {*_OF_A_TABLE, "data", "seed", "torso", "agent"}


def estimate_saved(directory: RunDirectory, changes: Mapping[str, Any], last: bool) -> Worth:
    """The run's own names for columns hold, unless `changes` has others."""
    for name in changes.keys() - _SETTINGS:
        raise InputError(f"{name} is for play in an environment. With data, leave it out.")
    saved, run = SavedPolicy.read(directory.path, last), held_out.run_of(directory.path)
    if not directory.path.is_file():
        stored = run.agreed_config(changes, trust.OF_A_POLICY)
    elif run.config.exists():  # A policy's file says itself what the policy is.
        stored = {name: x for name, x in run.read_config().items() if name in _OF_A_TABLE}
    else:
        stored = {}
    settings = stored | checked_settings(changes, stored.get("agent"))
    if saved.spec.players:
        raise InputError("A log shows one player's episodes, and this policy plays both sides.")
    algorithm = saved.algorithm(settings.get("torso"), settings.get("agent"))
    records = _records(saved, run)
    layout = LogSettings(
        columns=settings.get("columns", {}), one_decision=settings.get(ONE_DECISION, False)
    ).table_layout
    layout[IS_BORROWED] = "columns" not in changes
    whole = _read(saved, settings["data"], layout, records)
    if not algorithm.state_shape and algorithm.frame_stack == 1:
        checks.require_rewards_beside_actions(whole, layout)
    is_trained = held_out.is_trained(whole, records) & whole.is_whole
    logged, unseen = whole.score, (whole.is_whole & ~is_trained).nonzero()[0]
    if is_trained.any():
        notify(
            f"The run trained on {is_trained.sum():,} of these episodes, which would flatter it. "
            f"The estimate rests on the other {len(unseen):,}; a fresh log narrows it."
        )
    needed = 2 * FEWEST_EPISODES * int(np.diff(whole.starts).mean())
    log = whole.at_most(min(max(_MOST_ROWS, needed), _MOST_ROWS_OF_LONG_EPISODES), unseen)
    if len(log) < FEWEST_EPISODES:
        return too_few(log, logged)
    decisions = Decider(algorithm).decisions(saved.params(algorithm), log)
    return estimate_worth(log, decisions, logged, settings["seed"] if "seed" in changes else 0)


def _read(saved: SavedPolicy, data: Any, layout: dict[str, Any], records: list[Path]) -> Log:
    """The run's own log is read in the order that it was trained in, even if that is in doubt."""
    try:
        return load_log_for(saved.spec, data, layout, allows_other_actions=True)
    except UnsureOrder as doubt:
        log = load_log_for(
            saved.spec, data, layout | {IS_TRAINED_ON: True}, allows_other_actions=True
        )
        if not any(read_trained(path).is_of(log) for path in records):
            raise
        notify(f"{doubt} They are read here as they stand, since the run was trained so.")
        return log


def _records(saved: SavedPolicy, run: RunDirectory) -> list[Path]:
    """Those of the episodes that the policy was trained on, or started from."""
    records, checksum = held_out.records_in(run), saved.file.about.get("log")
    if checksum is not None:
        is_lost = checksum not in (read_trained(path).checksum for path in records)
    else:  # The first release's files do not say whether they were learned from a log.
        is_from_table = saved.settings["agent"] in OFFLINE and bool(saved.spec.columns)
        is_lost = is_from_table and not (records or run.config.exists())
    if is_lost:
        raise InputError(
            f"{saved.file.path} was learned from a log, and episodes that it trained on would "
            f"flatter it. Name its run's directory, or copy {run.trained_episodes.name} from there "
            "to beside it."
        )
    if not records and run.config.exists() and (start := run.read_config().get("init_from")):
        return held_out.records_in(held_out.run_of(start))
    return records
