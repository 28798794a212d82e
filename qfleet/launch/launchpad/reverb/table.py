"""The table on a Reverb server in this process."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from qfleet.launch.launchpad import unix
from qfleet.launch.launchpad.extra import reverb_library
from qfleet.launch.launchpad.reverb.client import ReverbClient
from qfleet.launch.launchpad.reverb.items import TABLE, items_for
from qfleet.replay.table import Block, Layout, Sample
from qfleet.system.malloc import release_freed_memory

Serve = Callable[[Callable[[int], Any]], tuple[Any, str]]


class ReverbTable:
    """A server, and a client of it.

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
        staging = staging or Path(self._scratch.enter_context(unix.private_folder()), "staging")
        shutil.rmtree(staging, ignore_errors=True)  # Reverb would prefer a leftover to `saved`.
        fallback = str(saved / "reverb") if saved else None

        def start(port: int) -> Any:
            with contextlib.nullcontext() if serve else _quiet():  # A node's last words matter.
                checkpointer = reverb.create_default_checkpointer(str(staging), "", fallback)
                return reverb.Server([_table(capacity, priority_exponent)], port, checkpointer)

        self._server, self.address = (serve or self._serve_privately)(start)
        self._items = items_for(layout)
        self._client = ReverbClient(self.address)

    def __len__(self) -> int:
        return self._client.size()

    def insert(self, block: Block) -> None:
        self._items.insert(block, self._client)

    def sample(self, count: int) -> Sample:
        batch = self._items.empty_batch(count)
        self._client.draw(batch, np.arange(count))
        return Sample(batch.keys, batch.probabilities, self._items.unpack(batch), batch.priorities)

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        self._client.update(keys, self._items.priority_check.check(priorities))

    def size_on_disk(self) -> int:
        items = len(self)
        if items * self._items.bytes_per_record >= 2**31:  # It would save what it cannot restore.
            raise OSError("Reverb saves at most 2 GB of item records; use more replay nodes")
        return items * self._items.bytes_per_item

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
        self._items.close()
        self._client.close()
        with _quiet():
            self._server.Stop()
        self._scratch.close()

    def _serve_privately(self, start: Callable[[int], Any]) -> tuple[Any, str]:
        address = f"{unix.SCHEME}{self._scratch.enter_context(unix.private_folder())}/reverb"
        return unix.serve_privately(start, address, shares_port=True), address


def _table(capacity: int, exponent: float) -> Any:
    """It only stores and samples: with a limiter of its own it could block for ever."""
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
