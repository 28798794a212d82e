"""Places a node's servers, and reaches those of other nodes.

A server always listens on a Unix socket. Between hosts, its port forwards there only those
connections that have proved the run's secret. A client connects to a Unix socket that proves it.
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
from qfleet.launch.launchpad import unix
from qfleet.launch.launchpad.secret import authenticate

T = TypeVar("T")

_SECONDS_TO_CONNECT = 2
_SECONDS_OF_SILENCE = 60  # Then the peer has gone or moved, and gRPC should connect anew.


class OneHost(NamedTuple):
    """The nodes of one machine, which need no port. An address is `unix:/path`."""

    folder: str  # Only this user may open it.

    def require_free(self, address: str) -> None:
        """Nothing else listens in the folder."""

    def serve(
        self, start: Callable[[int], T], address: str, shares_port: bool = False
    ) -> tuple[T, str]:
        return unix.serve_privately(start, address, shares_port), address

    def reach(self, address: str) -> str:
        return address

    def connect(self, address: str) -> socket.socket:
        return unix.connect(address)

    def public_address(self, address: str, peer: str) -> str:
        return address


class Network(NamedTuple):
    """Nodes that share a secret. An address is `host:port`."""

    folder: str  # Only this user may open it.
    secret: bytes

    def require_free(self, address: str) -> None:
        """Refuses a busy port before anything slow has begun."""
        _listen(_split(address)[1]).close()

    def serve(
        self, start: Callable[[int], T], address: str, shares_port: bool = False
    ) -> tuple[T, str]:
        """`start` starts a server on a port. Returns it, and its address for this process."""
        inner, listener = f"{unix.SCHEME}{self.folder}/server", _listen(_split(address)[1])
        server = unix.serve_privately(start, inner, shares_port)

        def admit(client: socket.socket) -> socket.socket:
            authenticate(_tuned(client), self.secret, as_server=True)
            return unix.connect(inner)

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # A client now takes three.
        _in_background(_forward, listener, admit)
        return server, inner

    def reach(self, address: str) -> str:
        """The address to give a client in this process."""
        near = f"{unix.SCHEME}{self.folder}/{secrets.token_hex(4)}"
        _in_background(_forward, unix.listen(near), lambda _: self.connect(address))
        return near

    def connect(self, address: str) -> socket.socket:
        """Raises `OSError` if nobody answers, and `InputError` if the secrets do not agree."""
        with contextlib.ExitStack() as on_failure:
            server = socket.create_connection(_split(address), _SECONDS_TO_CONNECT)
            on_failure.enter_context(server)
            try:
                authenticate(_tuned(server), self.secret, as_server=False)
            except AuthenticationError:
                raise InputError(
                    f"The node at {address} has another secret. Copy the learner's --secret-file."
                ) from None
            on_failure.pop_all()
            return server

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
