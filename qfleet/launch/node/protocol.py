"""What nodes tell the learner each second, and what it answers."""

from typing import Any, NamedTuple

from qfleet.errors import InputError

LEARNER_PORT = 7700
REPLAY_PORT = 7701


class Shard(NamedTuple):
    index: int  # type: ignore[assignment]
    address: str
    boot: str  # Differs each time its server starts.
    run_id: str


class Beat(NamedTuple):
    node: str  # The same for all the workers of one command.
    role: str
    shard: Shard | None = None


class Briefing(NamedTuple):
    """Text and numbers only: the learner sends no code."""

    version: str
    run_id: str
    boot: str  # Differs each time the learner starts.
    settings: str  # JSON
    spec: str  # JSON
    shards: int
    addresses: list[str]  # Of the shards. Empty until the learner can take blocks.
    refusal: str = ""
    failure: str = ""
    is_over: bool = False


def checked_port(port: Any, flag: str = "--port") -> int:
    if not (str(port).isascii() and str(port).isdigit() and 0 < int(port) < 2**16):
        raise InputError(f"{flag} needs a port from 1 to 65535, not {port!r}.")
    return int(port)


def as_seen_from_afar(shard_address: str, learner_host: str) -> str:
    """A shard that reached the learner over the loopback is on the learner's host."""
    host, _, port = shard_address.rpartition(":")
    is_loopback = host.startswith("127.") or host in ("[::1]", "localhost")
    return f"{learner_host}:{port}" if is_loopback else shard_address


def learner_address(text: str) -> tuple[str, int]:
    """`host`, `host:port`, or either with an IPv6 address in brackets."""
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        host, port = text, str(LEARNER_PORT)
    is_bare_ipv6 = ":" in host and not host.startswith("[")
    if not host or is_bare_ipv6 or any(mark in text for mark in "/ "):
        raise InputError(f"--learner takes HOST or HOST:PORT, not {text!r}.")
    return host, checked_port(port, "--learner")
