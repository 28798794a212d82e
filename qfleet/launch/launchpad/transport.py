"""Where a node's servers listen, and how it reaches those of other nodes.

Courier and Reverb listen on every interface, take nothing but a port, and have no authentication.
Their clients do take `unix:` addresses, and gRPC accepts connections from whatever socket its
descriptor names. So each server is moved from its port to a Unix socket that only this user can
open.

Between hosts, a node's own port takes TLS from those who know the run's secret, and forwards it to
that socket. A client connects to a Unix socket of its own process, which is the other end.
"""

import collections
import contextlib
import ctypes
import os
import re
import resource
import secrets
import select
import socket
import ssl
import struct
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

from qfleet.errors import InputError, RunError
from qfleet.launch.launchpad.secret import tls_for

T = TypeVar("T")

_SECONDS_TO_CONNECT = 2
_SECONDS_OF_SILENCE = 60  # Then the peer has gone or moved, and gRPC should connect anew.
_SECONDS_TO_ANSWER = 10
UNIX = "unix:"
_EPOLL_CTL_ADD = 1
_SO_ATTACH_REUSEPORT_CBPF = 51
_BPF_RETURN = 6


class OneHost(NamedTuple):
    """The transport among nodes of one machine, which need no port. An address is `unix:/path`."""

    folder: str  # Only this user may open it.

    def require_free(self, address: str) -> None:
        """Does nothing, since nothing else listens in the folder."""

    def serve(
        self, start: Callable[[int], T], address: str, shares_port: bool = False
    ) -> tuple[T, str]:
        return serve_privately(start, address, shares_port), address

    def reach(self, address: str) -> str:
        return address

    def connect(self, address: str) -> socket.socket:
        return _connect_unix(address)

    def public_address(self, address: str, peer: str) -> str:
        return address


class ManyHosts(NamedTuple):
    """The transport among nodes that share a secret. An address is `host:port`."""

    folder: str  # Only this user may open it.
    secret: bytes

    def require_free(self, address: str) -> None:
        """Refuses a busy port before anything slow has begun."""
        _listen_tcp(_split(address)[1]).close()

    def serve(
        self, start: Callable[[int], T], address: str, shares_port: bool = False
    ) -> tuple[T, str]:
        """Serves at `address` what `start` starts on a port.

        Returns the server, and its address for this process.
        """
        inner, listener = f"{UNIX}{self.folder}/server", _listen_tcp(_split(address)[1])
        server = serve_privately(start, inner, shares_port)

        context = tls_for(self.secret).server

        def admit(client: socket.socket) -> None:
            _with_keepalive(client).settimeout(_SECONDS_TO_ANSWER)
            with context.wrap_socket(client, server_side=True) as peer, _connect_unix(inner) as own:
                _relay(peer, own)

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # A client now takes three.
        _in_background(_accept, listener, admit)
        return server, inner

    def reach(self, address: str) -> str:
        """The address to give a client in this process."""

        def forward(client: socket.socket) -> None:
            with self.connect(address) as peer:
                _relay(peer, client)

        near = f"{UNIX}{self.folder}/{secrets.token_hex(4)}"
        _in_background(_accept, _listen_unix(near), forward)
        return near

    def connect(self, address: str) -> socket.socket:
        """A socket to a node that has proved the secret.

        Raises `OSError` if nobody answers, and `InputError` if the secrets do not agree.
        """
        tls = tls_for(self.secret)
        with socket.create_connection(_split(address), _SECONDS_TO_CONNECT) as server:
            _with_keepalive(server).settimeout(_SECONDS_TO_ANSWER)
            try:
                return tls.client.wrap_socket(server, server_hostname=tls.server_name)
            except ssl.SSLError as error:
                if "UNRECOGNIZED_NAME" not in str(error.reason):
                    raise
        raise InputError(
            f"The node at {address} has another secret. Copy the learner's --secret-file."
        )

    def public_address(self, address: str, peer: str) -> str:
        """Fills in a missing host: the one from which this machine reaches a peer."""
        if not address.startswith(":"):
            return address
        family, kind, _, _, remote = socket.getaddrinfo(*_split(peer), type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(remote)  # It sends no packet.
            host = probe.getsockname()[0]
        return f"[{host}]{address}" if ":" in host else f"{host}{address}"


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _listen_tcp(port: int) -> socket.socket:
    has_both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_both else socket.AF_INET
    try:
        return socket.create_server(
            ("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=has_both
        )
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError(f"Cannot listen on port {port}: {cause}. Choose another --port.") from None


def _with_keepalive(peer: socket.socket) -> socket.socket:
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _SECONDS_OF_SILENCE // 4)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _SECONDS_OF_SILENCE // 4)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _SECONDS_OF_SILENCE)
    return peer


def _accept(listener: socket.socket, serve: Callable[[socket.socket], None]) -> None:
    """Serves each client in a thread of its own."""

    def serve_one(client: socket.socket) -> None:
        with client, contextlib.suppress(OSError, EOFError, InputError):
            serve(client)

    while True:
        try:
            _in_background(serve_one, listener.accept()[0])
        except (OSError, RuntimeError):  # Out of descriptors or threads, for now.
            time.sleep(0.1)


def _relay(first: socket.socket, second: socket.socket) -> None:
    """Copies both ways until either closes. A TLS socket may not be shared by two threads."""
    first.setblocking(False)
    second.setblocking(False)
    ways = [_copying(first, second), _copying(second, first)]
    while True:
        events: collections.Counter[socket.socket] = collections.Counter()
        for peer, event in map(next, ways):
            events[peer] |= event
        poller = select.poll()
        for peer, event in events.items():
            poller.register(peer, event)
        poller.poll()


def _copying(source: socket.socket, target: socket.socket) -> Iterator[tuple[socket.socket, int]]:
    """Copies one way. Whenever it cannot go on, it yields the socket and event to wait for."""
    unsent = memoryview(b"")
    while True:
        peer, event = (target, select.POLLOUT) if unsent else (source, select.POLLIN)
        try:
            if unsent:
                unsent = unsent[target.send(unsent) :]
            elif not (unsent := memoryview(source.recv(2**17))):
                raise EOFError
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            yield peer, event


def _in_background(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name="forward", daemon=True)
    thread.start()
    return thread


def _listen_unix(address: str) -> socket.socket:
    """Listens at a `unix:` address, in the place of any earlier server."""
    path = Path(address.removeprefix(UNIX))
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen(socket.SOMAXCONN)
    return listener


def _connect_unix(address: str) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address.removeprefix(UNIX))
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
        with _listen_unix(address) as listener:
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
    """Puts the listener under a descriptor of gRPC's.

    Epoll watches a socket, not its number, so each watch is made again for the new one.
    """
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
    """Each epoll instance that watches a descriptor, with the events and data that gRPC gave."""
    watch = re.compile(rf"^tfd: +{descriptor} +events: +(\w+) +data: +(\w+)", re.MULTILINE)
    found = []
    for info in Path("/proc/self/fdinfo").iterdir():
        with contextlib.suppress(OSError):  # It has been closed since.
            for events, data in watch.findall(info.read_text()):
                found.append((int(info.name), int(events, 16), int(data, 16)))
    return found
