"""The `qfleet node` commands, which read their flags and hand over to the Launchpad engine.

Each command's docstring is its help. The engine is imported late, so that `--help` is quick.
"""

import math
import os
from pathlib import Path
from typing import Any

from qfleet.agents.registry import checked_settings
from qfleet.cli.compilation_cache import keep_compilations
from qfleet.errors import InputError

LEARNER_PORT = 7700
REPLAY_PORT = 7701


def learner(
    preset: str | None,
    port: str,
    shards: str,
    patience: str,
    health_file: str | None,
    secret_file: str | None,
    **settings: Any,
) -> None:
    """Start a run, or go on with the one in --run-dir, and serve it to the other nodes."""
    from qfleet.launch.launchpad.node_commands import NodeOptions, learner_settings, run_learner

    settings = learner_settings(preset, settings)
    count = _count(shards, "--shards", least=1)
    options = NodeOptions(
        f":{_port(port)}", _seconds(patience), health_file, _secret_path(secret_file)
    )
    keep_compilations()
    run_learner(options, count, preset, settings)


def replay(
    port: str | None,
    shard: str,
    advertise: str | None,
    run_dir: str | None,
    learner: str,
    patience: str,
    health_file: str | None,
    secret_file: str | None,
) -> None:
    """Hold the table, or one shard of it, on a Reverb server."""
    from qfleet.launch.launchpad.node_commands import NodeOptions, run_replay

    index = _count(shard, "--shard", least=0)
    address = f"{advertise or ''}:{_port(port or REPLAY_PORT + index)}"
    learner, seconds = _learner_address(learner), _seconds(patience)
    run_replay(
        NodeOptions(learner, seconds, health_file, _secret_path(secret_file)),
        index,
        address,
        run_dir,
    )


def actor(**arguments: Any) -> None:
    """Explore and write to replay. Start as many as you like, at any time."""
    _play("actor", **arguments)


def evaluator(**arguments: Any) -> None:
    """Play the greedy episodes that choose the run's policy."""
    _play("evaluator", **arguments)


def _play(
    name: str,
    learner: str,
    patience: str,
    health_file: str | None,
    secret_file: str | None,
    **own: Any,
) -> None:
    own = checked_settings(own)
    learner, seconds = _learner_address(learner), _seconds(patience)
    secret = _secret_path(secret_file)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Before the engine imports NumPy.
    os.environ["JAX_PLATFORMS"] = "cpu"
    from qfleet.launch.launchpad.node_commands import NodeOptions, run_player

    keep_compilations()
    run_player(NodeOptions(learner, seconds, health_file, secret), name, own)


def _secret_path(file: str | None) -> Path:
    if not file:
        raise InputError(
            "A node needs --secret-file FILE, or whoever reached the run's ports could run code as "
            "you. The learner makes the file if it is missing; copy it to the other nodes' hosts."
        )
    return Path(file).expanduser()


def _learner_address(text: str) -> str:
    """`host:port`, from that or from a lone host. An IPv6 address must be in brackets."""
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        host, port = text, str(LEARNER_PORT)
    is_bare_ipv6 = ":" in host and not host.startswith("[")
    if not host or is_bare_ipv6 or any(mark in text for mark in "/ "):
        raise InputError(f"--learner takes HOST or HOST:PORT, not {text!r}.")
    return f"{host}:{_port(port, '--learner')}"


def _port(port: str | int, flag: str = "--port") -> int:
    if not (str(port).isascii() and str(port).isdigit() and 0 < int(port) < 2**16):
        raise InputError(f"{flag} needs a port from 1 to 65535, not {port!r}.")
    return int(port)


def _seconds(patience: str) -> float:
    try:
        seconds = math.inf if patience.lower() == "none" else float(patience)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise InputError(f"--patience must be seconds above 0, or none, not {patience!r}.")
    return seconds


def _count(text: str, flag: str, least: int) -> int:
    if not (text.isascii() and text.isdigit() and int(text) >= least):
        raise InputError(f"{flag} must be a whole number of at least {least}, not {text!r}.")
    return int(text)
