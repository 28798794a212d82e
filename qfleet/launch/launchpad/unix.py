"""Moves a gRPC server from its TCP port to a Unix socket that only this user can open.

Courier and Reverb always listen on every interface, and take nothing but a port. Their clients do
take `unix:` addresses, and gRPC accepts connections from whatever socket its descriptor names.
"""

import contextlib
import ctypes
import os
import re
import socket
import struct
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import psutil

from qfleet.errors import RunError

T = TypeVar("T")

SCHEME = "unix:"
_EPOLL_CTL_ADD = 1
_SO_ATTACH_REUSEPORT_CBPF = 51
_BPF_RETURN = 6


def private_folder() -> "tempfile.TemporaryDirectory[str]":
    """A folder for sockets. Their paths may not be much over 100 bytes."""
    parent = None if len(tempfile.gettempdir()) < 16 else "/tmp"
    return tempfile.TemporaryDirectory("", "qfleet-", parent, ignore_cleanup_errors=True)


def listen(address: str) -> socket.socket:
    """Takes the place of any earlier server at this `unix:` address."""
    path = Path(address.removeprefix(SCHEME))
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen(socket.SOMAXCONN)
    return listener


def connect(address: str) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address.removeprefix(SCHEME))
        return server.dup()


def serve_privately(start: Callable[[int], T], address: str, shares_port: bool = False) -> T:
    """Calls `start` with a free port, and moves the server that it starts there to `address`.

    A server that `shares_port`, as Reverb does, gets no connection there. Any other gets them for
    some milliseconds, until they are cut off, and so must have no method yet.
    """
    with _decoy() as decoy:
        port = decoy.getsockname()[1]
        if not shares_port:
            decoy.close()
        server = start(port)
        with listen(address) as listener:
            listener.setblocking(False)
            for descriptor in _sockets_at(port, listening=True):
                if descriptor != decoy.fileno():
                    _replace(descriptor, listener)
    for descriptor in _sockets_at(port, listening=False):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as early:
            early.shutdown(socket.SHUT_RDWR)
    return server


@contextlib.contextmanager
def _decoy() -> Iterator[socket.socket]:
    """A socket on a free port, which is given every connection to that port and accepts none.

    Among sockets that share a port by SO_REUSEPORT, a BPF program tells Linux which gets a
    connection. Ours always names the first.
    """
    has_both = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if has_both else socket.AF_INET) as decoy:
        if has_both:
            decoy.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        decoy.bind(("", 0))
        decoy.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # Only now, so that it is free.
        decoy.listen()
        return_zero = ctypes.create_string_buffer(struct.pack("HBBI", _BPF_RETURN, 0, 0, 0))
        program = struct.pack("HP", 1, ctypes.addressof(return_zero))
        with contextlib.suppress(OSError):  # A sandbox that imitates Linux may lack it.
            decoy.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, program)
        yield decoy


def _sockets_at(port: int, listening: bool) -> list[int]:
    return [
        each.fd
        for each in psutil.Process().net_connections("tcp")
        if each.laddr.port == port and (each.status == psutil.CONN_LISTEN) == listening
    ]


def _replace(descriptor: int, listener: socket.socket) -> None:
    """Epoll watches a socket, not its number, so each watch is made again for the new one."""
    watches = _watches_of(descriptor)
    if not watches:
        raise RunError(
            "Cannot close Courier's and Reverb's ports to others: gRPC does not use epoll here, "
            "or /proc does not show it. Unset GRPC_POLL_STRATEGY, or use launch=ray."
        )
    os.dup2(listener.fileno(), descriptor, inheritable=False)
    libc = ctypes.CDLL(None, use_errno=True)
    for epoll, events, data in watches:
        if libc.epoll_ctl(epoll, _EPOLL_CTL_ADD, descriptor, struct.pack("=IQ", events, data)):
            raise OSError(ctypes.get_errno(), "epoll refused the Unix socket")


def _watches_of(descriptor: int) -> list[tuple[int, int, int]]:
    """Each epoll instance that watches it, with the events and the data that gRPC gave."""
    watch = re.compile(rf"^tfd: +{descriptor} +events: +(\w+) +data: +(\w+)", re.MULTILINE)
    found = []
    for info in Path("/proc/self/fdinfo").iterdir():
        with contextlib.suppress(OSError):  # It has been closed since.
            for events, data in watch.findall(info.read_text()):
                found.append((int(info.name), int(events, 16), int(data, 16)))
    return found
