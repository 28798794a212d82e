"""Settles and checks everything about a run before anything starts."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from qfleet.actors.blocks import transition_layout
from qfleet.agents.assemble import run_algorithm
from qfleet.agents.support import fit_support
from qfleet.envs.batched import BatchedEnv
from qfleet.envs.source import EnvSource
from qfleet.envs.spec import Spec
from qfleet.errors import InputError, notify
from qfleet.replay.embedded import EmbeddedTable
from qfleet.replay.reverb import ReverbTable
from qfleet.replay.table import Layout
from qfleet.runs.checkpoints import newest_checkpoint
from qfleet.runs.directory import RunDirectory
from qfleet.runs.policy_file import SavedPolicy
from qfleet.runs.saved_replay import usable_replay
from qfleet.settings import references
from qfleet.settings.config import Config
from qfleet.settings.files import config_text, stored_form
from qfleet.settings.layers import new_config
from qfleet.settings.presets import IMAGE_DEFAULTS


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that a role needs, wherever it runs."""

    config: Config
    config_toml: str
    source: EnvSource
    spec: Spec
    directory: RunDirectory
    is_resumed: bool = False
    has_new_task: bool = False
    checkpoint: Path | None = None
    saved_replay: Path | None = None
    started: float = dataclasses.field(default_factory=time.time)

    @property
    def layout(self) -> Layout:
        return transition_layout(self.spec, self.config.frame_stack)

    def make_envs(self, seed: int) -> BatchedEnv:
        count = self.config.envs_per_actor
        return self.source.make_batched(self.spec, count, self.config.vectorization, seed)


def plan_new(base: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> Plan:
    config = new_config(base, given)
    directory = RunDirectory.of_config(config)
    directory.require_unused()
    start = SavedPolicy.read(config.init_from) if config.init_from else None
    source = EnvSource(config.env, config.env_kwargs)
    spec, own_count = source.inspect()
    defaults = IMAGE_DEFAULTS if any(field.is_image for field in spec.fields) else {}
    inherited = start.settings if start else {}
    config = _with_count(new_config(base, given, defaults, inherited), own_count)
    if config.distributional and None in (config.v_min, config.v_max):
        with contextlib.closing(source.make_batched(spec, 1, "sync", config.seed)) as envs:
            v_min, v_max = fit_support(config, spec, envs)
        config = dataclasses.replace(config, v_min=v_min, v_max=v_max)
        notify(f"C51's support is {v_min:g} to {v_max:g}, from random play; see v_min and v_max.")
    _check(config, spec, start)
    if config.steps <= config.min_replay_size:
        notify(f"steps is within min_replay_size ({config.min_replay_size}): nothing is learned.")
    return Plan(config, config_text(config), source, spec, directory)


def plan_resumed(directory: RunDirectory, config: Config) -> Plan:
    checkpoint = newest_checkpoint(directory)
    source = EnvSource(config.env, config.env_kwargs)
    spec, own_count = source.inspect()
    config = _with_count(config, own_count)
    _check(config, spec, SavedPolicy(checkpoint) if checkpoint else None)
    plan = Plan(config, config_text(config), source, spec, directory, is_resumed=True)
    if checkpoint is None:
        notify("The run was stopped before its first checkpoint, so it starts from step 0.")
        return plan
    env_steps = checkpoint.about["counters"]["env_steps"]
    stored = directory.read_config()
    if config.steps < min(env_steps, stored["steps"]):
        raise InputError(
            f"The run has taken {env_steps} steps, more than steps={config.steps}. "
            "steps is the budget for the whole run, not for what is left of it."
        )
    notify(f"Resuming at step {env_steps:,} from {checkpoint.path.name}.")
    task = ("env", "env_kwargs", "eval_max_steps")
    return dataclasses.replace(
        plan,
        checkpoint=checkpoint.path,
        saved_replay=usable_replay(directory, config) if env_steps else None,
        has_new_task=any(stored_form(config)[name] != stored.get(name) for name in task),
    )


def _with_count(config: Config, own_count: int | None) -> Config:
    """A callable that returns a vector environment has chosen how many there are."""
    return dataclasses.replace(config, envs_per_actor=own_count or config.envs_per_actor)


def _check(config: Config, spec: Spec, start: SavedPolicy | None) -> None:
    if config.on_metrics:
        references.resolve(config.on_metrics, "on_metrics")
    algorithm = run_algorithm(config, spec)
    if start:
        start.require_spec(spec)
        start.params(algorithm)
    elif config.torso:
        algorithm.param_shapes()
    _check_memory(config, transition_layout(spec, config.frame_stack))


def _check_memory(config: Config, layout: Layout) -> None:
    table = ReverbTable if config.replay == "reverb" else EmbeddedTable
    per_item, memory = table.bytes_per_item(layout), psutil.virtual_memory().total
    if config.max_replay_size * per_item <= memory:
        return
    message = (
        f"A full table of {config.max_replay_size:,} transitions needs "
        f"{config.max_replay_size * per_item / 1e9:,.1f} GB, and this machine has "
        f"{memory / 1e9:.1f} GB. Lower max_replay_size to {int(0.7 * memory / per_item):,} or less."
    )
    if config.steps * per_item > memory:
        raise InputError(message)
    notify(f"{message} This run's budget is too small to fill it.")
