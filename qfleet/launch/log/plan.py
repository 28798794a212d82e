"""Reads the log, and settles and checks everything else, before anything starts."""

import dataclasses
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qfleet.agents.algorithm import Algorithm
from qfleet.agents.assemble import make_algorithm, make_layout, own_declarations, with_own_settings
from qfleet.agents.task import Task
from qfleet.config import references
from qfleet.config.files import config_text
from qfleet.config.idle import idle_settings
from qfleet.config.layers import chosen_by_user, file_settings, new_config, require_unchanged
from qfleet.config.logs import IS_TRAINED_ON
from qfleet.config.presets.offline import LogSize, sized_for
from qfleet.config.settings import Config
from qfleet.errors import InputError, notify
from qfleet.logs import checks, held_out
from qfleet.logs.formats import is_frame
from qfleet.logs.log import Log, describe
from qfleet.logs.sources import load_log_for, load_new_log
from qfleet.runs.checkpoints import newest_checkpoint
from qfleet.runs.checks import check_learner_sizes
from qfleet.runs.counters import Counters
from qfleet.runs.directory import RunDirectory
from qfleet.runs.policy_file import SavedPolicy


@dataclasses.dataclass(frozen=True)
class OfflinePlan:
    config: Config
    directory: RunDirectory
    log: Log
    training: np.ndarray  # The episodes that are not held out.
    task: Task | None  # With an environment, in which the policy is judged.
    inherited: tuple[Path, ...] = ()  # Records of what the policy in init_from was trained on.
    is_resumed: bool = False
    checkpoint: Path | None = None
    started: float = dataclasses.field(default_factory=time.time)

    @property
    def config_toml(self) -> str:
        return config_text(self.config)

    @property
    def algorithm(self) -> Algorithm:
        return make_algorithm(self.config, self.log.spec)

    def keep_inputs(self) -> None:
        """Stores any frame, and which episodes are trained on, so that a resume needs no more.

        This comes before the config is stored: a write that fails then leaves no run behind.
        """
        directory = self.directory
        has_begun = directory.config.exists()
        with directory.held():
            if is_frame(self.config.data) and not (has_begun and directory.data.exists()):
                from qfleet.logs.tables import write_frame

                write_frame(self.config.data, directory.data, self.log.unused_columns)
            held_out.note_training(directory, self.log, self.training, self.inherited)


def plan_new(base: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> OfflinePlan:
    config = new_config(base, given)
    directory = RunDirectory.of_config(config)
    directory.require_unused()
    start = SavedPolicy.read(config.init_from) if config.init_from else None
    config = with_own_settings(new_config(base, given, None, start and start.network_settings))
    log, task = _read(config, start)
    checks.require_usable_ends(log, config.columns)
    if config.memory == "none" and config.frame_stack == 1:
        checks.require_rewards_beside_actions(log, config.columns)
    elif not log.is_whole.any():
        raise InputError(
            "The log's rows do not follow on, so they show nothing to remember. Leave out memory "
            "and frame_stack, or name the episode and the step by --columns."
        )
    chosen = chosen_by_user(base, given)
    if config.progress:
        notify(*describe(log).split("\n", 1))
    for name, reason in idle_settings(config, log.spec.has_images, True).items():
        if chosen.get(name) is not None:
            notify(f"{name} has no effect {reason}.")
    size = LogSize(int(log.transitions.sum()), len(log), log.is_tabular)
    named = {*chosen, *file_settings(base, config.agent)}
    config = dataclasses.replace(config, **sized_for(size, log.spec.fields, config, named))
    return _checked(config, directory, log, None, task, start)


def plan_resumed(directory: RunDirectory, config: Config) -> OfflinePlan:
    checkpoint, config = newest_checkpoint(directory), with_own_settings(config)
    stored = directory.read_config()
    require_unchanged(own_declarations(config.agent), stored, config.own)
    if (stored["env"] is None) != (config.env is None):
        raise InputError("A resume cannot add or remove env. Start a new run with init_from.")
    is_kept = isinstance(config.data, str) and config.data == references.GIVEN_IN_PYTHON
    source = str(directory.data) if is_kept and directory.data.exists() else config.data
    saved = SavedPolicy(checkpoint) if checkpoint else None
    saved = saved or (SavedPolicy.read(config.init_from) if config.init_from else None)
    log, task = _read(dataclasses.replace(config, data=source), saved, is_resumed=True)
    training = held_out.resumed_training_episodes(directory, log)
    steps = Counters.of(checkpoint).env_steps if checkpoint else 0
    if config.steps < min(steps, stored["steps"]):
        raise InputError(f"The run has made {steps} updates, more than steps={config.steps}.")
    notify(f"Resuming at step {steps:,}.")
    plan = _checked(config, directory, log, training, task, saved)
    return dataclasses.replace(plan, is_resumed=True, checkpoint=checkpoint and checkpoint.path)


def _read(
    config: Config, start: SavedPolicy | None, is_resumed: bool = False
) -> tuple[Log, Task | None]:
    task = Task.of(config) if config.env is not None else None
    if not start:
        return load_new_log(config, task.spec if task else None), task
    if task:
        start = start.playing_in(task.spec)
    layout = config.table_layout | {IS_TRAINED_ON: is_resumed}
    return load_log_for(start.spec, config.data, layout), task


def _checked(
    config: Config,
    directory: RunDirectory,
    log: Log,
    training: np.ndarray | None,
    task: Task | None,
    start: SavedPolicy | None,
) -> OfflinePlan:
    """`training` is given if the run has begun."""
    inherited = []
    if training is None:
        if config.init_from:
            inherited = held_out.records_in(held_out.run_of(config.init_from))
        training = held_out.training_episodes(log, inherited)
    if not log.transitions[training].any():
        raise InputError("No step that is left for training shows where it led. Give a longer log.")
    if config.on_metrics:
        references.resolve(config.on_metrics, "on_metrics")
    config = dataclasses.replace(config, data=_lasting(config.data))
    if task:
        settled = {name: getattr(task.config, name) for name in ("envs_per_actor", "action_mask")}
        task = dataclasses.replace(
            task, config=dataclasses.replace(config, **settled), spec=log.spec
        )
    algorithm = make_algorithm(config, log.spec)
    check_learner_sizes(config, log.spec, make_layout(algorithm))
    if algorithm.extras_shape:
        raise InputError("This agent learns from extras that its `act` gives, and a log has none.")
    if start:
        start.params(algorithm)
    return OfflinePlan(config, directory, log, training, task, tuple(inherited))


def _lasting(data: Any) -> Any:
    """A name for it that holds in any working directory."""
    if isinstance(data, str):
        return str(path.absolute()) if (path := Path(data).expanduser()).exists() else data
    storage = None if is_frame(data) else getattr(data, "storage", None)  # Minari's.
    is_whole = storage and len(data) == storage.total_episodes
    return str(Path(storage.data_path).parent.absolute()) if storage and is_whole else data
