"""The table on a Reverb server."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qfleet.launchpad_extra import import_launchpad_module
from qfleet.malloc import release_freed_memory
from qfleet.replay.reverb_items import TABLE, Rows, items_for
from qfleet.replay.table import Block, Layout, Sample


def server_tables(capacity: int, priority_exponent: float) -> list[Any]:
    """The server only stores and samples: with its own limiter it could block for ever."""
    reverb = import_launchpad_module("reverb")
    selectors = reverb.selectors
    # Reverb gives a priority of 0 no weight even when the exponent is 0.
    sampler = selectors.Prioritized(priority_exponent) if priority_exponent else selectors.Uniform()
    limiter = reverb.rate_limiters.MinSize(1)
    return [reverb.Table(TABLE, sampler, selectors.Fifo(), capacity, limiter)]


def server_checkpointer(staging: Path, saved: Path | None) -> Any:
    """Saves into `staging`, which Reverb empties as it likes, and starts from `saved`."""
    checkpointers = import_launchpad_module("reverb").checkpointers
    shutil.rmtree(staging, ignore_errors=True)  # Reverb would prefer a leftover to `saved`.
    fallback = str(saved / "reverb") if saved else None
    return checkpointers.DefaultCheckpointer(str(staging), fallback_checkpoint_path=fallback)


class Shipment(NamedTuple):
    keys: np.ndarray
    probabilities: np.ndarray
    priorities: np.ndarray
    rows: np.ndarray


class ReverbShard:
    """The calls to one server. Each waits for as long as the server is away."""

    def __init__(self, client: Any, items: Rows) -> None:
        self._client = client
        self._items = items
        self._samplers: dict[int, Callable[[], Any]] = {}

    def size(self, timeout: int | None = None) -> int:
        return int(self._client.server_info(timeout)[TABLE].current_size)

    def insert(self, block: Block) -> None:
        self._items.insert(block, self._client)

    def draw(self, count: int) -> Shipment:
        if count not in self._samplers:
            if not self.size():
                raise ValueError("Cannot sample from an empty table.")
            self._samplers[count] = self._make_sampler(count)
        info, rows = self._samplers[count]()
        return Shipment(*(x.numpy() for x in (info.key, info.probability, info.priority, rows)))

    def update(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        updates = zip(keys.tolist(), priorities.tolist(), strict=True)
        self._client.mutate_priorities(TABLE, dict(updates))

    def _make_sampler(self, count: int) -> Callable[[], Any]:
        """Asks for exactly `count` items per call, so nothing stale waits in a hidden buffer."""
        tf = import_launchpad_module("tensorflow")
        options = tf.data.Options()
        options.experimental_optimization.apply_default_optimizations = False
        options.autotune.enabled = False
        items = self._items.dataset(
            self._client.server_address,
            max_in_flight_samples_per_worker=count,
            num_workers_per_iterator=1,
            max_samples=count,
        )
        batch = items.batch(count).with_options(options)

        def draw() -> Any:
            info, data = batch.get_single_element()
            return info, self._items.as_rows(data)

        return tf.function(draw, autograph=False).get_concrete_function()


class ReverbTable:
    """A client of one server."""

    def __init__(self, layout: Layout, client: Any) -> None:
        self._client = client
        self._items = items_for(layout)
        self._shard = ReverbShard(client, self._items)

    def __len__(self) -> int:
        return self._shard.size()

    def insert(self, block: Block) -> None:
        self._shard.insert(block)

    def sample(self, count: int) -> Sample:
        drawn = self._shard.draw(count)
        return Sample(
            drawn.keys, drawn.probabilities, self._items.unpack(drawn.rows), drawn.priorities
        )

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        self._shard.update(keys, self._items.gate.check(priorities))

    def size_on_disk(self) -> int:
        try:  # A last checkpoint may follow the server's death, and must not wait for it.
            items = self._shard.size(timeout=2)
        except Exception as error:
            raise OSError("the Reverb server does not answer") from error
        if items * self._items.bytes_per_record >= 2**31:  # It would save what it cannot restore.
            raise OSError("Reverb saves at most 2 GB of item records; use more replay nodes")
        return items * self._items.bytes_per_item

    def save(self, folder: Path) -> None:
        """Needs a server that shares this file system and uses `server_checkpointer`."""
        try:
            written = Path(self._client.checkpoint())
        except RuntimeError as error:
            raise OSError(f"Reverb could not save: {error}") from None
        shutil.move(written, folder / "reverb")
        shutil.rmtree(written.parent, ignore_errors=True)

    def close(self) -> None:
        self._items.close()


class LocalReverbTable(ReverbTable):
    """A client with a server of its own, in this process."""

    def __init__(
        self,
        layout: Layout,
        capacity: int,
        priority_exponent: float,
        staging: Path | None = None,
        saved: Path | None = None,
        port: int | None = None,
    ) -> None:
        reverb = import_launchpad_module("reverb")
        self._scratch = tempfile.TemporaryDirectory(prefix="qfleet-reverb-")
        checkpointer = server_checkpointer(staging or Path(self._scratch.name) / "staging", saved)
        with _quiet():
            tables = server_tables(capacity, priority_exponent)
            self._server = reverb.Server(tables, port, checkpointer=checkpointer)
        super().__init__(layout, self._server.localhost_client())

    def sample(self, count: int) -> Sample:
        with _quiet():
            return super().sample(count)

    def save(self, folder: Path) -> None:
        with _quiet():
            super().save(folder)
        release_freed_memory()

    def close(self) -> None:
        super().close()
        with _quiet():
            self._server.stop()
        self._scratch.cleanup()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Reverb's C++ writes notes to standard error, and has no setting that stops it."""
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
