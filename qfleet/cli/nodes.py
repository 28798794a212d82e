"""What `qfleet node` does: checks a role's arguments, imports what it needs, and keeps it going."""

import functools
import math
import os
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qfleet.errors import InputError, notify
from qfleet.launch.node.keeper import keep
from qfleet.launch.node.protocol import REPLAY_PORT, checked_port, learner_address
from qfleet.launch.private_network import warn_of_open_ports
from qfleet.launchpad_extra import import_launchpad_module
from qfleet.runs.directory import RunDirectory
from qfleet.settings.config import Config
from qfleet.settings.declare import checked
from qfleet.settings.layers import new_config, repeated_config

if TYPE_CHECKING:
    from qfleet.launch.node.member import Contact
    from qfleet.runs.plan import Plan

_TRUSTED_NETWORK = "keep the nodes on a network of their own"


def learner(
    preset: str | None,
    port: str,
    shards: str,
    patience: str,
    health_file: str | None,
    **settings: Any,
) -> None:
    """Start a run, or go on with the one in --run-dir, and serve it to the other nodes."""
    if settings.setdefault("launch", "launchpad") != "launchpad" or "private_network" in settings:
        raise InputError("A node takes neither launch nor private_network. Leave them out.")
    settings |= {"private_network": False}
    run_dir = settings.get("run_dir") or new_config(preset, settings).run_dir
    if not run_dir:
        raise InputError("The learner needs --run-dir, to find its run again after a restart.")
    directory = RunDirectory(run_dir)
    config = _config(directory, preset, settings)
    numbers = checked_port(port), _count(shards, "--shards", least=1), _seconds(patience)
    _import_engine()
    from qfleet.launch.node.learner import Desk, learn

    warn_of_open_ports(_TRUSTED_NETWORK)
    desk = Desk(*numbers, _path(health_file))
    work = functools.partial(learn, lambda: _plan(directory, preset, settings), desk)
    keep("learner", work, config.max_restarts, saves=True)


def replay(
    port: str | None, shard: str, advertise: str | None, run_dir: str | None, **contact: Any
) -> None:
    """Hold the table, or one shard of it, on a Reverb server."""
    index = _count(shard, "--shard", least=0)
    own_port, reach = checked_port(port or REPLAY_PORT + index), _contact(**contact)
    from qfleet.launch.node.replay import Place, serve

    warn_of_open_ports(_TRUSTED_NETWORK)
    work = functools.partial(serve, reach, Place(index, own_port, advertise, run_dir))
    keep("replay node", work, Config.max_restarts, saves=True)


def actor(**arguments: Any) -> None:
    """Explore and write to replay. Start as many as you like, at any time."""
    _play("actor", **arguments)


def evaluator(**arguments: Any) -> None:
    """Play the greedy episodes that choose the run's policy."""
    _play("evaluator", **arguments)


def _play(role: str, learner: str, patience: str, health_file: str | None, **own: Any) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ["JAX_PLATFORMS"] = "cpu"
    own, contact = checked(Config, own), _contact(learner, patience, health_file)
    from qfleet.launch.node.acting import play

    keep(role, functools.partial(play, role, contact, own), Config.max_restarts, saves=False)


def _config(directory: RunDirectory, preset: str | None, settings: dict[str, Any]) -> Config:
    if directory.config.exists():
        return repeated_config(directory.read_config(), preset, settings)
    return new_config(preset, settings)


def _plan(directory: RunDirectory, preset: str | None, settings: dict[str, Any]) -> "Plan | None":
    from qfleet.runs.plan import plan_new, plan_resumed

    if not directory.config.exists():
        return plan_new(preset, settings)
    config = _config(directory, preset, settings)
    directory.require_unlocked()
    if directory.finished_summary(config.steps):
        notify(f"The run has finished its {config.steps:,} steps. Raise steps to go on.")
        return None
    return plan_resumed(directory, config)


def _seconds(patience: str) -> float:
    try:
        seconds = math.inf if patience.lower() == "none" else float(patience)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise InputError(f"--patience must be seconds above 0, or none, not {patience!r}.")
    return seconds


def _contact(learner: str, patience: str, health_file: str | None) -> "Contact":
    address, seconds = learner_address(learner), _seconds(patience)
    _import_engine()
    from qfleet.launch.node.member import Contact

    return Contact(secrets.token_hex(8), *address, seconds, _path(health_file))


def _import_engine() -> None:
    for module in ("reverb", "courier"):
        import_launchpad_module(module)


def _count(text: str, flag: str, least: int) -> int:
    if not (text.isascii() and text.isdigit() and int(text) >= least):
        raise InputError(f"{flag} must be a whole number of at least {least}, not {text!r}.")
    return int(text)


def _path(text: str | None) -> Path | None:
    return Path(text) if text else None
