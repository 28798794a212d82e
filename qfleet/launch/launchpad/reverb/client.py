"""The clients of Reverb: the calls to one server, and several servers as one table."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from qfleet.launch.launchpad.extra import import_launchpad_module, reverb_library
from qfleet.launch.launchpad.reverb.encoding import TABLE, SampleBuffer, form_for
from qfleet.messages import Disconnected
from qfleet.replay.table import Block, Layout, Sample, total_priority

_SERVICE = "/deepmind.reverb.ReverbService"
_CHANNEL = {
    "grpc.max_receive_message_length": -1,
    "grpc.enable_http_proxy": 0,
    "grpc.max_reconnect_backoff_ms": 2000,
    "grpc.http2.max_frame_size": 2**24 - 1,  # With the next two, a sample comes in few pieces.
    "grpc.http2.lookahead_bytes": 2**24,
    "grpc.http2.bdp_probe": 0,
    "SingleThreadedUnaryStream": 1,
}
_TRIES = 3
T = TypeVar("T")

_SECONDS_TO_ANSWER = 20


class ReverbClient:
    """The calls to one server, each of which waits for as long as the server is away.

    Rows and samples go straight through gRPC, and the rest through Reverb's own client.
    """

    def __init__(self, address: str) -> None:
        self._grpc = import_launchpad_module("grpc")
        self._channel = self._grpc.insecure_channel(address, list(_CHANNEL.items()))
        self._client = reverb_library().Client(address)
        self._has_items = False

    def size(self, timeout: int = 0) -> int:
        [info] = self._client.ServerInfo(timeout)
        return int(_message("TableInfo").FromString(info).current_size)

    def new_writer(self, options: Any) -> Any:
        return self._client.NewTrajectoryWriter(options, None)

    def send_items(self, request: bytes, count: int) -> None:
        """Sends items and waits until the table has them. A broken connection sends them again."""
        for tries_left in reversed(range(_TRIES)):
            try:
                return self._send(request, count)
            except (self._grpc.RpcError, StopIteration):
                if not tries_left:
                    raise

    def draw(self, batch: SampleBuffer, rows: np.ndarray) -> None:
        """Samples exactly what fills these rows, so that nothing stale waits in a hidden buffer."""
        # Imported late, since only a learner needs Numba.
        from qfleet.launch.launchpad.reverb.samples import read_samples

        self._has_items = self._has_items or self.size() > 0
        if not self._has_items:
            raise ValueError("Cannot sample from an empty table.")
        request = _message("SampleStreamRequest")(table=TABLE, num_samples=len(rows))
        stream = self._channel.unary_stream(f"{_SERVICE}/SampleStream")
        read_samples(stream(request.SerializeToString(), wait_for_ready=True), batch, rows)

    def update(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        updates = zip(keys.tolist(), priorities.tolist(), strict=True)
        self._client.MutatePriorities(TABLE, list(updates), [])

    def checkpoint(self) -> str:
        return str(self._client.Checkpoint())

    def close(self) -> None:
        self._channel.close()

    def _send(self, request: bytes, count: int) -> None:
        is_done = threading.Event()

        def requests() -> Iterator[bytes]:
            yield request
            is_done.wait()  # The server confirms nothing once the stream has ended.

        stream = self._channel.stream_stream(f"{_SERVICE}/InsertStream")
        try:
            responses = stream(requests(), wait_for_ready=True)
            while count > 0:
                count -= len(_message("InsertStreamResponse").FromString(next(responses)).keys)
        finally:
            is_done.set()
        list(responses)


@functools.cache
def _message(name: str) -> Any:
    """A class for the fields that we use. Reverb's own classes would import TensorFlow."""
    from google.protobuf import descriptor_pb2, message_factory

    fields = {
        "TableInfo": [{"name": "current_size", "number": 7, "type": "TYPE_INT64"}],
        "InsertStreamResponse": [
            {"name": "keys", "number": 1, "type": "TYPE_UINT64", "label": "LABEL_REPEATED"}
        ],
        "SampleStreamRequest": [
            {"name": "table", "number": 1, "type": "TYPE_STRING"},
            {"name": "num_samples", "number": 2, "type": "TYPE_INT64"},
        ],
    }
    file = descriptor_pb2.FileDescriptorProto(name=f"qfleet/{name}", package="qfleet")
    file.message_type.add(name=name, field=fields[name])
    return message_factory.GetMessages([file])[f"qfleet.{name}"]


class ShardedTable:
    """Several servers as one table.

    It spreads blocks over the shards, and draws from each in proportion to its priorities.
    A shard's total priority is known from its last answer, so it may be a little stale. An item's
    probability uses the share that its shard was really given, so weights are exact regardless.
    Every failure of a server is a `Disconnected`.
    """

    def __init__(
        self, layout: Layout, addresses: Sequence[str], exponent: float, seed: int
    ) -> None:
        self._form = form_for(layout)
        self._shards = [ReverbClient(address) for address in addresses]
        self._exponent = exponent
        self._random = np.random.default_rng(seed)
        self._turn = int(self._random.integers(len(addresses)))
        self._masses = np.full(len(addresses), np.nan)  # Not a number until a shard has items.
        self._pool = ThreadPoolExecutor(len(addresses), "shards")

    def __len__(self) -> int:
        return sum(_with_retries(shard.size, _SECONDS_TO_ANSWER) for shard in self._shards)

    def insert(self, block: Block) -> None:
        self._form.priority_check.of_block(block)  # Bad priorities are no failure of a server.
        self._turn += 1
        shard = self._shards[self._form.shard_of(block, self._turn) % len(self._shards)]
        _with_retries(self._form.insert, block, shard, tries=1)  # Part may have arrived.

    def sample(self, count: int) -> Sample:
        """Draws from all shards. A key is a pair: the shard, and the item's key there."""
        return self._form.drawn(count, self._sample_into)[1]

    def _sample_into(self, batch: SampleBuffer) -> Sample:
        count = len(batch.keys)
        for unknown in np.flatnonzero(np.isnan(self._masses)).tolist():
            if _with_retries(self._shards[unknown].size):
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
        return Sample(keys, probabilities, self._form.unpack(batch), batch.priorities)

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        priorities = self._form.priority_check.check(priorities)
        for index, shard in enumerate(self._shards):
            if (own := keys[:, 0] == index).any():
                _with_retries(shard.update, keys[own, 1], priorities[own])

    def size_on_disk(self) -> int:
        return 0  # Each server saves itself, on its own machine.

    def save(self, folder: Path) -> None:
        raise OSError("each replay node saves its own shard")

    def close(self) -> None:
        self._pool.shutdown(wait=False)
        self._form.close()
        for shard in self._shards:
            shard.close()

    def _draw(self, index: int, batch: SampleBuffer, rows: np.ndarray) -> None:
        if not len(rows):  # One item is still drawn, to keep the total fresh.
            batch, rows = self._form.empty_buffer(1), np.arange(1)
        _with_retries(self._shards[index].draw, batch, rows)
        last = Sample(None, batch.probabilities[rows[-1:]], {}, batch.priorities[rows[-1:]])
        self._masses[index] = total_priority(last, self._exponent)


def _with_retries(call: Callable[..., T], *arguments: Any, tries: int = _TRIES) -> T:
    """Makes a call, and tries again: a server drops its connections during a long partition."""
    try:
        return call(*arguments)
    except OverflowError:  # It is for the form to make more room.
        raise
    except Exception as error:
        if tries == 1:
            raise Disconnected(f"A replay node failed to answer ({error}).") from error
    return _with_retries(call, *arguments, tries=tries - 1)
