"""Opens a run's table in the learner's process, with its frames as near the device as they fit."""

from qfleet.errors import notify
from qfleet.learners.devices import Devices
from qfleet.replay.device_cells import DeviceCells, fits_device
from qfleet.replay.opening import open_table
from qfleet.replay.rollouts import RolloutQueue
from qfleet.replay.store import ObservationStore
from qfleet.replay.table import Table
from qfleet.runs.plan import Plan

_FRAMES_PER_TRANSITION = 1.25  # The end of an episode adds a frame or two.


def open_own_table(plan: Plan) -> Table:
    config, layout, store = plan.config, plan.task.layout, None
    if layout.is_rollout:
        return RolloutQueue(layout)
    # Demonstrations are mixed into each batch on the host, as soon as it is drawn.
    if config.replay == "embedded" and not plan.demonstrations:
        cells = _device_cells(plan)
        store = ObservationStore(layout, config.replay_compression, True, cells)
    return open_table(config, layout, plan.saved_replay, plan.directory.reverb_staging, store)


def _device_cells(plan: Plan) -> DeviceCells | None:
    config, layout, devices = plan.config, plan.task.layout, Devices(plan.config)
    recent_steps = 2 * config.block_steps + config.n_step + sum(layout.pointers.values())
    slots = int(_FRAMES_PER_TRANSITION * min(config.max_replay_size, config.steps))
    slots += config.actors * config.envs_per_actor * recent_steps
    if not (devices.is_accelerator and fits_device(layout, slots, devices.first)):
        return None
    if config.progress:
        size = slots * layout.observation_dtype.itemsize
        notify(f"Replay keeps its frames on the device, in {size / 1e9:.2g} GB.")
    return DeviceCells(layout, slots, devices.first)
