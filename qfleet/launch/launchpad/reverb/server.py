"""A table on a Reverb server in this process: opening it, its memory, and its saved form."""

import contextlib
import dataclasses
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from qfleet.config.settings import Config, LearningSettings, tagged
from qfleet.errors import InputError, notify
from qfleet.launch.isolation import private_folder
from qfleet.launch.launchpad.extra import reverb_library
from qfleet.launch.launchpad.reverb.client import ReverbClient
from qfleet.launch.launchpad.reverb.encoding import TABLE, form_for, is_streamed
from qfleet.launch.launchpad.transport import UNIX, serve_privately
from qfleet.replay.capacity import Footprint, check_memory
from qfleet.replay.table import Block, Layout, Sample
from qfleet.runs.saved_replay import read_manifest, saved_folders, usable_replay
from qfleet.system.malloc import release_freed_memory

Serve = Callable[[Callable[[int], Any]], tuple[Any, str]]


class ReverbTable:
    """A table that is a Reverb server, with a client of it.

    It starts from the folder `saved`, and saves by way of `staging`, which Reverb empties as it
    likes. Only this user can reach it, unless `serve` places it: that is given a function that
    starts the server on a port, and returns the server and an address for it.
    """

    def __init__(
        self,
        layout: Layout,
        capacity: int,
        priority_exponent: float,
        staging: Path | None = None,
        saved: Path | None = None,
        serve: Serve | None = None,
    ) -> None:
        reverb = reverb_library()
        self._scratch = contextlib.ExitStack()
        staging = staging or Path(self._scratch.enter_context(private_folder()), "staging")
        shutil.rmtree(staging, ignore_errors=True)  # Reverb would prefer a leftover to `saved`.
        fallback = str(saved / "reverb") if saved else None

        def start(port: int) -> Any:
            with contextlib.nullcontext() if serve else _quiet():  # A node's last words matter.
                checkpointer = reverb.create_default_checkpointer(str(staging), "", fallback)
                return reverb.Server([_table(capacity, priority_exponent)], port, checkpointer)

        self._server, self.address = (serve or self._serve_privately)(start)
        self._form = form_for(layout)
        self._client = ReverbClient(self.address)

    def __len__(self) -> int:
        return self._client.size()

    def insert(self, block: Block) -> None:
        self._form.insert(block, self._client)

    def sample(self, count: int) -> Sample:
        batch, _ = self._form.drawn(count, lambda into: self._client.draw(into, np.arange(count)))
        return Sample(batch.keys, batch.probabilities, self._form.unpack(batch), batch.priorities)

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        self._client.update(keys, self._form.priority_check.check(priorities))

    def size_on_disk(self) -> int:
        items = len(self)
        if items * self._form.bytes_per_record >= 2**31:  # It would save what it cannot restore.
            raise OSError("Reverb saves at most 2 GB of item records; use more replay nodes")
        return items * self._form.bytes_per_item

    def save(self, folder: Path) -> None:
        try:
            with _quiet():
                written = Path(self._client.checkpoint())
        except RuntimeError as error:
            raise OSError(f"Reverb could not save: {error}") from None
        shutil.move(written, folder / "reverb")
        shutil.rmtree(written.parent, ignore_errors=True)
        release_freed_memory()

    def close(self) -> None:
        self._form.close()
        self._client.close()
        with _quiet():
            self._server.Stop()
        self._scratch.close()

    def _serve_privately(self, start: Callable[[int], Any]) -> tuple[Any, str]:
        address = f"{UNIX}{self._scratch.enter_context(private_folder())}/reverb"
        return serve_privately(start, address, shares_port=True), address


def open_reverb_table(
    settings: LearningSettings,
    layout: Layout,
    saved: Path | None = None,
    staging: Path | None = None,
    serve: Serve | None = None,
) -> ReverbTable:
    """A table of the size and exponent that the settings ask for."""
    capacity = layout.items_for(settings.max_replay_size)
    return ReverbTable(layout, capacity, settings.priority_exponent, staging, saved, serve)


def check_reverb_memory(config: Config, layout: Layout) -> None:
    """Refuses a table that cannot fit in this machine's memory."""
    footprint = Footprint(form_for(layout).bytes_per_item / layout.period, is_streamed(layout))
    check_memory(config, layout, footprint=footprint)


def usable_reverb_save(
    root: Path, config: Config, run_id: str, say: Callable[[str], None] = notify
) -> Path | None:
    """The save that a server can start from. One of another size or exponent is refused."""
    folder = usable_replay(root, config, run_id, say)
    if folder is None:
        return None
    manifest = read_manifest(folder)
    for name in tagged("in_saved_table"):
        if manifest[name] != getattr(config, name):
            raise InputError(
                f"Reverb restores a table only with the {name} it was saved with "
                f"({manifest[name]}). Keep that, or move {folder} away so that the table refills."
            )
    return folder


def shard_folder(root: Path, index: int, shards: int) -> Path:
    """Where a shard saves. A lone one saves where a local run does, so each resumes the other."""
    return root if shards == 1 else root / f"shard-{index}-of-{shards}"


def shard_config(config: Config, shards: int) -> Config:
    """The config of one shard, with its share of the table and of the budget."""
    capacity, steps = -(-config.max_replay_size // shards), -(-config.steps // shards)
    return dataclasses.replace(config, max_replay_size=capacity, min_replay_size=1, steps=steps)


def saved_shards(root: Path) -> int:
    """Into how many shards replay was split when it was last saved."""
    saves = [(path.stat().st_mtime, 1) for path in saved_folders(root)]
    for folder in root.glob("shard-*"):
        if name := re.fullmatch(r"shard-\d+-of-([1-9]\d{0,2})", folder.name):
            saves += [(path.stat().st_mtime, int(name[1])) for path in saved_folders(folder)]
    return max(saves, default=(0, 1))[1]


def _table(capacity: int, exponent: float) -> Any:
    """Reverb's table, set only to store and sample: with a limiter it could block for ever."""
    reverb = reverb_library()
    return reverb.Table(
        name=TABLE,
        # Reverb gives a priority of 0 no weight even when the exponent is 0.
        sampler=reverb.PrioritizedSelector(exponent) if exponent else reverb.UniformSelector(),
        remover=reverb.FifoSelector(),
        max_size=capacity,
        max_times_sampled=0,
        rate_limiter=reverb.RateLimiter(
            samples_per_insert=1.0,
            min_size_to_sample=1,
            min_diff=-sys.float_info.max,
            max_diff=sys.float_info.max,
        ),
        extensions=[],
        signature=None,
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences standard error, where Reverb's C++ writes notes that no setting stops."""
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
