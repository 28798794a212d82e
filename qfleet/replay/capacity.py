"""Whether a full table will fit in this machine's memory."""

import contextlib
import resource
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from qfleet.config.settings import Config
from qfleet.errors import InputError, notify
from qfleet.replay.table import ItemKind, Layout

_CONTROL_GROUP = Path("/sys/fs/cgroup")
_BEST_COMPRESSION = 20  # About that of Pong, whose screen is nearly empty.


class Footprint(NamedTuple):
    """How a kind of table uses memory."""

    bytes_per_transition: float  # Before any compression.
    compresses: bool = False
    is_preallocated: bool = False  # It takes its full size at once, however little it holds.


def check_memory(
    config: Config, layout: Layout, seeds: int = 1, footprint: Footprint | None = None
) -> None:
    """Refuses a table that cannot fit, and warns of one that may not.

    Without a `footprint`, the table is flashbax's or the embedded one, as the config says.
    """
    if layout.kind is ItemKind.ROLLOUT:
        return
    footprint = footprint or _footprint(config, layout)
    per_transition, memory = seeds * footprint.bytes_per_transition, usable_memory()
    needed = config.max_replay_size * per_transition
    if needed <= memory:
        return
    each = f" for each of {seeds} seeds" if seeds > 1 else ""
    uncompressed = " before compression" if footprint.compresses else ""
    message = (
        f"A full table of {config.max_replay_size:,} transitions{each} needs "
        f"{needed / 1e9:,.1f} GB{uncompressed}, and this machine has {memory / 1e9:.1f} GB. "
        f"Lower max_replay_size to {int(0.7 * memory / per_transition):,} or less"
    )
    most_saved = layout.observation_dtype.itemsize * (1 - 1 / _BEST_COMPRESSION)
    least_needed = min(config.steps, config.max_replay_size) * (per_transition - most_saved)
    if config.steps * per_transition <= memory and not footprint.is_preallocated:
        notify(f"{message}. This run's budget is too small to fill it.")
    elif footprint.compresses and least_needed <= memory:
        notify(f"{message}, unless the observations are as plain as Atari's.")
    else:
        raise InputError(f"{message}.")


def usable_memory() -> int:
    """The machine's memory in bytes, or what a container or `ulimit` allows if that is less."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int((_CONTROL_GROUP / name).read_text()))
    used = psutil.Process().memory_info()
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.rss)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(limit - taken)
    return int(min(limits))


def _footprint(config: Config, layout: Layout) -> Footprint:
    frame = layout.observation_dtype.itemsize
    if config.replay == "flashbax":  # Each step holds both stacks and any state. It is copied once.
        state = np.dtype(layout.fields.get("state", "V0")).itemsize
        return Footprint(2 * (2 * config.frame_stack * frame + state + 32), is_preallocated=True)
    from qfleet.replay.embedded import EmbeddedTable  # Other tables do without Numba.

    overhead = EmbeddedTable.overhead_per_item(layout) / layout.period
    return Footprint(frame + overhead, config.replay_compression)
