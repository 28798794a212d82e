"""`Engine`, which is a way to carry out a run, and the table of engines by name.

To add an engine, subclass `EnvEngine` in a module of its own in this folder, as `local.py` does,
and name the class in `ENGINES`. A fleet of processes subclasses `hosting.HostedEngine`. This module
imports neither JAX nor any engine, so that listing or choosing one costs nothing.
"""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

from qfleet.config.layers import Base, Layers, repeated_config
from qfleet.config.settings import steps_within
from qfleet.errors import InputError, notify, unknown_name

if TYPE_CHECKING:
    from qfleet.config.settings import Config
    from qfleet.launch.planner import Reader
    from qfleet.messages import Listener
    from qfleet.runs.directory import RunDirectory
    from qfleet.runs.plans import EnvPlan, Plan

PlanType = TypeVar("PlanType", bound="Plan")

_SMALLEST_CAP = 200
LEAST_BESIDE_TRAINING = 30  # Steps of a cap, for the checks and a brief score.


class EngineEntry(NamedTuple):
    """An engine's line in the table: what it is, and its class as `module:name`."""

    about: str
    engine: str


# By the value of the setting `launch`.
ENGINES = {
    "local": EngineEntry("Every role in this process", "qfleet.launch.local:LocalEngine"),
    "launchpad": EngineEntry(
        "A process for each role, on Launchpad and Reverb",
        "qfleet.launch.launchpad.engine:LaunchpadEngine",
    ),
    "ray": EngineEntry(
        "A Ray actor for each role, on this machine or a cluster",
        "qfleet.launch.ray.engine:RayEngine",
    ),
    "compiled": EngineEntry(
        "One loop on the device, for environments in JAX",
        "qfleet.launch.compiled.engine:CompiledEngine",
    ),
}
_LOG_ENGINE = "qfleet.launch.log.engine:LogEngine"


def engine_for(config: Config) -> Engine[Any]:
    """The engine that `launch` names, or the log's if there is `data`. Imports only that one."""
    return _engine(config.launch, has_data=config.data is not None)


def tables_on_resume(stored: Mapping[str, Any], given: Mapping[str, Any]) -> tuple[str, ...]:
    """The tables of the engine on which a stored run goes on, under the user's changes."""
    launch = given.get("launch") or stored.get("launch", "local")
    return _engine(str(launch), has_data=stored.get("data") is not None).tables


def config_on_repeat(directory: RunDirectory, base: Base, settings: Mapping[str, Any]) -> Config:
    """The config with which a stored run goes on, when the command that began it is run again."""
    layers = Layers.of(base, settings, directory.read_config().get("agent"))
    given = {**layers.file, **layers.flags}
    stored = directory.agreed_config(given)
    return repeated_config(stored, layers, tables_on_resume(stored, given))


def _engine(launch: str, has_data: bool) -> Engine[Any]:
    if launch not in ENGINES:
        raise unknown_name("launch", launch, ENGINES)
    name = _LOG_ENGINE if has_data else ENGINES[launch].engine
    module, _, kind = name.partition(":")
    return getattr(importlib.import_module(module), kind)()


def _require_room(config: Config, fewest_steps: int) -> None:
    """Refuses a cap that cannot hold both training and a score."""
    cap, acting = config.max_simulator_steps or 0, config.steps if config.data is None else 0
    usual = steps_within(cap, bool(config.limits))
    if cap < _SMALLEST_CAP:
        raise InputError(
            f"max_simulator_steps={cap} is too few to check an environment, train in it and score "
            f"the policy. Give at least {_SMALLEST_CAP}."
        )
    if acting + LEAST_BESIDE_TRAINING > cap:
        raise InputError(
            f"steps={acting} does not fit in max_simulator_steps={cap}, which counts checks and "
            f"evaluation too. Raise that, or leave steps out, for {usual}."
        )
    if acting and fewest_steps > usual:
        raise InputError(
            f"max_simulator_steps={cap} is too few for a run that takes {fewest_steps:,} steps at "
            "once. Raise it, or lower envs_per_actor."
        )


class Engine(abc.ABC, Generic[PlanType]):
    """A way to carry out a run: where its roles go, and what it cannot do.

    The methods are called in the order in which they stand here. A dry run calls only the
    reader and the two checks, so those must not depend on what this machine has.
    """

    tables: ClassVar[tuple[str, ...]] = ("embedded",)  # Values of `replay`, the default first.
    takes_address: ClassVar[bool] = False
    takes_private_network: ClassVar[bool] = False
    learns_here: ClassVar[bool] = True  # The learner is in the caller's process.
    actors_take_turns: ClassVar[bool] = False  # They share one process with the evaluator.

    def check_settings(self, config: Config) -> None:
        """Refuses settings that this engine cannot honour. An override calls this one too.

        It is called before the environment is read, and again once every default is resolved.
        """
        if config.private_network and not self.takes_private_network:
            raise InputError(
                "private_network needs launch=launchpad, or launch=ray with no address. "
                "Add that, or leave it out."
            )
        if config.address and not self.takes_address:
            raise InputError("address names a Ray cluster. Add launch=ray, or leave it out.")
        if config.max_simulator_steps and config.env is not None:
            _require_room(config, self.fewest_steps(config))

    def fewest_steps(self, config: Config) -> int:
        """The fewest that this engine can take at once."""
        return config.envs_per_actor

    def require_installed(self, config: Config) -> None:
        """Refuses to start if a package or a tool is missing, without importing it if it can."""

    def devices(self, config: Config) -> contextlib.AbstractContextManager[None]:
        """Starts JAX in the caller's process, before planning imports the user's modules."""
        from qfleet.learners.devices import opened
        from qfleet.system.backends import cpu_only, has_opened_accelerator

        if self.learns_here:
            return opened(config)
        if has_opened_accelerator() and config.learner_device != "cpu":
            notify(
                "This process has opened the accelerator, and may hold memory that the learner's "
                "needs. Compute with JAX only after train, or set "
                "XLA_PYTHON_CLIENT_PREALLOCATE=false."
            )
        return cpu_only()

    @abc.abstractmethod
    def reader(self) -> type[Reader[PlanType]]:
        """What reads the environment or the log for the planner."""

    def check_plan(self, plan: PlanType) -> None:
        """Refuses a run for what its environment or its log has turned out to be."""

    @abc.abstractmethod
    def prepare(self, plan: PlanType) -> PlanType:
        """Refuses a run that will not fit in memory, and finds any saved replay. Writes nothing."""

    def groups(self, plans: Sequence[PlanType]) -> list[list[PlanType]]:
        """Sorts several seeds into groups that train at once. By default each trains alone."""
        return [[plan] for plan in plans]

    @abc.abstractmethod
    def run(self, plans: Sequence[PlanType], listeners: Sequence[Listener]) -> None:
        """Trains one of the `groups`, until each run's directory holds its summary."""


class EnvEngine(Engine["EnvPlan"]):
    """An engine whose runs act in an environment."""

    def reader(self) -> type[Reader[EnvPlan]]:
        from qfleet.launch.planner import EnvReader

        return EnvReader

    def prepare(self, plan: EnvPlan) -> EnvPlan:
        from qfleet.launch.tables import find_saved_table

        self.require_memory(plan)
        if not plan.may_have_saved_replay:
            return plan
        saved = find_saved_table(plan.directory.checkpoints, plan.config, plan.run_id)
        return dataclasses.replace(plan, saved_replay=saved)

    def require_memory(self, plan: EnvPlan) -> None:
        """Refuses a run whose learner, actors or table cannot fit on this machine."""
        from qfleet.launch.tables import check_table_memory
        from qfleet.runs.checks import check_sizes

        check_sizes(plan.task, self.actors_take_turns)
        check_table_memory(plan.config, plan.task.layout)
