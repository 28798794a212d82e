"""The calls to one Reverb server. Each waits for as long as the server is away."""

import functools
from typing import Any

import numpy as np

from qfleet.launchpad_extra import import_launchpad_module, reverb_library
from qfleet.replay.reverb_items import TABLE, Batch, Rows
from qfleet.replay.table import Block

_SAMPLE_STREAM = "/deepmind.reverb.ReverbService/SampleStream"
_CHANNEL = {
    "grpc.max_receive_message_length": -1,
    "grpc.enable_http_proxy": 0,
    "grpc.max_reconnect_backoff_ms": 2000,
}


class ReverbClient:
    def __init__(self, address: str, items: Rows) -> None:
        self._address, self._items = address, items
        self._client = reverb_library().Client(address)
        self._channel: Any = None

    def size(self, timeout: int = 0) -> int:
        [info] = self._client.ServerInfo(timeout)
        return int(_message("TableInfo").FromString(info).current_size)

    def insert(self, block: Block) -> None:
        self._items.insert(block, self._client)

    def draw(self, batch: Batch, rows: np.ndarray) -> None:
        """Asks for exactly what fills these rows, so nothing stale waits in a hidden buffer."""
        from qfleet.replay.reverb_samples import read_samples  # Only a learner needs Numba.

        if self._channel is None:
            if not self.size():
                raise ValueError("Cannot sample from an empty table.")
            grpc = import_launchpad_module("grpc")
            self._channel = grpc.insecure_channel(self._address, list(_CHANNEL.items()))
        request = _message("SampleStreamRequest")(table=TABLE, num_samples=len(rows))
        stream = self._channel.unary_stream(_SAMPLE_STREAM)
        read_samples(stream(request.SerializeToString(), wait_for_ready=True), batch, rows)

    def update(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        updates = zip(keys.tolist(), priorities.tolist(), strict=True)
        self._client.MutatePriorities(TABLE, list(updates), [])

    def checkpoint(self) -> str:
        return str(self._client.Checkpoint())

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()


@functools.cache
def _message(name: str) -> Any:
    """A class for the fields that we use. Reverb's own classes would import TensorFlow."""
    from google.protobuf import descriptor_pb2, message_factory

    text, integer = 9, 3
    fields = {
        "TableInfo": [("current_size", 7, integer)],
        "SampleStreamRequest": [("table", 1, text), ("num_samples", 2, integer)],
    }[name]
    file = descriptor_pb2.FileDescriptorProto(name=f"qfleet/{name}", package="qfleet")
    declared = [{"name": field, "number": n, "type": kind} for field, n, kind in fields]
    file.message_type.add(name=name, field=declared)
    return message_factory.GetMessages([file])[f"qfleet.{name}"]
