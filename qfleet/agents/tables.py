"""Opens the table that the settings ask for, in this process."""

from pathlib import Path

from qfleet.replay.embedded import EmbeddedTable
from qfleet.replay.reverb import LocalReverbTable
from qfleet.replay.table import Layout, Table
from qfleet.seeds import derive_seed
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
