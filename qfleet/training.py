"""Starting and resuming runs."""

import atexit
import contextlib
import dataclasses
import os
import shlex
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from qfleet.agents.registry import checked_settings
from qfleet.config import trust
from qfleet.config.layers import new_config, resumed_config
from qfleet.config.settings import Config
from qfleet.config.stored import stored_form
from qfleet.envs.given import with_any_vector
from qfleet.envs.stalls import reporting_stalls
from qfleet.errors import InputError, concealing_errors, import_extra, notify
from qfleet.launch import caller, local
from qfleet.launch.compiled import engine as compiled
from qfleet.launch.launchpad.extra import (
    export_libpython,
    import_launchpad_module,
    require_installed,
)
from qfleet.launch.launchpad.job import Job
from qfleet.launch.launchpad.unix import private_folder
from qfleet.launch.log import loop as offline_loop
from qfleet.launch.log import plan as offline
from qfleet.launch.private_network import require_private_network
from qfleet.launch.ray.job import cluster_address, require_ray
from qfleet.learners.devices import opened
from qfleet.replay.capacity import check_memory
from qfleet.report.progress import closing_lines, listening
from qfleet.runs import plan as online
from qfleet.runs.directory import RunDirectory, has_higher_goal, why_finished
from qfleet.system import interrupts
from qfleet.system.backends import cpu_only, has_opened_accelerator, start_without_async_dispatch
from qfleet.system.output import outliving_readers

AnyPlan = online.Plan | offline.OfflinePlan
_LAUNCHERS = {"local": local.run, "launchpad": caller.run, "ray": caller.run}


@dataclasses.dataclass(frozen=True)
class Result:
    run_dir: Path
    summary: dict[str, Any]  # As in summary.json.


def train(preset: str | os.PathLike[str] | None = None, **settings: Any) -> Result:
    """Trains to the budget, from a preset's name or a TOML file, with any setting as a keyword.

    With `data`, it learns from that log and takes no step in any environment but to judge.

    Raises `InputError` for bad input and `RunError` for a failed run. On SIGINT, SIGTERM, SIGHUP or
    SIGUSR1 it takes a checkpoint and raises `KeyboardInterrupt`.
    """
    config = new_config(preset, settings := with_any_vector(settings))
    _require_launcher(config)
    return _run(config, lambda: [_planner(config).plan_new(preset, settings)])[0]


def resolved_config(preset: str | os.PathLike[str] | None, settings: dict[str, Any]) -> Config:
    """The settings that `train` would use. It reads the environment or log, and writes nothing."""
    config = new_config(preset, settings := with_any_vector(settings))
    start_without_async_dispatch()
    with concealing_errors(), cpu_only():
        return _planner(config).plan_new(preset, settings).config


def train_seeds(
    preset: str | os.PathLike[str] | None = None, *, seeds: Iterable[Any], **settings: Any
) -> list[Result]:
    """Trains each seed in `run_dir/seed-N`: all at once with launch="compiled", or else in turn."""
    if "seed" in settings:
        raise InputError("Give --seed or --seeds, not both.")
    config = new_config(preset, settings := with_any_vector(settings))
    _require_launcher(config)
    group = RunDirectory.of_config(config).path
    numbers = dict.fromkeys(checked_settings({"seed": seed})["seed"] for seed in seeds)
    if not numbers:
        raise InputError("seeds is empty. Give at least one.")
    for seed in numbers:
        RunDirectory(group / f"seed-{seed}").require_unused()

    def plan(seed: int) -> AnyPlan:
        own = {"seed": seed, "run_dir": group / f"seed-{seed}"}
        return _planner(config).plan_new(preset, settings | own)

    return _run(config, lambda: [plan(seed) for seed in numbers])


def resume(run_dir: str | os.PathLike[str], **settings: Any) -> Result:
    """Goes on from a run's last checkpoint, to its budget or to a larger `steps`."""
    return resume_all([RunDirectory(run_dir)], with_any_vector(settings))[0]


def resume_all(directories: list[RunDirectory], settings: dict[str, Any]) -> list[Result]:
    """Compiled runs go on together if only their seeds differ. Finished ones are listed first."""
    with contextlib.ExitStack() as stack:
        for directory in directories:
            directory.read_config()  # Refuses a folder that holds no run, before it is touched.
            stack.enter_context(directory.reserved())
        return _resume_reserved(directories, settings)


def _resume_reserved(directories: list[RunDirectory], settings: dict[str, Any]) -> list[Result]:
    results, unfinished = [], []
    for directory in directories:
        config = resumed_config(directory.agreed_config(settings), settings)
        summary = directory.finished_summary(config.steps)
        was_paused = summary and summary.get("stopped_by") == "on_metrics"
        if summary and not (was_paused or has_higher_goal(summary, config)):
            notify(why_finished(summary, config))
            results.append(Result(directory.path, summary))
        else:
            _require_launcher(config)
            unfinished.append((directory, config))
    if not unfinished:
        return results
    plan_resumed = _planner(config := unfinished[0][1]).plan_resumed
    return results + _run(config, lambda: [plan_resumed(*each) for each in unfinished])


def make_program(preset: str | os.PathLike[str] | None = None, **settings: Any) -> Any:
    """The `lp.Program` that `train(..., launch="launchpad")` runs, for your own `lp.launch`."""
    settings = {"launch": "launchpad", **settings}
    config = new_config(preset, settings)
    if config.launch != "launchpad" or config.private_network:
        raise InputError("make_program launches nothing. Leave out launch and private_network.")
    import_launchpad_module("reverb")
    from qfleet.launch.launchpad.program import build_program, lp

    start_without_async_dispatch()
    with concealing_errors(), cpu_only():
        plan = online.plan_new(preset, settings).with_table()
    export_libpython()
    sockets = private_folder()
    atexit.register(sockets.cleanup)
    return build_program(Job.of(plan), sockets.name, lp.ReverbNode)


def _planner(config: Config) -> Any:
    return online if config.data is None else offline


def _require_launcher(config: Config) -> None:
    if config.launch == "launchpad":
        require_installed("launchpad")
    if config.launch == "ray":
        require_ray()
    if config.launch == "compiled":
        import_extra("flashbax", "compiled")
    if config.replay == "reverb":
        require_installed("reverb")
    if config.private_network:
        require_private_network()


def _devices_for(config: Config) -> contextlib.AbstractContextManager[None]:
    """Comes before planning, which imports the user's modules."""
    if config.launch in ("local", "compiled"):
        return opened(config)
    if has_opened_accelerator() and config.learner_device != "cpu":
        notify(
            "This process has opened the accelerator, and may hold memory that the learner's "
            "needs. Compute with JAX only after train, or set XLA_PYTHON_CLIENT_PREALLOCATE=false."
        )
    return cpu_only()


def _run(config: Config, make_plans: Callable[[], list[Any]]) -> list[Result]:
    started = time.time()
    results: list[Result] = []
    is_table_here = not (config.launch == "ray" and cluster_address(config))
    with (
        outliving_readers(),
        concealing_errors(),
        interrupts.held(),
        _devices_for(config),
        contextlib.ExitStack() as reservations,
    ):
        with interrupts.allowed(), reporting_stalls(config.step_timeout):
            plans = make_plans()
            if config.data is None:
                plans = [plan.with_table(is_table_here) for plan in plans]
        for plan in plans:
            if not plan.is_resumed:  # A new run's plan rests on nothing in its directory.
                reservations.enter_context(plan.directory.reserved())
                plan.directory.require_unused()
            trust.remember(stored_form(plan.config))  # The learner may be on another machine.
        groups = [[plan] for plan in plans]
        if compiled.can_run_together(plans):
            check_memory(plans[0].config, plans[0].task.layout, len(plans))
            groups = [plans]
        else:
            groups[1:] = [[_queued(plan)] for plan in plans[1:]]
        try:
            for group in groups:
                _launch([dataclasses.replace(plan, started=started) for plan in group])
                results += map(_result, group)
                started = time.time()
        except KeyboardInterrupt:
            if plans[0].directory.config.exists():
                notify(f"Interrupted. Go on with: qfleet resume {shlex.quote(_place(plans))}")
            raise
    return results


def _queued(plan: AnyPlan) -> AnyPlan:
    """Stores the config of a run that waits its turn, so that a resume does not miss it."""
    if not plan.is_resumed:
        if isinstance(plan, offline.OfflinePlan):
            plan.keep_inputs()
        with plan.directory.claimed(plan.config_toml, is_resumed=False):
            pass
    return dataclasses.replace(plan, is_resumed=True)


def _place(plans: list[AnyPlan]) -> str:
    return str(plans[0].directory.path.parent if plans[1:] else plans[0].directory.path)


def _launch(plans: list[Any]) -> None:
    config = plans[0].config
    if config.progress:
        agent = getattr(config.agent, "__name__", config.agent)
        notify(f"Training {agent} for {config.steps:,} steps in {_place(plans)}")
    # The first seed's progress stands for all.
    quiet = [dataclasses.replace(plan.config, progress=False) for plan in plans[1:]]
    with contextlib.ExitStack() as stack:
        pairs = zip((config, *quiet), plans, strict=True)
        listeners = [stack.enter_context(listening(each, plan.directory)) for each, plan in pairs]
        if config.launch == "compiled":
            compiled.run_together(plans, listeners)
        elif config.data is not None:
            offline_loop.run(plans[0], listeners[0])
        else:
            _LAUNCHERS[config.launch](plans[0], listeners[0])


def _result(plan: AnyPlan) -> Result:
    summary = plan.directory.read_summary()
    assert summary is not None
    if plan.config.progress:
        print(closing_lines(plan.config, summary, plan.directory.path))
    return Result(plan.directory.path, summary)
