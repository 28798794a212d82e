"""Opens the table that the settings ask for, in this process."""

from pathlib import Path

from qfleet.config.learning import LearningSettings
from qfleet.errors import InputError
from qfleet.launch.launchpad.reverb.table import ReverbTable
from qfleet.replay.embedded import EmbeddedTable
from qfleet.replay.store import ObservationStore
from qfleet.replay.table import Layout, Table
from qfleet.seeds import derive_seed


def open_table(
    settings: LearningSettings,
    layout: Layout,
    saved: Path | None = None,
    staging: Path | None = None,
    store: ObservationStore | None = None,
) -> Table:
    """`saved` is a folder that this kind of table saved; `staging` is where Reverb may write.

    An embedded table keeps its observations in `store`, by default a simple one on the host.
    """
    capacity, exponent = layout.items_for(settings.max_replay_size), settings.priority_exponent
    if settings.replay == "flashbax":
        raise InputError("replay=flashbax is for launch=compiled. Use embedded or reverb.")
    if settings.replay == "reverb":
        return ReverbTable(layout, capacity, exponent, staging, saved)
    seed = derive_seed(settings.seed, "table")
    store = store or ObservationStore(layout, settings.replay_compression)
    table = EmbeddedTable(layout, capacity, exponent, seed, store)
    if saved:
        table.restore(saved)
    return table
