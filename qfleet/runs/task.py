"""A run's environment with its settings, from which any engine makes actors and evaluators."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax

from qfleet.actors.actor import Actor
from qfleet.actors.evaluator import EvaluatingActor, Evaluator
from qfleet.actors.greedy import Match
from qfleet.actors.watchdog import WatchedEnvs, call_watched
from qfleet.agents.algorithm import Algorithm
from qfleet.agents.assemble import agent_class, make_algorithm, make_layout, with_own_settings
from qfleet.config.settings import Config
from qfleet.envs.batched import BatchedEnv
from qfleet.envs.inspection import Inspection, inspect
from qfleet.envs.make import EnvFactory
from qfleet.envs.rules import rule_of
from qfleet.envs.spec import Spec
from qfleet.envs.survey import require_measured
from qfleet.envs.table_observations import in_environment
from qfleet.errors import InputError, spell_command, spell_setting
from qfleet.messages import ActorLink, EvaluatorLink
from qfleet.replay.table import Layout, TableWriter
from qfleet.seeds import derive_seed, seed_global_generators

OnProgress = Callable[[], None] | None

_STEPS_PER_COPY_OF_A_VECTOR = 4000  # Of all evaluations together: a few long episodes.


@dataclasses.dataclass(frozen=True)
class Task:
    """All that an actor or evaluator needs to know, wherever it runs.

    `on_progress` is for a process that will be started again. It is called whenever the
    environments have answered, and a hang then ends the process.
    """

    config: Config
    source: EnvFactory
    spec: Spec
    inspection: Inspection | None = None

    @classmethod
    def of(cls, config: Config, may_step: bool = True) -> "Task":
        """Makes one environment, to read its spec and settle the settings that follow from it.

        One that will read observations `with_fields_of` a stored spec need take no step.
        """
        if config.env is None:
            estimate = spell_command("eval", "RUN_DIR", data="FILE")
            raise InputError(
                "This run learned from a log, and has no environment to play in. Name one by "
                f"{spell_setting('env')}, or estimate its worth by `{estimate}`."
            )
        config = with_own_settings(config)
        branched = agent_class(config.agent).has_action_branches
        look = functools.partial(inspect, config, branched=branched, may_step=may_step)
        found = call_watched(config.step_timeout, look)
        if rule_of(config) and found.spec.players:
            raise InputError(
                f"In self-play, a rule is the other side: give it as {spell_setting('opponent')}. "
                f"For {spell_setting('rule')}, name one side by {spell_setting('seat')}."
            )
        return cls(dataclasses.replace(config, **found.settled), found.factory, found.spec, found)

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the algorithm, which may hold arrays on this process's device."""
        return {name: value for name, value in vars(self).items() if name != "algorithm"}

    def with_fields_of(self, spec: Spec) -> "Task":
        """This task, reading observations as a stored run of the same environment did."""
        if spec.columns:
            return dataclasses.replace(self, spec=in_environment(spec, self.spec))
        read = dataclasses.replace(self.spec, fields=spec.fields, marks_absence=spec.marks_absence)
        return dataclasses.replace(self, spec=read)

    def check_measures(self) -> int:
        """Refuses a measure that the environment does not give. Gives the steps that this took."""
        look = functools.partial(require_measured, self.source, self.spec, self.config)
        return call_watched(self.config.step_timeout, look) if self.config.watched.keys else 0

    @property
    def evaluation_copies(self) -> int:
        """How many environments the evaluator steps.

        They are no more than the actors have, and make rounds of equal size, so that few are
        stepped for nothing. A vector steps them all, so on a small budget it has fewer. It is 0 if
        `max_copies` leaves none over: the first actor then evaluates, in its own.
        """
        config, most = self.config, self.config.actors * self.config.envs_per_actor
        if config.max_copies and config.launch != "compiled":
            most = min(most, config.max_copies - most)
        if most < (self.source.fixed_count or 1):
            return 0
        is_on_budget = config.max_simulator_steps or not config.eval_episodes
        if is_on_budget and self.source.steps_as_one(config.vectorization):
            most = min(most, max(1, config.steps_beside_training() // _STEPS_PER_COPY_OF_A_VECTOR))
        rounds = math.ceil(config.least_eval_episodes / most)
        return math.ceil(config.least_eval_episodes / rounds)

    @property
    def copies_stepped_as_one(self) -> int:
        """The fewest copies that an evaluation can step."""
        if not self.source.steps_as_one(self.config.vectorization):
            return 1
        return self.source.fixed_count or self.evaluation_copies or self.config.envs_per_actor

    @functools.cached_property
    def algorithm(self) -> Algorithm:
        """The one that all roles in this process share, so that its shapes are traced once."""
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
        device: jax.Device | None = None,
    ) -> Actor:
        def make_envs(seed: int) -> BatchedEnv:
            return self._watched_envs(self.config.envs_per_actor, seed, on_progress)

        parts = self.config, self.algorithm, self.layout, make_envs, table, link
        return Actor(*parts, slot, remote, device, self.spec.has_streams)

    def evaluator(
        self, link: EvaluatorLink, on_progress: OnProgress = None, device: jax.Device | None = None
    ) -> Evaluator:
        return self._evaluator(self.evaluation_envs(on_progress), link, device)

    def actor_role(
        self, actor: Actor, link: EvaluatorLink, device: jax.Device | None = None
    ) -> Actor | EvaluatingActor:
        """The role that an engine steps. The first actor also evaluates, if nothing else can."""
        if self.evaluation_copies or actor.slot:
            return actor
        return EvaluatingActor(actor, self._evaluator(actor.envs, link, device))

    def evaluation_envs(self, on_progress: OnProgress = None) -> BatchedEnv:
        """Environments to evaluate in. If `max_copies` leaves none over, no actor may have any."""
        count = self.evaluation_copies or self.config.envs_per_actor
        return self._watched_envs(count, derive_seed(self.config.seed, "evaluator"), on_progress)

    def _evaluator(
        self, envs: BatchedEnv, link: EvaluatorLink, device: jax.Device | None
    ) -> Evaluator:
        return Evaluator(self.config, self.algorithm, envs, link, self.spec, device, self.match)

    def _watched_envs(self, count: int, seed: int, on_progress: OnProgress) -> BatchedEnv:
        config = self.config
        make = functools.partial(
            self.source.make_batched, self.spec, count, config.vectorization, seed, rule_of(config)
        )
        if on_progress:
            seed_global_generators(seed)
        if not self.source.has_workers(config.vectorization):
            return WatchedEnvs(make, config.step_timeout, on_progress)
        # Workers have time-outs of their own.
        return WatchedEnvs(make, None, on_progress) if on_progress else make()
