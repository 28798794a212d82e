"""A run's secret: its file, and the proof that the other end of a connection knows it."""

import codecs
import os
import secrets
import socket
import struct
import tempfile
from multiprocessing import connection
from pathlib import Path

from qfleet.errors import InputError, notify

_SHORTEST, _LONGEST = 16, 4096  # Bytes. Whoever overhears a proof can try guesses at leisure.
_SECONDS_TO_ANSWER = 10


def make_secret_file(path: Path) -> None:
    """Only its owner can read it, and it is never seen half written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            print(secrets.token_hex(32), file=draft)
        os.replace(draft.name, path)
    except OSError as error:
        raise InputError(f"Cannot write --secret-file {path}: {error.strerror}.") from None
    notify(f"Made a secret in {path}. Every node needs it, as its --secret-file.")


def read_secret(path: Path) -> bytes:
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
    """Python's own HMAC challenge, both ways. Raises `multiprocessing.AuthenticationError`.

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
    """`Connection` reads the descriptor itself, so Python's own time-out would not hold."""
    peer.settimeout(None)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))
