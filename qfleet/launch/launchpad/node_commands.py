"""The bodies of the `qfleet node` commands, each of which supervises one role on this host.

A role's module is imported only where that role runs, and before the fork of its worker.
"""

import functools
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from qfleet.config import trust
from qfleet.config.layers import new_config
from qfleet.config.resolve import Facts
from qfleet.config.settings import Config
from qfleet.config.stored import stored_form
from qfleet.errors import InputError, notify
from qfleet.launch.engine import config_on_repeat, engine_for
from qfleet.launch.forking import ForkedWorker
from qfleet.launch.isolation import private_folder
from qfleet.launch.launchpad.extra import reverb_library
from qfleet.launch.launchpad.membership import Node
from qfleet.launch.launchpad.secret import make_secret_file, read_secret, tls_for
from qfleet.launch.launchpad.transport import ManyHosts
from qfleet.launch.supervisor import supervise
from qfleet.runs.directory import RunDirectory, has_higher_goal, why_finished
from qfleet.system import interrupts

if TYPE_CHECKING:
    from qfleet.runs.plans import EnvPlan


class NodeOptions(NamedTuple):
    """What every node command is given."""

    learner: str  # Its `host:port`. The learner's own has no host.
    patience: float
    health_file: str | None
    secret_file: Path


def learner_settings(preset: str | None, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of a learner node, with the engine's filled in and `run_dir` settled."""
    if settings.get("launch", "launchpad") != "launchpad" or "private_network" in settings:
        raise InputError("A node takes neither launch nor private_network. Leave them out.")
    settings = settings | {"launch": "launchpad"}
    run_dir = settings.get("run_dir") or new_config(preset, settings).run_dir
    if not run_dir:
        raise InputError("The learner needs --run-dir, to find its run again after a restart.")
    return settings | {"run_dir": run_dir}


def run_learner(
    options: NodeOptions, shards: int, preset: str | None, settings: dict[str, Any]
) -> None:
    """Starts a run, or goes on with the one in its directory, and serves it to the other nodes."""
    directory = RunDirectory(settings["run_dir"])
    config = _config(directory, preset, settings)
    engine_for(config).check_settings(config)
    if config.private_network:  # A file or the stored run has it, and a node needs its network.
        settings = settings | {"private_network": False}
    from qfleet.launch.launchpad.learner_node import learn

    make_plan = functools.partial(_plan, directory, preset, settings)
    role = functools.partial(learn, make_plan=make_plan, shards=shards)
    with directory.reserved():
        _supervise("learner", role, options, saves=True, max_restarts=config.max_restarts)


def run_replay(options: NodeOptions, index: int, address: str, run_dir: str | None) -> None:
    """Holds one shard of the table at `address`, and saves it in `run_dir`."""
    from qfleet.launch.launchpad.replay_node import serve

    role = functools.partial(serve, index=index, address=address, run_dir=run_dir)
    _supervise("replay node", role, options, saves=True)


def run_player(options: NodeOptions, name: str, own: dict[str, Any]) -> None:
    """Runs an actor or the evaluator. `own` may hold this node's `env` and `env_kwargs`."""
    from qfleet.launch.launchpad.actor_node import play, task_from_info

    role = functools.partial(play, role=name, make_task=functools.partial(task_from_info, own))
    _supervise(name, role, options, saves=False)


def _supervise(
    name: str,
    role: Callable[..., None],
    options: NodeOptions,
    saves: bool,
    max_restarts: int = Config.max_restarts,
) -> None:
    reverb_library()
    with interrupts.held(), private_folder() as folder:
        with interrupts.allowed():
            secret = _secret(options.secret_file, name == "learner", options.patience)
        tls_for(secret)  # Once, before any fork.
        network = ManyHosts(folder, secret)
        health_file = Path(options.health_file) if options.health_file else None
        node = Node(secrets.token_hex(8), options.learner, network, options.patience, health_file)
        work = functools.partial(role, node=node)
        supervise([ForkedWorker(name, work, __name__, max_restarts, saves)], interrupts.is_pending)


def _secret(path: Path, makes_it: bool, patience: float) -> bytes:
    """Reads the run's secret. The learner makes a missing file, and other nodes wait for it."""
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
    from qfleet.launch.launchpad.engine import LaunchpadEngine

    if directory.config.exists():
        return config_on_repeat(directory, preset, settings)
    return new_config(preset, settings, Facts(tables=LaunchpadEngine.tables))


def _plan(
    directory: RunDirectory, preset: str | None, settings: dict[str, Any]
) -> "EnvPlan | None":
    """The plan of the run in the directory or of a new one, or None if the run has finished."""
    from qfleet.launch.planner import plan_new, plan_resumed
    from qfleet.runs.plans import EnvPlan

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
    assert isinstance(plan, EnvPlan)  # The planner refuses a log on this engine.
    trust.remember(stored_form(plan.config))
    return plan
