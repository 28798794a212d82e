"""Starts and resumes runs: plans them, reserves their directories, and calls their engine."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from qfleet.config import trust
from qfleet.config.layers import Base, Layers, resumed_config
from qfleet.config.settings import Config
from qfleet.config.stored import stored_form
from qfleet.envs.make import borrow_vector
from qfleet.errors import (
    InputError,
    concealing_errors,
    display_name,
    notify,
    spell_command,
    spell_setting,
)
from qfleet.launch.engine import config_on_repeat, engine_for, tables_on_resume
from qfleet.launch.planner import plan_from, plan_resumed
from qfleet.policy.evaluation import unstored_objects
from qfleet.reporting.progress import closing_lines, listening
from qfleet.result import Result
from qfleet.runs.directory import RunDirectory, has_higher_goal, why_finished
from qfleet.runs.false_start import clear_false_start, is_false_start, mark_if_false_start
from qfleet.runs.plans import Plan
from qfleet.system import interrupts
from qfleet.system.backends import cpu_only, start_without_async_dispatch
from qfleet.system.output import outliving_readers


def train(preset: Base = None, **settings: Any) -> Result:
    """Trains one run to its budget."""
    return train_all(preset, settings)[0]


def train_all(
    preset: Base, settings: Mapping[str, Any], seeds: Iterable[int] = (), resume: bool = False
) -> list[Result]:
    """Trains a run, or each seed in `run_dir/seed-N`: all at once if the engine can, or in turn.

    With `resume`, those that have begun go on.
    """
    runs = _settings_of_runs(preset, borrow_vector(dict(settings)), seeds, resume)
    begun = {x: own for x, own in runs.items() if resume and _has_begun(RunDirectory(x))}
    results = _resume(
        [RunDirectory(path) for path in begun],
        lambda directory: config_on_repeat(directory, preset, begun[directory.path]),
    )
    if new := [Layers.of(preset, own) for path, own in runs.items() if path not in begun]:
        results += _train_new(new)
    return (
        sorted(results, key=lambda result: list(runs).index(result.run_dir)) if begun else results
    )


def _settings_of_runs(
    preset: Base, settings: Mapping[str, Any], seeds: Iterable[int], resume: bool
) -> dict[Path, dict[str, Any]]:
    """The settings of each run, by its directory."""
    config = Layers.of(preset, settings).provisional
    if resume and not config.run_dir:
        raise InputError(
            f"{spell_setting('resume', True)} needs {spell_setting('run_dir')}, to find the run."
        )
    folder = RunDirectory.of_config(config).path
    places = {folder / f"seed-{seed}": seed for seed in seeds}
    runs = {path: {**settings, "seed": seed, "run_dir": path} for path, seed in places.items()}
    return runs or {folder: dict(settings)}


def resolved_config(
    preset: Base, settings: Mapping[str, Any], seeds: Iterable[int] = (), resume: bool = False
) -> Config:
    """The settings of the first run. It reads the environment or log, and writes nothing."""
    runs = _settings_of_runs(preset, borrow_vector(dict(settings)), seeds, resume)
    path, own = next(iter(runs.items()))
    if resume and _has_begun(RunDirectory(path)):
        return config_on_repeat(RunDirectory(path), preset, own)
    start_without_async_dispatch()
    with concealing_errors(), cpu_only():
        return plan_from(Layers.of(preset, own)).config


def resume(run_dir: str | os.PathLike[str], **settings: Any) -> Result:
    """Goes on from a run's last checkpoint, to its budget or to a larger `steps`."""
    return resume_all([RunDirectory(run_dir)], borrow_vector(settings))[0]


def resume_all(directories: Sequence[RunDirectory], settings: Mapping[str, Any]) -> list[Result]:
    """Resumes several runs, together if the engine can. Finished ones are listed first."""

    def config_of(directory: RunDirectory) -> Config:
        stored = directory.agreed_config(settings)
        return resumed_config(stored, settings, tables=tables_on_resume(stored, settings))

    return _resume(directories, config_of)


def _has_begun(directory: RunDirectory) -> bool:
    return directory.config.exists() and not is_false_start(directory)


def _resume(
    directories: Sequence[RunDirectory], config_of: Callable[[RunDirectory], Config]
) -> list[Result]:
    with contextlib.ExitStack() as stack:
        for directory in directories:
            directory.read_config()  # Refuses a folder that holds no run, before it is touched.
            stack.enter_context(directory.reserved())
        results, unfinished = [], []
        for directory in directories:
            config = config_of(directory)
            summary = directory.finished_summary(config.steps)
            if summary and not _can_go_on(summary, config, directory.read_config()):
                notify(why_finished(summary, config))
                results.append(Result(directory.path, summary, config))
            else:
                _require_engine(config)
                unfinished.append((directory, config))
        if unfinished:
            first = unfinished[0][1]
            results += _train(first, lambda: [plan_resumed(*run) for run in unfinished])
        return results


def _can_go_on(summary: dict[str, Any], config: Config, stored: Mapping[str, Any]) -> bool:
    """Whether a run that stopped before its budget has lost its reason to."""
    if summary.get("stopped_by") == "max_simulator_steps":
        return config.max_simulator_steps != stored["max_simulator_steps"]
    return summary.get("stopped_by") == "on_metrics" or has_higher_goal(summary, config)


def _require_engine(config: Config) -> None:
    engine = engine_for(config)
    engine.check_settings(config)
    engine.require_installed(config)


def _train_new(runs: Sequence[Layers]) -> list[Result]:
    _require_engine(runs[0].provisional)
    for layers in runs:  # Before planning, which may take long. It is checked again once reserved.
        directory = RunDirectory.of_config(layers.provisional)
        if not is_false_start(directory):
            directory.require_unused()
    return _train(runs[0].provisional, lambda: [plan_from(layers) for layers in runs])


def _train(config: Config, make_plans: Callable[[], list[Plan]]) -> list[Result]:
    """`config` is the first run's, as far as it is known before planning."""
    started = time.time()
    with (
        outliving_readers(),
        concealing_errors(),
        interrupts.held(),
        engine_for(config).devices(config),
        contextlib.ExitStack() as reservations,
    ):
        with interrupts.allowed():
            plans = [engine_for(plan.config).prepare(plan) for plan in make_plans()]
        for plan in plans:
            if not plan.is_resumed:  # A new run's plan rests on nothing in its directory.
                reservations.enter_context(plan.directory.reserved())
                clear_false_start(plan.directory)
                plan.directory.require_unused()
            trust.remember(stored_form(plan.config))  # The learner may be on another machine.
        if len(plans) > 1 and config.max_simulator_steps:
            notify(f"max_simulator_steps holds for each of the {len(plans)} seeds apart.")
        first, *waiting = engine_for(config).groups(plans)
        groups = [first]
        for group in waiting:
            groups.append([_queued(plan) for plan in group])
        results: list[Result] = []
        try:
            for group in groups:
                _run([dataclasses.replace(plan, started=started) for plan in group])
                results += map(_result, group)
                started = time.time()
        except KeyboardInterrupt:
            if plans[0].directory.config.exists():
                notify(f"Interrupted. Go on with: {_resuming_call(plans)}")
            raise
        except Exception:
            for plan in plans:
                if not plan.is_resumed:
                    mark_if_false_start(plan.directory)
            raise
    return results


def _resuming_call(plans: Sequence[Plan]) -> str:
    """It gives again whatever only the caller holds, such as a class from a notebook."""
    objects = unstored_objects(plans[0].config)
    named = {name: x if callable(x) else ... for name, x in objects.items()}
    return spell_command("resume", _folder_of(plans), **named)


def _queued(plan: Plan) -> Plan:
    """Stores the config of a run that waits its turn, so that a resume does not miss it."""
    if not plan.is_resumed:
        with plan.claimed():
            pass
    return dataclasses.replace(plan, is_resumed=True)


def _run(plans: Sequence[Plan]) -> None:
    """Trains runs that go on at once."""
    config = plans[0].config
    if config.progress:
        agent = display_name(config.agent)
        notify(f"Training {agent} for {config.steps:,} steps in {_folder_of(plans)}")
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(listening(config, plans[0].directory))]
        for plan in plans[1:]:  # The first seed's progress stands for all.
            quiet = dataclasses.replace(plan.config, progress=False)
            listeners.append(stack.enter_context(listening(quiet, plan.directory)))
        engine_for(config).run(plans, listeners)


def _folder_of(plans: Sequence[Plan]) -> Path:
    """A lone run's directory, or the one that holds several seeds."""
    path = plans[0].directory.path
    return path.parent if len(plans) > 1 else path


def _result(plan: Plan) -> Result:
    summary = plan.directory.read_summary()
    assert summary is not None
    if plan.config.progress:
        print(closing_lines(plan.config, summary, plan.directory.path))
    return Result(plan.directory.path, summary, plan.config)
