"""The table of a learner that holds its own: embedded, on a Reverb server, or a rollout queue.

This is the one place that chooses among them. The local engine, Ray and the Acme-style
agents use it.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from qfleet.config.settings import Config, LearningSettings
from qfleet.errors import InputError, notify
from qfleet.launch.launchpad import extra
from qfleet.launch.launchpad.reverb import server as reverb
from qfleet.learners.devices import Devices
from qfleet.replay.capacity import check_memory
from qfleet.replay.device_cells import DeviceCells, fits_device
from qfleet.replay.embedded import open_embedded_table
from qfleet.replay.store import ObservationStore
from qfleet.replay.table import ItemKind, Layout, RolloutQueue, Table
from qfleet.runs.saved_replay import usable_replay

if TYPE_CHECKING:
    from qfleet.runs.plans import EnvPlan

OWN_TABLES = ("embedded", "reverb")  # The values of `replay` that `open_table` takes.
_FRAMES_PER_TRANSITION = 1.25  # The end of an episode adds a frame or two.


def require_table(config: Config) -> None:
    """Refuses a table whose library is not installed. It imports nothing."""
    if config.replay == "reverb":
        extra.require_installed("reverb")


def load_table_library(config: Config) -> None:
    """Loads the table's library, so that a broken one is reported before a directory is made."""
    if config.replay == "reverb":
        extra.reverb_library()


def check_table_memory(config: Config, layout: Layout) -> None:
    """Refuses a table that cannot fit in this machine's memory."""
    if config.replay == "reverb":
        reverb.check_reverb_memory(config, layout)
    else:
        check_memory(config, layout)


def find_saved_table(checkpoints: Path, config: Config, run_id: str) -> Path | None:
    """The saved replay that a resumed run can start from. If there is none, says why."""
    shards = reverb.saved_shards(checkpoints)
    if shards > 1:
        notify(f"Only launch=launchpad reopens replay's {shards} shards. The table refills.")
        return None
    if config.replay == "reverb":
        return reverb.usable_reverb_save(checkpoints, config, run_id)
    return usable_replay(checkpoints, config, run_id)


def open_table(
    settings: LearningSettings,
    layout: Layout,
    saved: Path | None = None,
    staging: Path | None = None,
    store: ObservationStore | None = None,
) -> Table:
    """Opens the table that the settings ask for, filled from the folder `saved`.

    `staging` is where Reverb may write, and `store` where an embedded table keeps its observations.
    """
    if settings.replay not in OWN_TABLES:
        usable = " or ".join(OWN_TABLES)
        raise InputError(f"replay={settings.replay} is for launch=compiled. Use {usable}.")
    if settings.replay == "reverb":
        return reverb.open_reverb_table(settings, layout, saved, staging)
    return open_embedded_table(settings, layout, saved, store)


def open_learner_table(plan: "EnvPlan") -> Table:
    """Opens a run's table, with its frames as near the learner's device as they fit."""
    config, layout, store = plan.config, plan.task.layout, None
    if layout.kind is ItemKind.ROLLOUT:
        return RolloutQueue(layout)
    # Demonstrations are mixed into each batch on the host, as soon as it is drawn.
    if config.replay == "embedded" and not plan.demonstrations:
        cells = _device_cells(config, layout)
        store = ObservationStore(
            layout, config.replay_compression, reads_ahead=True, on_device=cells
        )
    return open_table(config, layout, plan.saved_replay, plan.directory.table_staging, store)


def _device_cells(config: Config, layout: Layout) -> DeviceCells | None:
    devices = Devices(config)
    recent_steps = 2 * config.block_steps + config.n_step + sum(layout.pointers.values())
    slots = int(_FRAMES_PER_TRANSITION * min(config.max_replay_size, config.steps))
    slots += config.actors * config.envs_per_actor * recent_steps
    if layout.is_ragged or not (
        devices.is_accelerator and fits_device(layout, slots, devices.first)
    ):
        return None
    if config.progress:
        size = slots * layout.observation_dtype.itemsize
        notify(f"Replay keeps its frames on the device, in {size / 1e9:.2g} GB.")
    return DeviceCells(layout, slots, devices.first)
