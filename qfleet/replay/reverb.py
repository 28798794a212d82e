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

from qfleet.replay.reverb_import import import_from_extra
from qfleet.replay.table import Block, Layout, PriorityGate, RecentObservations, Sample

_TABLE = "replay"
_BYTES_PER_ITEM = 1000  # Roughly what Reverb itself keeps for each item.


def server_tables(capacity: int, priority_exponent: float) -> list[Any]:
    """The server only stores and samples: with its own limiter it could block for ever."""
    reverb = import_from_extra("reverb")
    selectors = reverb.selectors
    # Reverb gives a priority of 0 no weight even when the exponent is 0.
    sampler = selectors.Prioritized(priority_exponent) if priority_exponent else selectors.Uniform()
    limiter = reverb.rate_limiters.MinSize(1)
    return [reverb.Table(_TABLE, sampler, selectors.Fifo(), capacity, limiter)]


def server_checkpointer(staging: Path, saved: Path | None) -> Any:
    """Saves into `staging`, which Reverb empties as it likes, and starts from `saved`."""
    checkpointers = import_from_extra("reverb").checkpointers
    shutil.rmtree(staging, ignore_errors=True)  # Reverb would prefer a leftover to `saved`.
    fallback = str(saved / "reverb") if saved else None
    return checkpointers.DefaultCheckpointer(str(staging), fallback_checkpoint_path=fallback)


class Rows:
    """Each item crosses the network as one packed row of bytes, its observations included."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        pointers = [(name, layout.observation_dtype, (n,)) for name, n in layout.pointers.items()]
        self._dtype = np.dtype([*pointers, *layout.fields.items()])
        self._recent = RecentObservations()
        self.gate = PriorityGate()
        self.width = self._dtype.itemsize

    def pack(self, block: Block) -> tuple[np.ndarray, np.ndarray] | None:
        """The block's rows and their priorities, unless it was packed before."""
        priorities = self.gate.of_block(block)
        if self._recent.is_repeat(block):
            return None
        count = len(next(iter(block.observations.values())))
        observations = np.empty(count, self._layout.observation_dtype)
        for name, array in block.observations.items():
            observations[name] = array
        rows = np.empty(block.items, self._dtype)
        for name, column in (self._recent.resolve(block, observations)[0] | block.fields).items():
            rows[name] = column
        return rows.view(np.uint8).reshape(-1, self.width), priorities

    def unpack(self, packed: np.ndarray) -> dict[str, Any]:
        rows = packed.view(self._dtype)[:, 0]
        observations = {
            pointer: {name: rows[pointer][name].copy() for name in self._layout.observation}
            for pointer in self._layout.pointers
        }
        return observations | {name: rows[name].copy() for name in self._layout.fields}


class Shipment(NamedTuple):
    keys: np.ndarray
    probabilities: np.ndarray
    priorities: np.ndarray
    rows: np.ndarray


class ReverbShard:
    """The calls to one server. Each waits for as long as the server is away."""

    def __init__(self, client: Any, width: int) -> None:
        self._client = client
        self._width = width
        self._writer: Any = None
        self._samplers: dict[int, Callable[[], Any]] = {}

    def size(self, timeout: int | None = None) -> int:
        return int(self._client.server_info(timeout)[_TABLE].current_size)

    def write(self, rows: np.ndarray, priorities: np.ndarray) -> None:
        if self._writer is None:
            # Rows share chunks, which halves the cost of an insert. A sample fetches its whole
            # chunk, though, so large rows go alone.
            chunk = max(1, min(16, 1024 // self._width))
            self._writer = self._client.writer(chunk, chunk_length=chunk, max_in_flight_items=None)
        for row, priority in zip(rows, priorities.tolist(), strict=True):
            self._writer.append(row)
            self._writer.create_item(_TABLE, 1, priority)
        # The first flush only sends what is pending; the second waits until the server has it.
        self._writer.flush()
        self._writer.flush()

    def draw(self, count: int) -> Shipment:
        if count not in self._samplers:
            if not self.size():
                raise ValueError("Cannot sample from an empty table.")
            self._samplers[count] = self._make_sampler(count)
        info, rows = self._samplers[count]()
        return Shipment(*(x.numpy() for x in (info.key, info.probability, info.priority, rows)))

    def update(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        updates = zip(keys.tolist(), priorities.tolist(), strict=True)
        self._client.mutate_priorities(_TABLE, dict(updates))

    def close(self) -> None:
        if self._writer is not None:
            with contextlib.suppress(RuntimeError):  # The server may have gone first.
                self._writer.close(retry_on_unavailable=False)
            self._writer = None

    def _make_sampler(self, count: int) -> Callable[[], Any]:
        """Asks for exactly `count` items per call, so nothing stale waits in a hidden buffer."""
        reverb, tf = import_from_extra("reverb"), import_from_extra("tensorflow")
        options = tf.data.Options()
        options.experimental_optimization.apply_default_optimizations = False
        options.autotune.enabled = False
        items = reverb.TimestepDataset(
            self._client.server_address,
            _TABLE,
            dtypes=tf.uint8,
            shapes=tf.TensorShape([self._width]),
            max_in_flight_samples_per_worker=count,
            num_workers_per_iterator=1,
            max_samples=count,
        )
        batch = items.batch(count).with_options(options)
        return tf.function(batch.get_single_element, autograph=False).get_concrete_function()


class ReverbTable:
    """A client of one server."""

    def __init__(self, layout: Layout, client: Any) -> None:
        self._layout = layout
        self._client = client
        self._rows = Rows(layout)
        self._shard = ReverbShard(client, self._rows.width)

    @staticmethod
    def bytes_per_item(layout: Layout) -> int:
        return Rows(layout).width + _BYTES_PER_ITEM

    def __len__(self) -> int:
        return self._shard.size()

    def insert(self, block: Block) -> None:
        if packed := self._rows.pack(block):
            self._shard.write(*packed)

    def sample(self, count: int) -> Sample:
        drawn = self._shard.draw(count)
        return Sample(
            drawn.keys, drawn.probabilities, self._rows.unpack(drawn.rows), drawn.priorities
        )

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        self._shard.update(keys, self._rows.gate.check(priorities))

    def size_on_disk(self) -> int:
        try:  # A last checkpoint may follow the server's death, and must not wait for it.
            items = self._shard.size(timeout=2)
        except Exception as error:
            raise OSError("the Reverb server does not answer") from error
        return items * self.bytes_per_item(self._layout)

    def save(self, folder: Path) -> None:
        """Needs a server that shares this file system and uses `server_checkpointer`."""
        try:
            written = Path(self._client.checkpoint())
        except RuntimeError as error:
            raise OSError(f"Reverb could not save: {error}") from None
        shutil.move(written, folder / "reverb")
        shutil.rmtree(written.parent, ignore_errors=True)

    def close(self) -> None:
        self._shard.close()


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
        reverb = import_from_extra("reverb")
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
