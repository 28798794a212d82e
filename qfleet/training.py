"""Starting and resuming runs."""

import dataclasses
import os
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qfleet import interrupts
from qfleet.errors import InputError, notify
from qfleet.launch import local, supervisor
from qfleet.launch.private_network import require_private_network, warn_of_open_ports
from qfleet.launch.ray.order import require_ray
from qfleet.replay.reverb_import import import_from_extra, require_installed
from qfleet.runs.directory import RunDirectory
from qfleet.runs.plan import Plan, plan_new, plan_resumed
from qfleet.runs.progress import closing_lines, listening
from qfleet.settings.config import Config
from qfleet.settings.layers import new_config, resumed_config

_LAUNCHERS = {
    "local": local.run,
    "launchpad": supervisor.run_on_launchpad,
    "ray": supervisor.run_on_ray,
}


@dataclasses.dataclass(frozen=True)
class Result:
    run_dir: Path
    summary: dict[str, Any]  # As in summary.json.


def train(preset: str | os.PathLike[str] | None = None, **settings: Any) -> Result:
    """Trains to the budget, from a preset's name or a TOML file, with any setting as a keyword.

    Raises `InputError` for bad input and `RunError` for a failed run. On SIGINT or SIGTERM it
    takes a checkpoint and raises `KeyboardInterrupt`.
    """
    _require_launcher(new_config(preset, settings))
    return _run(lambda: plan_new(preset, settings))


def resume(run_dir: str | os.PathLike[str], **settings: Any) -> Result:
    """Goes on from a run's last checkpoint, to its budget or to a larger `steps`."""
    directory = RunDirectory(run_dir)
    config = resumed_config(directory.read_config(), settings)
    directory.require_unlocked()
    if summary := directory.finished_summary(config.steps):
        notify(f"The run has finished its {config.steps:,} steps. Raise steps to go on.")
        return Result(directory.path, summary)
    _require_launcher(config)
    return _run(lambda: plan_resumed(directory, config))


def make_program(preset: str | os.PathLike[str] | None = None, **settings: Any) -> Any:
    """The `lp.Program` that `train(..., launch="launchpad")` runs, for your own `lp.launch`."""
    settings = {"launch": "launchpad", **settings}
    config = new_config(preset, settings)
    if config.launch != "launchpad" or config.private_network:
        raise InputError("make_program launches nothing. Leave out launch and private_network.")
    import_from_extra("launchpad")
    import_from_extra("reverb")
    from qfleet.launch.launchpad.program import build_program

    plan = plan_new(preset, settings).with_table()
    warn_of_open_ports()
    return build_program(plan)


def _require_launcher(config: Config) -> None:
    if config.launch == "launchpad":
        require_installed("launchpad")
    if config.launch == "ray":
        require_ray()
    if config.replay == "reverb":
        require_installed("reverb")
    if config.private_network:
        require_private_network()


def _run(make_plan: Callable[[], Plan]) -> Result:
    started = time.time()
    with interrupts.held():
        with interrupts.allowed():
            plan = dataclasses.replace(make_plan().with_table(), started=started)
        config, directory = plan.config, plan.directory
        if config.progress:
            agent = getattr(config.agent, "__name__", config.agent)
            notify(f"Training {agent} for {config.steps:,} steps in {directory.path}")
        try:
            with listening(config) as listener:
                _LAUNCHERS[config.launch](plan, listener)
        except KeyboardInterrupt:
            if directory.config.exists():
                notify(f"Interrupted. Go on with: qfleet resume {shlex.quote(str(directory.path))}")
            raise
    summary = directory.read_summary()
    assert summary is not None
    if config.progress:
        print(closing_lines(config, summary, directory.path))
    return Result(directory.path, summary)
