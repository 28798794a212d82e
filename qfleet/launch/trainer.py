"""`Trainer`, the learner's role: it learns when the coordinator allows, and keeps the `Run`."""

import contextlib
import math
from collections.abc import Callable

import jax

from qfleet.actors.forward import Forward
from qfleet.actors.inference import InferenceServer
from qfleet.errors import notify
from qfleet.launch.engine import engine_for
from qfleet.learners.coordinator import BlockSize, Coordinator, Faults
from qfleet.learners.devices import Devices
from qfleet.learners.learner import Learner, ReplayBatches, make_limiter
from qfleet.logs.episodes import write_episodes
from qfleet.logs.playback import with_demonstrations
from qfleet.messages import Listener
from qfleet.replay.table import ItemKind, Table, TableSampler
from qfleet.runs.allowance import steps_kept_for_the_end
from qfleet.runs.counts import ActingCounts
from qfleet.runs.plans import EnvPlan
from qfleet.runs.run import Run, checkpoint_if_due
from qfleet.runs.selection import PolicySelection
from qfleet.runs.task import Task
from qfleet.seeds import derive_seed

_WORTH_A_DEVICE = 10_000_000  # Multiplications in a forward pass. A CPU answers sooner below that.


class Trainer:
    """The learner, its table and the coordinator, for any engine that has actors.

    It holds the run directory from construction until `close`. Actors talk to `coordinator`, and
    the evaluator to `selection.queue`.
    """

    def __init__(self, plan: EnvPlan, open_table: Callable[[], Table], listener: Listener) -> None:
        config, layout = plan.config, plan.task.layout
        self._plan = plan
        take_turns = engine_for(config).actors_take_turns
        blocks_at_once = 1 if take_turns else config.actors
        limiter = make_limiter(config, layout, config.envs_per_actor, blocks_at_once)
        devices = Devices(config)
        acts_here = _acts_beside_learner(plan.task, devices, take_turns)
        self.acting_device = devices.first if acts_here else None
        acts_between_calls = take_turns and config.block_steps == 1
        with contextlib.ExitStack() as stack:
            stack.enter_context(plan.claimed())
            devices.announce(config.progress)
            self.table = stack.enter_context(contextlib.closing(open_table()))
            self._learner = learner = Learner(
                plan.algorithm,
                ReplayBatches(self._sampler(), layout, config.frame_stack),
                config,
                limiter.samples_per_call,
                layout.length,
                shares_device=acts_here and not acts_between_calls,
                rollouts=config.envs_per_actor if layout.kind is ItemKind.ROLLOUT else 0,
            )
            stack.callback(learner.close)
            learner.restore(plan.starting_state(learner.save()))
            self.coordinator = Coordinator(
                budget=config.steps,
                actors=config.actors,
                limiter=limiter,
                snapshot=learner.snapshot,
                env_steps=plan.counters.env_steps,
                incarnation=plan.counters.incarnation,
                is_held=learner.snapshot.version < plan.pretraining_steps,
                block=BlockSize(config.envs_per_actor, config.block_steps),
                account=plan.step_account,
                reserve=steps_kept_for_the_end(config),
            )
            counts = _FleetCounts(plan, self.coordinator, self.table, take_turns)
            self.selection = PolicySelection.of(plan, learner.snapshot)
            self._run = Run(plan, listener, learner, counts, self.selection, self.table)
            stack.callback(self._run.close)
            stack.callback(self.coordinator.close)
            self._resources = stack.pop_all()

    @property
    def is_done(self) -> bool:
        return self._run.is_done

    def inference_server(self) -> InferenceServer:
        """For a fleet's actors, if they leave their forward pass to the learner."""
        seed = derive_seed(self._plan.config.seed, "inference", self.coordinator.incarnation)
        forward = Forward(self._plan.algorithm, seed, device=self.acting_device)
        return InferenceServer(forward, lambda: self._learner.snapshot.params)

    def step(self, timeout: float) -> None:
        """Makes at most one learner call, and does whatever else is due."""
        if self.coordinator.is_held:
            self._pretrain()
        else:
            self._learn(timeout)
        if self.coordinator.is_out_of_steps():
            self._run.stop("max_simulator_steps")
        if self._run.stopped_by:
            self.coordinator.end_early()
        checkpoint_if_due([self._run])

    def close(self) -> None:
        """Takes a last checkpoint, unless the learner has failed."""
        self._resources.close()

    def _learn(self, timeout: float) -> None:
        may_learn = self.coordinator.claim_call(timeout)
        if may_learn:
            self._learner.step(self.coordinator.env_steps)
            self.coordinator.publish(self._learner.snapshot)
        self._run.update(may_learn, self.coordinator.is_finished(), timeout)

    def _pretrain(self) -> None:
        self._learner.step(env_steps=0)
        if self._learner.steps_begun >= self._plan.pretraining_steps:
            self._learner.finish()
            self.coordinator.publish(self._learner.snapshot)
            self.coordinator.release()
        self._run.evaluate_and_log()

    def _sampler(self) -> TableSampler:
        plan = self._plan
        if not plan.demonstrations:
            return self.table
        if not plan.directory.demonstrations.exists():  # A resume reads this copy.
            write_episodes(plan.directory.demonstrations, plan.demonstrations, plan.task.spec)
        if plan.config.progress:
            notify(f"Learning from {len(plan.demonstrations):,} demonstrated episodes.")
        return with_demonstrations(self.table, plan.demonstrations, plan.task)


class _FleetCounts(ActingCounts):
    """The counts of a run whose actors report their blocks to a coordinator."""

    def __init__(
        self, plan: EnvPlan, coordinator: Coordinator, table: Table, actors_take_turns: bool
    ) -> None:
        super().__init__(plan, coordinator.limiter, table)
        self._coordinator = coordinator
        self._actors_take_turns = actors_take_turns

    @property
    def actors(self) -> int:
        return self._coordinator.actor_count

    def refresh(self, learner_busy_seconds: float, evaluator_busy_seconds: float) -> None:
        # The busy times of actors that take turns in one thread add up.
        at_once = 1 if self._actors_take_turns else max(1, self.actors)
        for report in self._coordinator.take_reports():
            busy_seconds = report.busy_seconds / at_once
            self.add_block(report.env_steps, report.epsilon, report.policy_lag, busy_seconds)
            self.add_episodes(len(report.episode_returns), math.fsum(report.episode_returns))
            self.add_rewards(*report.reward_range)
        super().refresh(learner_busy_seconds, evaluator_busy_seconds)

    def paused(self) -> contextlib.AbstractContextManager[object]:
        return self._coordinator.paused()

    def faults(self, if_stopped_now: bool = False) -> Faults:
        return super().faults() + self._coordinator.faults(if_stopped_now)


def _acts_beside_learner(task: Task, devices: Devices, shares_process: bool) -> bool:
    """Whether the actors' forward pass runs on the learner's device."""
    config, algorithm = task.config, task.algorithm
    if config.inference != "auto":
        return config.inference == "learner"
    if not (shares_process and devices.is_accelerator):
        return False
    weights = sum(leaf.size for leaf in jax.tree.leaves(algorithm.param_shapes()))
    return weights * config.envs_per_actor >= _WORTH_A_DEVICE or algorithm.may_convolve
