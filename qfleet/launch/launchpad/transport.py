"""Where a node's servers listen, and how it reaches those of other nodes.

Courier and Reverb listen on every interface, take nothing but a port, and have no authentication.
Their clients do take `unix:` addresses, and gRPC accepts connections from whatever socket its
descriptor names. So each server is moved from its port to a Unix socket that only this user can
open.

Between hosts, a node's own port forwards to that socket only the connections that have proved the
run's secret. A client connects to a Unix socket of its own process, which gives that proof.
"""

import codecs
import contextlib
import ctypes
import os
import re
import resource
import secrets
import socket
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import AuthenticationError, connection
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

from qfleet.errors import InputError, RunError, notify

T = TypeVar("T")

_SECONDS_TO_CONNECT = 2
_SECONDS_OF_SILENCE = 60  # Then the peer has gone or moved, and gRPC should connect anew.
_SHORTEST, _LONGEST = 16, 4096  # A secret's bytes. Whoever overhears a proof can guess at leisure.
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

        def admit(client: socket.socket) -> socket.socket:
            authenticate(_with_keepalive(client), self.secret, as_server=True)
            return _connect_unix(inner)

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # A client now takes three.
        _in_background(_forward, listener, admit)
        return server, inner

    def reach(self, address: str) -> str:
        """The address to give a client in this process."""
        near = f"{UNIX}{self.folder}/{secrets.token_hex(4)}"
        _in_background(_forward, _listen_unix(near), lambda _: self.connect(address))
        return near

    def connect(self, address: str) -> socket.socket:
        """A socket to a node that has proved the secret.

        Raises `OSError` if nobody answers, and `InputError` if the secrets do not agree.
        """
        with contextlib.ExitStack() as on_failure:
            server = socket.create_connection(_split(address), _SECONDS_TO_CONNECT)
            on_failure.enter_context(server)
            try:
                authenticate(_with_keepalive(server), self.secret, as_server=False)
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


def make_secret_file(path: Path) -> None:
    """Writes a random secret that only its owner can read, and that is never seen half written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            print(secrets.token_hex(32), file=draft)
        os.replace(draft.name, path)
    except OSError as error:
        raise InputError(f"Cannot write --secret-file {path}: {error.strerror}.") from None
    notify(f"Made a secret in {path}. Every node needs it, as its --secret-file.")


def read_secret(path: Path) -> bytes:
    """The secret in a file, less the byte-order mark and white space that editors add."""
    try:
        with path.open("rb") as file:
            secret = file.read(2 * _LONGEST).removeprefix(codecs.BOM_UTF8).strip()
    except OSError as error:
        raise InputError(f"Cannot read --secret-file {path}: {error.strerror}.") from None
    if not _SHORTEST <= len(secret) <= _LONGEST:
        raise InputError(
            f"--secret-file {path} must hold {_SHORTEST} to {_LONGEST} characters. "
            "The learner makes such a file if there is none."
        )
    return secret


def authenticate(peer: socket.socket, secret: bytes, as_server: bool) -> None:
    """Runs Python's own HMAC challenge both ways, or raises `AuthenticationError`.

    A server answers no challenge until its own is answered, so it cannot be used as an oracle.
    """
    steps = [connection.deliver_challenge, connection.answer_challenge]
    _limit_waiting(peer, _SECONDS_TO_ANSWER)
    with connection.Connection(os.dup(peer.fileno())) as channel:
        try:
            for step in steps if as_server else reversed(steps):
                step(channel, secret)
        except (AssertionError, EOFError) as error:
            raise ConnectionError("The peer broke off the challenge.") from error
    _limit_waiting(peer, 0)


def _limit_waiting(peer: socket.socket, seconds: int) -> None:
    """Sets the kernel's time-out, since `Connection` reads the descriptor and not the socket."""
    peer.settimeout(None)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))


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
