"""Several Reverb servers as one table."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from qfleet.launch.launchpad.reverb.client import ReverbClient
from qfleet.launch.launchpad.reverb.items import Batch, items_for
from qfleet.messages import Disconnected
from qfleet.replay.table import Block, Layout, Sample, total_priority

T = TypeVar("T")

_SECONDS_TO_ANSWER = 20


class ShardedTable:
    """Spreads blocks over the shards, and draws from each in proportion to its priorities.

    A shard's total priority is known from its last answer, so it may be a little stale. An item's
    probability uses the share that its shard was really given, so weights are exact regardless.
    Every failure of a server is a `Disconnected`.
    """

    def __init__(
        self, layout: Layout, addresses: Sequence[str], exponent: float, seed: int
    ) -> None:
        self._items = items_for(layout)
        self._shards = [ReverbClient(address) for address in addresses]
        self._exponent = exponent
        self._random = np.random.default_rng(seed)
        self._turn = int(self._random.integers(len(addresses)))
        self._masses = np.full(len(addresses), np.nan)  # Not a number until a shard has items.
        self._pool = ThreadPoolExecutor(len(addresses), "shards")

    def __len__(self) -> int:
        return sum(_reach(shard.size, _SECONDS_TO_ANSWER) for shard in self._shards)

    def insert(self, block: Block) -> None:
        self._items.priority_check.of_block(block)  # Bad priorities are no failure of a server.
        self._turn += 1
        shard = self._shards[self._items.shard_of(block, self._turn) % len(self._shards)]
        _reach(self._items.insert, block, shard, tries=1)  # Part may have arrived.

    def sample(self, count: int) -> Sample:
        """A key is a pair: the shard, and the item's key there."""
        batch = self._items.empty_batch(count)
        for unknown in np.flatnonzero(np.isnan(self._masses)).tolist():
            if _reach(self._shards[unknown].size):
                self._draw(unknown, batch, np.arange(0))
        filled = np.flatnonzero(~np.isnan(self._masses)).tolist()
        if not filled:
            raise ValueError("Cannot sample from an empty table.")
        masses = np.nan_to_num(self._masses + np.finfo(float).tiny)
        shares = masses / masses.sum()
        sources = self._random.choice(len(shares), count, p=shares)
        each = self._pool.map if len(filled) > 1 else map
        list(each(lambda index: self._draw(index, batch, np.flatnonzero(sources == index)), filled))
        keys = np.stack([sources.astype(np.uint64), batch.keys], axis=1)
        probabilities = shares[sources] * batch.probabilities
        return Sample(keys, probabilities, self._items.unpack(batch), batch.priorities)

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        priorities = self._items.priority_check.check(priorities)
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
        for shard in self._shards:
            shard.close()

    def _draw(self, index: int, batch: Batch, rows: np.ndarray) -> None:
        if not len(rows):  # One item is still drawn, to keep the total fresh.
            batch, rows = self._items.empty_batch(1), np.arange(1)
        _reach(self._shards[index].draw, batch, rows)
        last = Sample(None, batch.probabilities[rows[-1:]], {}, batch.priorities[rows[-1:]])
        self._masses[index] = total_priority(last, self._exponent)


def _reach(call: Callable[..., T], *arguments: Any, tries: int = 3) -> T:
    """A server drops its connections during a long partition, so a call may need another try."""
    try:
        return call(*arguments)
    except Exception as error:
        if tries == 1:
            raise Disconnected(f"A replay node failed to answer ({error}).") from error
    return _reach(call, *arguments, tries=tries - 1)
