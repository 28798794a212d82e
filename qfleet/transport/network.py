"""Places a node's servers, and reaches those of other nodes.

With a secret, a server moves to a Unix socket, and its port forwards there only the connections
that have proved the secret. A client in turn connects to a Unix socket that gives the proof.

It does so without a secret too: gRPC would wait for ever for an answer that a partition has lost,
and our own connection finds out.
"""

import contextlib
import os
import resource
import secrets
import socket
import threading
import time
from collections.abc import Callable
from multiprocessing import AuthenticationError
from typing import NamedTuple, TypeVar

from qfleet.errors import InputError
from qfleet.transport import unix
from qfleet.transport.secret import asks_for_secret, authenticate

T = TypeVar("T")

_UNIX = f"{unix.SCHEME}/"  # A host may be called unix.
_SECONDS_TO_CONNECT = 2
_SECONDS_OF_SILENCE = 60  # Then the peer has gone or moved, and gRPC should connect anew.


class Network(NamedTuple):
    """An address is `host:port` or `unix:/path`."""

    folder: str  # Only this user may open it.
    secret: bytes | None = None

    def require_free(self, address: str) -> None:
        """gRPC would share a busy port without a word."""
        if not address.startswith(_UNIX):
            _listen(_split(address)[1]).close()

    def serve(self, start: Callable[[int], T], address: str) -> tuple[T, str]:
        """`start` starts a server on a port. Returns it, and its address for this process."""
        if address.startswith(_UNIX):
            return unix.serve_privately(start, address), address
        port, secret = _split(address)[1], self.secret
        if secret is None:
            return start(port), f"localhost:{port}"
        inner, listener = f"{unix.SCHEME}{self.folder}/server", _listen(port)
        server = unix.serve_privately(start, inner)

        def admit(client: socket.socket) -> socket.socket:
            authenticate(_tuned(client), secret, as_server=True)
            return _connect(inner)

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # A client now takes three.
        _in_background(_forward, listener, admit)
        return server, inner

    def reach(self, address: str) -> str:
        """The address to give a client in this process."""
        if self.secret is None and address.startswith(_UNIX):
            return address
        near = f"{unix.SCHEME}{self.folder}/{secrets.token_hex(4)}"
        _in_background(_forward, unix.listen(near), lambda _: self.connect(address))
        return near

    def connect(self, address: str) -> socket.socket:
        """Raises `OSError` if nobody answers, and `InputError` if the secrets do not agree."""
        with contextlib.ExitStack() as on_failure:
            server = on_failure.enter_context(_connect(address))
            if asks_for_secret(server) != bool(self.secret):
                raise InputError(
                    f"The node at {address} has no secret. Give it the same --secret-file."
                    if self.secret
                    else f"The node at {address} asks for the run's secret. Give --secret-file."
                )
            try:
                if self.secret:
                    authenticate(server, self.secret, as_server=False)
            except AuthenticationError:
                raise InputError(
                    f"The node at {address} has another secret. Copy the learner's --secret-file."
                ) from None
            on_failure.pop_all()
            return server

    def own_host(self, peer: str) -> str:
        """The address from which this machine reaches a peer. No packet is sent."""
        family, kind, _, _, address = socket.getaddrinfo(*_split(peer), type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            host = probe.getsockname()[0]
        return f"[{host}]" if ":" in host else host


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _listen(port: int) -> socket.socket:
    has_both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_both else socket.AF_INET
    try:
        return socket.create_server(
            ("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=has_both
        )
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError(f"Cannot listen on port {port}: {cause}. Choose another --port.") from None


def _connect(address: str) -> socket.socket:
    if not address.startswith(_UNIX):
        return _tuned(socket.create_connection(_split(address), _SECONDS_TO_CONNECT))
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address.removeprefix(unix.SCHEME))
        return server.dup()


def _tuned(peer: socket.socket) -> socket.socket:
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _SECONDS_OF_SILENCE // 4)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _SECONDS_OF_SILENCE // 4)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _SECONDS_OF_SILENCE)
    return peer


def _forward(listener: socket.socket, connect: Callable[[socket.socket], socket.socket]) -> None:
    """Joins each client to the socket that `connect` gives for it."""

    def join(client: socket.socket) -> None:
        refusals = (OSError, AuthenticationError, InputError)
        with client, contextlib.suppress(*refusals), connect(client) as server:
            back = _in_background(_copy, server, client)
            _copy(client, server)
            back.join()

    while True:
        try:
            _in_background(join, listener.accept()[0])
        except (OSError, RuntimeError):  # Out of descriptors or threads, for now.
            time.sleep(0.1)


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(2**17):
            target.sendall(data)
    for each in (source, target):
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def _in_background(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name="forward", daemon=True)
    thread.start()
    return thread
