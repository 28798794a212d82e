"""The calls to one Reverb server. Each waits for as long as the server is away."""

import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from qfleet.launch.launchpad.extra import import_launchpad_module, reverb_library
from qfleet.launch.launchpad.reverb.items import TABLE, Batch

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


class ReverbClient:
    """Rows and samples go straight through gRPC, and the rest through Reverb's own client."""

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
        """Returns once they are in the table. After a broken connection they are sent again."""
        for tries_left in reversed(range(_TRIES)):
            try:
                return self._send(request, count)
            except (self._grpc.RpcError, StopIteration):
                if not tries_left:
                    raise

    def draw(self, batch: Batch, rows: np.ndarray) -> None:
        """Asks for exactly what fills these rows, so nothing stale waits in a hidden buffer."""
        from qfleet.launch.launchpad.reverb.samples import (
            read_samples,  # Only a learner needs Numba.
        )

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
