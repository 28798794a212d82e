"""Settles and checks everything about a run before anything starts."""

import dataclasses
import os
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qfleet.agents.algorithm import Algorithm
from qfleet.agents.assemble import own_declarations, with_own_settings
from qfleet.agents.registry import AGENTS, OFFLINE, SETTINGS, takers_of
from qfleet.agents.task import Task
from qfleet.config import references
from qfleet.config.declare import checked, defaults
from qfleet.config.files import config_text
from qfleet.config.games import is_atari
from qfleet.config.idle import idle_settings
from qfleet.config.layers import chosen_by_user, new_config, require_unchanged
from qfleet.config.presets.untuned import pace_for
from qfleet.config.settings import TORSOS, Config
from qfleet.config.stored import stored_form
from qfleet.errors import InputError, notify
from qfleet.launch.compiled.replay import steps_per_item
from qfleet.learners.update import LearnerState
from qfleet.logs.episodes import Episode
from qfleet.logs.sources import load_demonstrations
from qfleet.replay.capacity import check_memory
from qfleet.runs.checkpoints import newest_checkpoint
from qfleet.runs.checks import check_environment, check_self_play, check_sizes
from qfleet.runs.counters import Counters
from qfleet.runs.directory import RunDirectory
from qfleet.runs.policy_file import SavedPolicy
from qfleet.runs.saved_replay import saved_shards, shard_config, shard_folder, usable_replay
from qfleet.runs.task_identity import resumed_id, run_id_of, task_settings
from qfleet.system.tensors import TensorFile, read_tensors


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that the learner needs, wherever it runs."""

    task: Task
    config_toml: str
    directory: RunDirectory
    demonstrations: tuple[Episode, ...] = ()
    is_resumed: bool = False
    is_restart: bool = False  # The supervisor has started this learner in another's place.
    checkpoint: Path | None = None
    saved_replay: Path | None = None
    shards: int = 1  # Reverb servers. Each finds what it saved by itself.
    run_id: str = dataclasses.field(kw_only=True)  # See `run_id_of`.
    started: float = dataclasses.field(default_factory=time.time)

    @property
    def config(self) -> Config:
        return self.task.config

    @property
    def pretraining_steps(self) -> int:
        return self.config.own.get("pretraining_steps", 0) if self.demonstrations else 0

    def starting_point(self, fresh: LearnerState) -> tuple[LearnerState, Counters]:
        return starting_point(self.config, self.task.algorithm, self.checkpoint, fresh)

    def after_crash(self) -> "Plan":
        """The plan of a learner that takes over from one that died."""
        plan = dataclasses.replace(self, is_restart=True)
        if not self.directory.config.exists():
            return plan
        plan = dataclasses.replace(plan, is_resumed=True, saved_replay=None, started=time.time())
        return _from_checkpoint(plan, newest_checkpoint(self.directory))

    def with_saved_replay(self) -> "Plan":
        return self.with_table(is_here=False)

    def with_table(self, is_here: bool = True) -> "Plan":
        """Finds what the table was saved as and, if it will be here, checks that it fits."""
        if is_here:
            check_sizes(self.task)
            check_memory(self.config, self.task.layout)
        if self.task.layout.is_rollout or not (self.checkpoint and self.directory.has_metrics()):
            return self
        root = self.directory.checkpoints
        if (shards := saved_shards(root)) == 1:
            saved = usable_replay(root, self.config, self.run_id)
            return dataclasses.replace(self, saved_replay=saved)
        if self.config.launch != "launchpad":
            notify(f"Only launch=launchpad reopens replay's {shards} shards. The table refills.")
            return self
        for index in range(shards):
            usable_replay(
                shard_folder(root, index, shards),
                shard_config(self.config, shards),
                self.run_id,
                say=lambda text, index=index: notify(f"Shard {index}: {text}"),  # type: ignore[misc]
            )
        return dataclasses.replace(self, shards=shards)


def starting_point(
    config: Config, algorithm: Algorithm, checkpoint: Path | None, fresh: LearnerState
) -> tuple[LearnerState, Counters]:
    if checkpoint:
        counters = Counters.of(file := read_tensors(checkpoint))
        counters.incarnation += 1
        return file.as_nest(fresh), counters
    if config.init_from:
        params = fresh.params | SavedPolicy.read(config.init_from).params(algorithm)
        fresh = fresh._replace(params=params, target_params=fresh.target_params and params)
    return fresh, Counters()


def plan_new(base: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> Plan:
    config = new_config(base, given)
    directory = RunDirectory.of_config(config)
    directory.require_unused()
    start = SavedPolicy.read(config.init_from) if config.init_from else None
    if config.agent in OFFLINE and not start:
        raise InputError(f"{config.agent} learns from a log. Name one by --data, or choose dqn.")
    inherited = start.network_settings if start else {}
    task = _new_task(base, given, inherited)
    task = _as_read_by(start, task)
    config, source, spec = task.config, task.source, task.spec
    chosen = chosen_by_user(base, given)
    _warn_of_idle_settings(chosen, task)
    check_environment(task, chosen)
    if config.torso in TORSOS and not (spec.has_images or "torso" in chosen):  # A preset's.
        config = dataclasses.replace(config, torso=None)
    _check(task := Task(config, source, spec), start)
    demonstrations: tuple[Episode, ...] = ()
    if (shown := config.own.get("demonstrations")) is not None:
        demonstrations = load_demonstrations(shown, spec, config.table_layout)
        # Every actor is sent the config, and none needs the arrays.
        config.own["demonstrations"] = stored_form(config)["demonstrations"]
    elif config.agent in takers_of("demonstrations"):
        notify(f"No demonstrations were given, so {config.agent} learns from its own play alone.")
    if not (demonstrations or task.layout.is_rollout):
        _warn_of_a_short_budget(task)
    run_id = run_id_of(secrets.token_hex(8), config)
    return Plan(task, config_text(config), directory, demonstrations, run_id=run_id)


def _new_task(base: Any, given: Mapping[str, Any], inherited: Mapping[str, Any]) -> Task:
    """Some defaults say how to read the environment, and others follow from what it shows."""
    task = Task.of(new_config(base, given, (), inherited))
    config = with_own_settings(
        new_config(base, given, task.spec.fields, inherited, bool(task.spec.players))
    )
    settled = {name: getattr(task.config, name) for name in ("envs_per_actor", "action_mask")}
    return dataclasses.replace(task, config=dataclasses.replace(config, **settled))


def plan_resumed(directory: RunDirectory, config: Config) -> Plan:
    checkpoint = newest_checkpoint(directory)
    task = Task.of(config)
    config, stored, declared = task.config, directory.read_config(), own_declarations(config.agent)
    require_unchanged(declared, stored, config.own)
    saved = SavedPolicy(checkpoint) if checkpoint else None
    _check(task := _as_read_by(saved, task), saved)
    env_steps = Counters.of(checkpoint).env_steps if checkpoint else 0
    if config.steps < min(env_steps, stored["steps"]):
        raise InputError(
            f"The run has taken {env_steps} steps, more than steps={config.steps}. "
            "steps is the budget for the whole run, not for what is left of it."
        )
    now, before = stored_form(config), defaults(SETTINGS | declared) | stored
    before |= checked(declared, {name: before[name] for name in declared})
    _warn_of_idle_settings({name: x for name, x in now.items() if x != before[name]}, task)
    _warn_of_a_short_runs_pace(config, before["steps"])
    stored_id = Counters.of(checkpoint).run_id if checkpoint else secrets.token_hex(8)
    run_id = resumed_id(stored_id, config, task_settings(now) != task_settings(before))
    kept = directory.demonstrations
    shown = str(kept) if kept.exists() else config.own.get("demonstrations")
    plan = Plan(
        task,
        config_text(config),
        directory,
        load_demonstrations(shown, task.spec, config.table_layout) if shown else (),
        is_resumed=True,
        run_id=run_id,
    )
    return _from_checkpoint(plan, checkpoint)


def _as_read_by(policy: SavedPolicy | None, task: Task) -> Task:
    return task.reading_as(policy.playing_in(task.spec).spec) if policy else task


def _warn_of_a_short_budget(task: Task) -> None:
    config, length = task.config, task.layout.length
    if config.steps <= config.min_replay_size:
        notify(f"steps is within min_replay_size ({config.min_replay_size}): nothing is learned.")
    elif length > 1 and config.steps < (needed := config.actors * config.envs_per_actor * length):
        notify(
            f"The first sequences take {needed:,} steps, so nothing is learned. Lower "
            f"sequence_length ({config.sequence_length}) or envs_per_actor, or raise steps."
        )


def _warn_of_a_short_runs_pace(config: Config, stored_steps: int) -> None:
    old, new = (pace_for(steps, config.max_replay_size) for steps in (stored_steps, config.steps))
    names = ("samples_per_insert", "target_update_period")
    kept = [f"{n}={new[n]:g}" for n in names if getattr(config, n) == old[n] != new[n]]
    if kept and config.steps >= 2 * stored_steps:
        notify(f"The run keeps a short run's pace. For this budget, {' and '.join(kept)} is usual.")


def _from_checkpoint(plan: Plan, checkpoint: TensorFile | None) -> Plan:
    if checkpoint is None:
        notify("The run was stopped before its first checkpoint, so it starts from step 0.")
        return plan
    counters = Counters.of(checkpoint)
    notify(f"Resuming at step {counters.env_steps:,} from {checkpoint.path.name}.")
    return dataclasses.replace(plan, checkpoint=checkpoint.path)


def _warn_of_idle_settings(chosen: Mapping[str, Any], task: Task) -> None:
    config, spec = task.config, task.spec
    for name, reason in idle_settings(config, spec.has_images, bool(spec.actions.ends)).items():
        if chosen.get(name) is not None:
            notify(f"{name} has no effect {reason}.")
    if str(config.env).startswith("ale_py:") and not is_atari(config.env):
        notify(f"{config.env} gives raw frames. Only ALE/...-v5 ids get Atari's protocol.")


def _check(task: Task, start: SavedPolicy | None) -> None:
    config, algorithm = task.config, task.algorithm
    check_self_play(task)
    if config.on_metrics:
        references.resolve(config.on_metrics, "on_metrics")
    if len(config.discounts) > config.actors * config.envs_per_actor:
        raise InputError(
            f"{len(config.discounts)} discounts need as many environments. Raise envs_per_actor."
        )
    if config.launch == "compiled" and not task.source.is_jax:
        raise InputError(
            "launch=compiled needs an environment written in JAX: one of gymnax, pgx or "
            "Jumanji, by its id or by module:callable. For this one, use launch=local."
        )
    if config.launch == "compiled" and task.spec.actions.parts:
        raise InputError("launch=compiled cannot have a nest of actions. Use launch=local.")
    if config.launch == "compiled" and not task.layout.is_rollout:
        steps = config.block_steps + steps_per_item(config, task.layout) + task.layout.period - 1
        if config.max_replay_size < (least := config.envs_per_actor * steps):
            raise InputError(
                f"launch=compiled cannot have a max_replay_size below {least:,}: each environment "
                "needs room for a block and an item. Or use launch=local."
            )
    if config.torso in TORSOS and not task.spec.has_images:
        raise InputError(
            f"The {config.torso} torso is for images, and there are none. Leave it out."
        )
    if start:
        start.params(algorithm)
    elif config.torso or config.agent not in AGENTS:
        algorithm.param_shapes()
