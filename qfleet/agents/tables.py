"""Opens the table that the settings ask for, in this process."""

from pathlib import Path

import psutil

from qfleet.errors import InputError, notify
from qfleet.replay.embedded import EmbeddedTable
from qfleet.replay.reverb import LocalReverbTable, ReverbTable
from qfleet.replay.table import Layout, Table
from qfleet.seeds import derive_seed
from qfleet.settings.config import Config
from qfleet.settings.learning import LearningSettings


def open_table(
    settings: LearningSettings,
    layout: Layout,
    saved: Path | None = None,
    staging: Path | None = None,
) -> Table:
    """`saved` is a folder that this kind of table saved; `staging` is where Reverb may write."""
    capacity, exponent = settings.max_replay_size, settings.priority_exponent
    if settings.replay == "reverb":
        return LocalReverbTable(layout, capacity, exponent, staging, saved)
    table = EmbeddedTable(layout, capacity, exponent, derive_seed(settings.seed, "table"))
    if saved:
        table.restore(saved)
    return table


def check_memory(config: Config, layout: Layout) -> None:
    table = ReverbTable if config.replay == "reverb" else EmbeddedTable
    per_item, memory = table.bytes_per_item(layout), psutil.virtual_memory().total
    if config.max_replay_size * per_item <= memory:
        return
    message = (
        f"A full table of {config.max_replay_size:,} transitions needs "
        f"{config.max_replay_size * per_item / 1e9:,.1f} GB, and this machine has "
        f"{memory / 1e9:.1f} GB. Lower max_replay_size to {int(0.7 * memory / per_item):,} or less."
    )
    if config.steps * per_item > memory:
        raise InputError(message)
    notify(f"{message} This run's budget is too small to fill it.")
