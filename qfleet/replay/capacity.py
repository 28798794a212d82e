"""Whether a full table will fit in this machine's memory."""

import contextlib
import resource
from pathlib import Path

import numpy as np
import psutil

from qfleet.config.settings import Config
from qfleet.errors import InputError, notify
from qfleet.launch.launchpad.reverb.items import is_streamed, items_for
from qfleet.replay.table import Layout

_CONTROL_GROUP = Path("/sys/fs/cgroup")
_BEST_COMPRESSION = 20  # About that of Pong, whose screen is nearly empty.


def check_memory(config: Config, layout: Layout, seeds: int = 1) -> None:
    per_item, memory = seeds * _bytes_per_transition(config, layout), usable_memory()
    if layout.is_rollout or config.max_replay_size * per_item <= memory:
        return
    compresses = {"reverb": is_streamed(layout), "embedded": config.replay_compression}.get(
        config.replay, False
    )
    each = f" for each of {seeds} seeds" if seeds > 1 else ""
    message = (
        f"A full table of {config.max_replay_size:,} transitions{each} needs "
        f"{config.max_replay_size * per_item / 1e9:,.1f} GB{' before compression' * compresses}, "
        f"and this machine has {memory / 1e9:.1f} GB. "
        f"Lower max_replay_size to {int(0.7 * memory / per_item):,} or less"
    )
    saved = compresses * layout.observation_dtype.itemsize * (1 - 1 / _BEST_COMPRESSION)
    if config.steps * per_item <= memory and config.replay != "flashbax":  # It is made whole.
        notify(f"{message}. This run's budget is too small to fill it.")
    elif compresses and min(config.steps, config.max_replay_size) * (per_item - saved) <= memory:
        notify(f"{message}, unless the observations are as plain as Atari's.")
    else:
        raise InputError(f"{message}.")


def usable_memory() -> int:
    """The machine's, or what a container or `ulimit` allows if that is less."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int((_CONTROL_GROUP / name).read_text()))
    used = psutil.Process().memory_info()
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.rss)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(limit - taken)
    return int(min(limits))


def _bytes_per_transition(config: Config, layout: Layout) -> float:
    frame = layout.observation_dtype.itemsize
    if config.replay == "reverb":
        return items_for(layout).bytes_per_item / layout.period
    if config.replay == "flashbax":  # Each step holds both stacks and any state. It is copied once.
        state = np.dtype(layout.fields.get("state", "V0")).itemsize
        return 2 * (2 * config.frame_stack * frame + state + 32)
    from qfleet.replay.embedded import EmbeddedTable  # A replay node does without Numba.

    return frame + EmbeddedTable.overhead_per_item(layout) / layout.period
