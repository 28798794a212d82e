"""The planner, which settles and checks everything about a run before anything starts.

It is the same for every engine. What differs is the `Reader`: of an environment, or of a log.
"""

import abc
import dataclasses
import functools
import secrets
from collections.abc import Mapping
from typing import Any, ClassVar, Generic

from qfleet.actors.watchdog import call_watched
from qfleet.agents.assemble import own_declarations, with_own_settings
from qfleet.agents.registry import AGENTS, OFFLINE, obstacle_to_rule, takers_of
from qfleet.config import references
from qfleet.config.config_file import config_text
from qfleet.config.declare import checked, defaults
from qfleet.config.idle import report_idle
from qfleet.config.layers import Base, Layers, require_unchanged
from qfleet.config.resolve import Facts, dense_defaults, pace_for, resolve
from qfleet.config.settings import TORSOS, Config, is_atari
from qfleet.config.stored import stored_form
from qfleet.envs.games import NoTeam
from qfleet.envs.metering import recorded_steps
from qfleet.envs.spec import Spec
from qfleet.envs.survey import take_survey
from qfleet.errors import InputError, notify, spell_setting
from qfleet.launch.engine import LEAST_BESIDE_TRAINING, Engine, PlanType, engine_for
from qfleet.logs.episodes import Episode
from qfleet.logs.reading import read_demonstrations
from qfleet.logs.table_layout import TableLayout
from qfleet.replay.table import ItemKind
from qfleet.runs.checkpoints import Counters, newest_checkpoint
from qfleet.runs.checks import check_environment, check_self_play
from qfleet.runs.directory import RunDirectory
from qfleet.runs.plans import EnvPlan, Plan
from qfleet.runs.policy_file import SavedPolicy
from qfleet.runs.task import Task
from qfleet.runs.task_identity import resumed_id, run_id_of, task_settings


class Reader(abc.ABC, Generic[PlanType]):
    """What a run learns from, once it has been read: an environment or a log."""

    step_name: ClassVar[str]  # What the budget counts, in the plural.
    facts: Facts  # What the automatic settings depend on.
    simulator_steps = 0  # Those that reading and planning have taken.

    @abc.abstractmethod
    def __init__(
        self, config: Config, start: SavedPolicy | None, resumed: RunDirectory | None = None
    ) -> None:
        """Reads as the policy that training starts from did, if there is one."""

    @abc.abstractmethod
    def plan_new(
        self, config: Config, directory: RunDirectory, given: Mapping[str, Any]
    ) -> PlanType:
        """The plan of a new run. `config` is resolved, and `given` are the user's own settings."""

    @abc.abstractmethod
    def plan_resumed(
        self, config: Config, directory: RunDirectory, stored: Mapping[str, Any], run_id: str
    ) -> PlanType:
        """The plan of a run that had the `stored` settings, and whose checkpoint has this id."""


def plan_new(base: Base, settings: Mapping[str, Any]) -> Plan:
    """The plan of a new run from a preset or a file, whose directory must be free."""
    layers = Layers.of(base, settings)
    RunDirectory.of_config(layers.provisional).require_unused()
    return plan_from(layers)


def plan_from(layers: Layers) -> Plan:
    """The plan of a new run. It reads the environment or the log, and writes nothing."""
    try:
        return _plan_from(layers, spent=0)
    except NoTeam as refusal:
        if "own_rewards" in layers.given or layers.provisional.init_from:
            raise
        notify(
            "These agents are no team, so each learns for its own rewards. The score is still "
            "the mean of their returns, which does not show who wins."
        )
        flags = {**layers.flags, "own_rewards": True}
        return _plan_from(dataclasses.replace(layers, flags=flags), refusal.steps)


def _plan_from(layers: Layers, spent: int) -> Plan:
    config = layers.provisional
    engine = engine_for(config)
    engine.check_settings(config)
    directory = RunDirectory.of_config(config)
    start = SavedPolicy.read(config.init_from) if config.init_from else None
    inherited = start.network_settings if start else {}
    if start:  # Its settings may say how to read observations.
        config = resolve(layers, Facts(inherited=inherited, tables=engine.tables))
    reader = engine.reader()(with_own_settings(config), start)
    reader.simulator_steps += spent
    facts = dataclasses.replace(reader.facts, inherited=inherited, tables=engine.tables)
    config = with_own_settings(resolve(layers, facts))
    _check_settings(engine, config)
    report_idle(config, facts)
    if config.rule and not (config.start_from_rule or "start_from_rule" in layers.given):
        why = obstacle_to_rule(config.flat()) or "when it starts from init_from"
        notify(f"A run does not learn from its rule {why}. It is only compared with it.")
    plan = reader.plan_new(config, directory, layers.given)
    _check_plan(engine, plan, start)
    return dataclasses.replace(plan, counters=Counters(simulator_steps=reader.simulator_steps))


def plan_resumed(directory: RunDirectory, config: Config) -> Plan:
    """The plan of a stored run that goes on under `config`. It writes nothing."""
    engine = engine_for(config)
    checkpoint = newest_checkpoint(directory)
    counters = Counters.of(checkpoint) if checkpoint else Counters(run_id=secrets.token_hex(8))
    config = with_own_settings(config)
    _check_settings(engine, config)
    declared = own_declarations(config.agent)
    stored = defaults(declared) | directory.read_config()
    require_unchanged(declared, stored, config.own)
    stored |= checked(declared, {name: stored[name] for name in declared})
    if config.steps < min(counters.env_steps, stored["steps"]):
        raise InputError(
            f"The run has taken {counters.env_steps} {engine.reader().step_name}, more than "
            f"steps={config.steps}. steps is the budget for the whole run, not for what is left."
        )
    spent = max(counters.simulator_steps, recorded_steps(directory.step_record))
    if config.data is None:  # An older checkpoint has no other count.
        spent = max(spent, counters.env_steps)
    _require_steps_left(config, spent, counters.env_steps, stored["steps"])
    start = None
    if checkpoint:
        start = SavedPolicy(checkpoint)
    elif config.init_from:
        start = SavedPolicy.read(config.init_from)
    reader = engine.reader()(config, start, resumed=directory)
    config = dataclasses.replace(config, **reader.facts.settled)
    changed = [name for name, x in stored_form(config).items() if x != stored.get(name)]
    report_idle(config, reader.facts, changed)
    plan = reader.plan_resumed(config, directory, stored, counters.run_id)
    _check_plan(engine, plan, start)
    spent += reader.simulator_steps
    plan = dataclasses.replace(plan, counters=Counters(simulator_steps=spent))
    counters = dataclasses.replace(counters, simulator_steps=spent)
    return plan.resuming_from(checkpoint.path if checkpoint else None, counters)


def _require_steps_left(config: Config, spent: int, env_steps: int, stored_steps: int) -> None:
    """Refuses a resume that asks for more than its cap has left.

    One that only goes on is let through, even if faults have cost it steps: it will end sooner.
    """
    cap, needed = config.max_simulator_steps, spent
    if config.steps > stored_steps:
        needed += LEAST_BESIDE_TRAINING + (config.steps - env_steps if config.data is None else 0)
    if cap and config.env is not None and needed > cap:
        raise InputError(
            f"The run has taken {spent:,} simulator steps, and max_simulator_steps={cap} is for "
            f"the whole run. To go on to steps={config.steps}, raise it above {needed}."
        )


def facts_of(spec: Spec) -> Facts:
    """What the automatic settings need to know of observations and actions."""
    return Facts(
        image_size=max((field.size for field in spec.fields if field.is_image), default=0),
        is_self_play=bool(spec.players),
        observation_size=sum(field.size for field in spec.fields),
        has_box=bool(spec.actions.ends),
        has_lists=bool(spec.lists),
        is_simulation=spec.has_events and not spec.deciders,
    )


def _check_settings(engine: Engine[Any], config: Config) -> None:
    engine.check_settings(config)
    if config.replay not in engine.tables:
        raise InputError(
            f"launch={config.launch} cannot use replay={config.replay}. "
            f"Use replay={' or '.join(engine.tables)}, or leave it out."
        )
    if config.on_metrics:
        references.resolve(config.on_metrics, "on_metrics")


def _check_plan(engine: Engine[Any], plan: Plan, start: SavedPolicy | None) -> None:
    config = plan.config
    engine.check_plan(plan)
    if config.torso in TORSOS and not plan.spec.has_images:
        raise InputError(
            f"The {config.torso} torso is for images, and there are none. Leave it out."
        )
    # Either call traces the network, and so refuses one of the wrong shape.
    if start and config.start_from_rule and not start.settings["start_from_rule"]:
        raise InputError("A run starts from init_from or from a rule. Leave out start_from_rule.")
    if start:
        start.params(plan.algorithm)
    elif config.torso or config.agent not in AGENTS:
        plan.algorithm.param_shapes()


class EnvReader(Reader[EnvPlan]):
    """Reads one copy of an environment."""

    step_name = "steps"

    def __init__(
        self, config: Config, start: SavedPolicy | None, resumed: RunDirectory | None = None
    ) -> None:
        if config.agent in OFFLINE and start is None and resumed is None:
            raise InputError(
                f"{config.agent} learns from a log. Name one by {spell_setting('data')}, or "
                "choose dqn."
            )
        task = Task.of(config, may_step=start is None)
        assert task.inspection
        self.simulator_steps = task.inspection.steps
        self.facts = dataclasses.replace(facts_of(task.spec), settled=settled_by(task))
        if start:
            task = task.with_fields_of(start.adapted_to(task.spec).spec)
        self._task = task
        if resumed is None and _wants_survey(config, task.spec):
            look = functools.partial(take_survey, task.source, task.spec, config)
            survey, steps = call_watched(config.step_timeout, look)
            self.facts = dataclasses.replace(self.facts, survey=survey)
            self.simulator_steps += steps

    def plan_new(
        self, config: Config, directory: RunDirectory, given: Mapping[str, Any]
    ) -> EnvPlan:
        if str(config.env).startswith("ale_py:") and not is_atari(config.env):
            notify(f"{config.env} gives raw frames. Only ALE/...-v5 ids get Atari's protocol.")
        task = dataclasses.replace(self._task, config=config)
        take_turns = engine_for(config).actors_take_turns
        self.simulator_steps += task.check_measures()
        self.simulator_steps = check_environment(task, given, take_turns, self.simulator_steps)
        _check_task(task)
        demonstrations = _demonstrations(config.own.get("demonstrations"), task)
        if demonstrations:  # Every actor is sent the config, and none needs the arrays.
            named = {"demonstrations": stored_form(config)["demonstrations"]}
            config = dataclasses.replace(config, own=config.own | named)
        elif config.agent in takers_of("demonstrations"):
            notify(
                f"No demonstrations were given, so {config.agent} learns from its own play alone."
            )
        if not demonstrations and task.layout.kind is not ItemKind.ROLLOUT:
            _warn_of_a_short_budget(task)
        return EnvPlan(
            task=dataclasses.replace(task, config=config, inspection=None),
            directory=directory,
            config_toml=config_text(config),
            demonstrations=demonstrations,
            run_id=run_id_of(secrets.token_hex(8), config),
        )

    def plan_resumed(
        self, config: Config, directory: RunDirectory, stored: Mapping[str, Any], run_id: str
    ) -> EnvPlan:
        task = dataclasses.replace(self._task, config=config, inspection=None)
        _check_task(task)
        if config.measures != tuple(stored["measures"]):
            self.simulator_steps += task.check_measures()
        _warn_of_a_short_runs_pace(config, stored["steps"])
        source = config.own.get("demonstrations")
        if directory.demonstrations.exists():
            source = str(directory.demonstrations)
        has_new_settings = task_settings(stored_form(config)) != task_settings(stored)
        return EnvPlan(
            task=task,
            directory=directory,
            config_toml=config_text(config),
            demonstrations=_demonstrations(source, task),
            run_id=resumed_id(run_id, config, has_new_settings),
        )


def _wants_survey(config: Config, spec: Spec) -> bool:
    """Whether any setting may rest on one. A preset has its own values, and so has self-play."""
    has_preset = any(origin.layer == "preset" for origin in config.origins.values())
    return not spec.players and (not has_preset or config.origin("discount").layer == "declared")


def settled_by(task: Task) -> dict[str, Any]:
    """The settings that reading the environment has decided."""
    assert task.inspection
    return dict(task.inspection.settled)


def _check_task(task: Task) -> None:
    config = task.config
    check_self_play(task)
    if len(config.discounts) > config.actors * config.envs_per_actor:
        raise InputError(
            f"{len(config.discounts)} discounts need as many environments. Raise envs_per_actor."
        )


def _demonstrations(source: Any, task: Task) -> tuple[Episode, ...]:
    if source is None:
        return ()
    return read_demonstrations(source, task.spec, TableLayout.of(task.config))


def _warn_of_a_short_budget(task: Task) -> None:
    config, length = task.config, task.layout.length
    first_sequences = config.actors * config.envs_per_actor * length
    if config.steps <= config.min_replay_size:
        notify(f"steps is within min_replay_size ({config.min_replay_size}): nothing is learned.")
    elif length > 1 and config.steps < first_sequences:
        notify(
            f"The first sequences take {first_sequences:,} steps, so nothing is learned. Lower "
            f"sequence_length ({config.sequence_length}) or envs_per_actor, or raise steps."
        )


def _warn_of_a_short_runs_pace(config: Config, stored_steps: int) -> None:
    """Names the settings that followed from the first budget, if the new one is much larger."""
    if config.steps < 2 * stored_steps:
        return
    pace = dense_defaults if config.advantage_decay else pace_for
    before, usual = pace(stored_steps), pace(config.steps)
    kept = [name for name in usual if getattr(config, name) == before[name]]
    advice = [f"{name}={usual[name]}" for name in kept if usual[name] != before[name]]
    if advice:
        notify(f"The run keeps a short run's pace. For this budget, {', '.join(advice)} is usual.")
