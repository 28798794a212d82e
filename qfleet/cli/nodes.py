"""What `qfleet node` does: checks a role's arguments, and supervises a worker in that role."""

import functools
import math
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qfleet.agents.registry import checked_settings
from qfleet.cli.compilation_cache import keep_compilations
from qfleet.config import trust
from qfleet.config.layers import agreed_settings, new_config, repeated_config
from qfleet.config.settings import Config
from qfleet.config.stored import stored_form
from qfleet.errors import InputError, notify
from qfleet.runs.directory import RunDirectory, has_higher_goal, why_finished
from qfleet.system import interrupts

if TYPE_CHECKING:
    from qfleet.runs.plan import Plan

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
    if settings.setdefault("launch", "launchpad") != "launchpad" or "private_network" in settings:
        raise InputError("A node takes neither launch nor private_network. Leave them out.")
    settings |= {"private_network": False}
    run_dir = settings.get("run_dir") or new_config(preset, settings).run_dir
    if not run_dir:
        raise InputError("The learner needs --run-dir, to find its run again after a restart.")
    directory = RunDirectory(run_dir)
    most = _config(directory, preset, settings).max_restarts
    address, count, seconds = f":{_port(port)}", _count(shards, "--shards", 1), _seconds(patience)
    secret = _secret_path(secret_file)
    from qfleet.launch.launchpad.learner import learn

    plan = functools.partial(_plan, directory, preset, settings)
    role = functools.partial(learn, make_plan=plan, shards=count)
    keep_compilations()
    with directory.reserved():
        _supervise("learner", role, address, seconds, health_file, secret, most)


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
    index = _count(shard, "--shard", least=0)
    address = f"{advertise or ''}:{_port(port or REPLAY_PORT + index)}"
    learner, seconds = _learner_address(learner), _seconds(patience)
    secret = _secret_path(secret_file)
    from qfleet.launch.launchpad.replay import serve

    role = functools.partial(serve, index=index, address=address, run_dir=run_dir)
    _supervise("replay node", role, learner, seconds, health_file, secret)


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
    own, learner, seconds = checked_settings(own), _learner_address(learner), _seconds(patience)
    secret = _secret_path(secret_file)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ["JAX_PLATFORMS"] = "cpu"
    from qfleet.launch.launchpad.acting import play, task_from_info

    role = functools.partial(play, role=name, make_task=functools.partial(task_from_info, own))
    keep_compilations()
    _supervise(name, role, learner, seconds, health_file, secret)


def _supervise(
    name: str,
    role: Callable[..., None],
    learner: str,
    patience: float,
    health_file: str | None,
    secret_file: Path,
    max_restarts: int = Config.max_restarts,
) -> None:
    from qfleet.launch.launchpad.extra import reverb_library
    from qfleet.launch.launchpad.network import Network
    from qfleet.launch.launchpad.protocol import Node
    from qfleet.launch.launchpad.unix import private_folder
    from qfleet.launch.supervisor import supervise
    from qfleet.launch.workers import Process

    reverb_library()
    with interrupts.held(), private_folder() as folder:
        with interrupts.allowed():
            network = Network(folder, _secret(secret_file, name == "learner", patience))
        health = Path(health_file) if health_file else None
        work = functools.partial(
            role, node=Node(secrets.token_hex(8), learner, network, patience, health)
        )
        saves = name in ("learner", "replay node")
        supervise([Process(name, work, __name__, max_restarts, saves)], interrupts.is_pending)


def _secret_path(file: str | None) -> Path:
    if not file:
        raise InputError(
            "A node needs --secret-file FILE, or whoever reached the run's ports could run code as "
            "you. The learner makes the file if it is missing; copy it to the other nodes' hosts."
        )
    return Path(file).expanduser()


def _secret(path: Path, makes_it: bool, patience: float) -> bytes:
    from qfleet.launch.launchpad.secret import make_secret_file, read_secret

    deadline = time.monotonic() + patience
    if not os.path.lexists(path):
        if makes_it:
            make_secret_file(path)
        else:
            notify(f"Waiting for the run's secret to appear in {path}.")
    while not os.path.lexists(path) and time.monotonic() < deadline:
        time.sleep(0.1)
    return read_secret(path)


def _config(directory: RunDirectory, preset: str | None, settings: dict[str, Any]) -> Config:
    if directory.config.exists():
        named = agreed_settings(preset, settings) | settings
        return repeated_config(directory.agreed_config(named), preset, settings)
    return new_config(preset, settings)


def _plan(directory: RunDirectory, preset: str | None, settings: dict[str, Any]) -> "Plan | None":
    from qfleet.runs.plan import plan_new, plan_resumed

    if directory.config.exists():
        config = _config(directory, preset, settings)
        directory.require_unlocked()
        summary = directory.finished_summary(config.steps)
        if summary and not has_higher_goal(summary, config):
            notify(why_finished(summary, config))
            return None
        plan = plan_resumed(directory, config)
    else:
        plan = plan_new(preset, settings)
    trust.remember(stored_form(plan.config))
    return plan


def _learner_address(text: str) -> str:
    """From `host`, `host:port`, or either with an IPv6 address in brackets."""
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        host, port = text, str(LEARNER_PORT)
    is_bare_ipv6 = ":" in host and not host.startswith("[")
    if not host or is_bare_ipv6 or any(mark in text for mark in "/ "):
        raise InputError(f"--learner takes HOST or HOST:PORT, not {text!r}.")
    return f"{host}:{_port(port, '--learner')}"


def _port(port: Any, flag: str = "--port") -> int:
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
