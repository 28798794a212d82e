"""Makes the roles that step environments. Launchers supply only the handles."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from qfleet.actors.actor import Actor
from qfleet.actors.evaluator import Evaluator
from qfleet.actors.watchdog import WatchedEnvs
from qfleet.agents.algorithm import Algorithm
from qfleet.agents.assemble import agent_class, make_algorithm, make_layout, with_own_settings
from qfleet.envs.batched import BatchedEnv
from qfleet.envs.source import EnvSource
from qfleet.envs.spec import Spec
from qfleet.messages import ActorLink, EvaluatorLink
from qfleet.replay.table import Layout, TableWriter
from qfleet.seeds import derive_seed
from qfleet.settings.config import Config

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

    @classmethod
    def of(cls, config: Config) -> "Task":
        """Makes one environment, to read its spec. A vector one also sets `envs_per_actor`."""
        config, source = with_own_settings(config), EnvSource(config)
        branched = agent_class(config.agent)._branches
        spec = source.inspect(bins=config.action_bins, branched=branched)
        count = source.fixed_count or config.envs_per_actor
        return cls(dataclasses.replace(config, envs_per_actor=count), source, spec)

    @property
    def algorithm(self) -> Algorithm:
        return make_algorithm(self.config, self.spec)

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
            return self._guarded(lambda: self._envs(self.config.envs_per_actor, seed), on_progress)

        parts = self.config, self.algorithm, self.layout
        return Actor(*parts, make_envs, table, link, slot, remote, device)

    def evaluator(
        self, link: EvaluatorLink, on_progress: OnProgress = None, device: Any = None
    ) -> Evaluator:
        envs = self._guarded(self.evaluation_envs, on_progress)
        return Evaluator(self.config, self.algorithm, envs, link, device)

    def evaluation_envs(self) -> BatchedEnv:
        """No more than the actors have, in rounds of equal size, so few are stepped for nothing."""
        config = self.config
        rounds = -(-config.eval_episodes // (config.actors * config.envs_per_actor))
        return self._envs(-(-config.eval_episodes // rounds), derive_seed(config.seed, "evaluator"))

    def _envs(self, count: int, seed: int) -> BatchedEnv:
        return self.source.make_batched(self.spec, count, self.config.vectorization, seed)

    def _guarded(self, make: Callable[[], BatchedEnv], on_progress: OnProgress) -> BatchedEnv:
        has_workers = self.config.vectorization == "workers" and self.source.is_single
        timeout = None if has_workers else self.config.step_timeout  # They are watched already.
        return WatchedEnvs(make, timeout, on_progress) if on_progress else make()
