"""Several Reverb servers as one table."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from qfleet.messages import Disconnected
from qfleet.replay.reverb import ReverbShard, Shipment
from qfleet.replay.reverb_items import items_for
from qfleet.replay.table import Block, Layout, Sample, total_priority

T = TypeVar("T")

_SIZES_OF_DRAW = 8  # Each size is a TensorFlow graph, so draws are rounded up to one of a few.
_SECONDS_TO_ANSWER = 20


class ShardedTable:
    """Spreads blocks over the shards, and draws from each in proportion to its priorities.

    A shard's total priority is known from its last answer, so it may be a little stale. An item's
    probability uses the share that its shard was really given, so weights are exact regardless.
    Every failure of a server is a `Disconnected`.
    """

    def __init__(self, layout: Layout, clients: Sequence[Any], exponent: float, seed: int) -> None:
        self._items = items_for(layout)
        self._shards = [ReverbShard(client, self._items) for client in clients]
        self._exponent = exponent
        self._random = np.random.default_rng(seed)
        self._turn = int(self._random.integers(len(clients)))
        self._masses = np.full(len(clients), np.nan)  # Not a number until a shard has items.
        self._pool = ThreadPoolExecutor(len(clients), "shards")

    def __len__(self) -> int:
        return sum(_reach(shard.size, _SECONDS_TO_ANSWER) for shard in self._shards)

    def insert(self, block: Block) -> None:
        self._items.gate.of_block(block)  # Bad priorities are no failure of a server.
        self._turn += 1
        shard = self._shards[self._items.shard_of(block, self._turn) % len(self._shards)]
        _reach(shard.insert, block, tries=1)  # Part may have arrived.

    def sample(self, count: int) -> Sample:
        """A key is a pair: the shard, and the item's key there."""
        unit = -(-count // _SIZES_OF_DRAW)
        for unknown in np.flatnonzero(np.isnan(self._masses)).tolist():
            if _reach(self._shards[unknown].size):
                self._draw(unknown, unit)
        filled = np.flatnonzero(~np.isnan(self._masses))
        if not len(filled):
            raise ValueError("Cannot sample from an empty table.")
        masses = self._masses[filled] + np.finfo(float).tiny
        shares = masses / masses.sum()
        counts = self._random.multinomial(count, shares)
        # A shard that is owed nothing is still asked, which keeps its total fresh.
        sizes = np.clip(-(-counts // unit) * unit, unit, count)
        drawn = self._pool.map(self._draw, filled, sizes.tolist())
        parts = [
            Shipment(
                np.stack([np.full(used, index, np.uint64), whole.keys[:used]], axis=1),
                share * whole.probabilities[:used],
                whole.priorities[:used],
                whole.rows[:used],
            )
            for index, share, used, whole in zip(filled, shares, counts, drawn, strict=True)
        ]
        order = self._random.permutation(count)  # The learner cuts a sample into batches.
        mixed = Shipment(*(np.concatenate(column)[order] for column in zip(*parts, strict=True)))
        data = self._items.unpack(mixed.rows)
        return Sample(mixed.keys, mixed.probabilities, data, mixed.priorities)

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        priorities = self._items.gate.check(priorities)
        for index, shard in enumerate(self._shards):
            if (own := keys[:, 0] == index).any():
                _reach(shard.update, keys[own, 1], priorities[own])

    def size_on_disk(self) -> int:
        return 0  # Each server saves itself, on its own machine.

    def save(self, folder: Path) -> None:
        raise OSError("each replay node saves its own shard")

    def close(self) -> None:
        self._pool.shutdown(wait=False)
        self._items.close()

    def _draw(self, index: int, count: int) -> Shipment:
        shipment = _reach(self._shards[index].draw, count)
        self._masses[index] = total_priority(shipment, self._exponent)
        return shipment


def _reach(call: Callable[..., T], *arguments: Any, tries: int = 3) -> T:
    """A server drops its connections during a long partition, so a call may need another try."""
    try:
        return call(*arguments)
    except Exception as error:
        if tries == 1:
            raise Disconnected(f"A replay node failed to answer ({error}).") from error
    return _reach(call, *arguments, tries=tries - 1)
