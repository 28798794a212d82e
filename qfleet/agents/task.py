"""Makes the roles that step environments. Launchers supply only the handles."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from qfleet.actors.actor import Actor
from qfleet.actors.evaluator import EvaluatingActor, Evaluator
from qfleet.actors.horizon import search_for_end
from qfleet.actors.matches import Match
from qfleet.actors.watchdog import WatchedEnvs
from qfleet.agents.algorithm import Algorithm
from qfleet.agents.assemble import agent_class, make_algorithm, make_layout, with_own_settings
from qfleet.config.settings import Config
from qfleet.envs.adapting import in_environment
from qfleet.envs.batched import BatchedEnv
from qfleet.envs.inspection import Inspection
from qfleet.envs.source import EnvSource
from qfleet.envs.spec import Spec
from qfleet.errors import InputError
from qfleet.messages import ActorLink, EvaluatorLink, Horizon
from qfleet.replay.table import Layout, TableWriter
from qfleet.seeds import derive_seed, seed_global_generators

OnProgress = Callable[[], None] | None


@dataclasses.dataclass(frozen=True)
class Task:
    """All that an actor or evaluator needs to know, wherever it runs.

    `on_progress` is for a process that will be started again. It is called whenever the
    environments have answered, and a hang then ends the process.
    """

    config: Config
    source: EnvSource
    spec: Spec
    inspection: Inspection | None = None

    @classmethod
    def of(cls, config: Config) -> "Task":
        """Makes one environment, to read its spec and settle the settings that follow from it."""
        if config.env is None:
            raise InputError(
                "This run learned from a log, and has no environment to play in. Name one by "
                "--env, or estimate its worth by `qfleet eval RUN_DIR --data FILE`."
            )
        config, source = with_own_settings(config), EnvSource(config)
        branched = agent_class(config.agent)._branches
        found = source.inspect(config, bins=config.action_bins, branched=branched)
        if config.opponent != "random" and not found.spec.players and config.seat is None:
            raise InputError("opponent is for a game of turns, and this is none. Leave it out.")
        count = source.fixed_count or config.envs_per_actor
        if config.max_copies and config.launch != "compiled":
            count = _within_max_copies(config, source.fixed_count)
        config = dataclasses.replace(config, envs_per_actor=count, action_mask=found.action_mask)
        return cls(config, source, found.spec, found)

    def reading_as(self, spec: Spec) -> "Task":
        """Reads observations as the run with this `spec` did, whose environment is the same."""
        if spec.columns:
            return dataclasses.replace(self, spec=in_environment(spec, self.spec))
        read = dataclasses.replace(self.spec, fields=spec.fields, marks_absence=spec.marks_absence)
        return dataclasses.replace(self, spec=read)

    @property
    def evaluation_copies(self) -> int:
        """No more than the actors have, in rounds of equal size, so few are stepped for nothing.

        0 if `max_copies` leaves none over. The first actor then evaluates, in its own.
        """
        config, most = self.config, self.config.actors * self.config.envs_per_actor
        if config.max_copies and config.launch != "compiled":
            most = min(most, config.max_copies - most)
        if most < (self.source.fixed_count or 1):
            return 0
        rounds = -(-config.least_eval_episodes // most)
        return -(-config.least_eval_episodes // rounds)

    @property
    def algorithm(self) -> Algorithm:
        return make_algorithm(self.config, self.spec)

    @property
    def match(self) -> Match | None:
        return Match.of(self.config, self.spec)

    @functools.cached_property
    def layout(self) -> Layout:
        return make_layout(self.algorithm)

    def actor(
        self,
        slot: int,
        table: TableWriter,
        link: ActorLink,
        remote: bool,
        on_progress: OnProgress = None,
        device: Any = None,
    ) -> Actor:
        def make_envs(seed: int) -> BatchedEnv:
            return self._guarded(self.config.envs_per_actor, seed, on_progress)

        parts = self.config, self.algorithm, self.layout
        return Actor(*parts, make_envs, table, link, slot, remote, device)

    def evaluator(
        self, link: EvaluatorLink, on_progress: OnProgress = None, device: Any = None
    ) -> Evaluator:
        return self._evaluator(self.evaluation_envs(on_progress), link, on_progress, device)

    def with_any_evaluation(self, actor: Actor, link: EvaluatorLink, device: Any = None) -> Any:
        """The actor, which also evaluates if it is the first and no evaluator has copies."""
        if self.evaluation_copies or actor.slot:
            return actor
        return EvaluatingActor(actor, self._evaluator(actor.envs, link, None, device))

    def evaluation_envs(self, on_progress: OnProgress = None) -> BatchedEnv:
        """If `max_copies` leaves none over, this is only for when no actor has any open."""
        count = self.evaluation_copies or self.config.envs_per_actor
        return self._guarded(count, derive_seed(self.config.seed, "evaluator"), on_progress)

    def search_for_end(
        self, envs: BatchedEnv, seed: int, most_steps: int, on_progress: OnProgress = None
    ) -> Horizon:
        """Finds out whether episodes end: in a copy of its own if it may, or else in `envs`."""
        if envs.count == 1 or self.config.max_copies or not self.source.is_single:
            return search_for_end(envs, self.spec, seed, most_steps)
        with contextlib.closing(self._guarded(1, seed, on_progress)) as one:
            return search_for_end(one, self.spec, seed, most_steps)

    def _evaluator(
        self, envs: BatchedEnv, link: EvaluatorLink, on_progress: OnProgress, device: Any
    ) -> Evaluator:
        search = functools.partial(self.search_for_end, on_progress=on_progress)
        return Evaluator(self.config, self.algorithm, envs, link, search, device, self.match)

    def _guarded(self, count: int, seed: int, on_progress: OnProgress) -> BatchedEnv:
        config = self.config
        make = functools.partial(
            self.source.make_batched, self.spec, count, config.vectorization, seed
        )
        if not on_progress:
            return make()
        seed_global_generators(seed)
        is_watched = self.source.has_workers(config.vectorization)
        return WatchedEnvs(make, None if is_watched else config.step_timeout, on_progress)


def _within_max_copies(config: Config, fixed_count: int | None) -> int:
    """`envs_per_actor`. If that must be cut, about a quarter of the copies are left to evaluate."""
    most, actors = config.max_copies or 0, config.actors
    if actors * (fixed_count or 1) > most:
        each = f" with a vector of {fixed_count} each" if fixed_count else ""
        raise InputError(
            f"max_copies={most} is too few for actors={actors}{each}. Raise it, or lower that."
        )
    if fixed_count or actors * config.envs_per_actor <= most:
        return fixed_count or config.envs_per_actor
    return max(1, (most - max(1, most // 4)) // actors)
