"""The learner's role: learns when the limiter allows."""

import contextlib
from collections.abc import Callable

import jax

from qfleet.actors.forward import Forward
from qfleet.actors.inference import InferenceServer
from qfleet.agents.task import Task
from qfleet.errors import notify
from qfleet.learners.batches import ReplayBatches
from qfleet.learners.devices import Devices
from qfleet.learners.learner import Learner, make_limiter
from qfleet.logs.demonstrations import with_demonstrations
from qfleet.logs.episodes import write_episodes
from qfleet.messages import Listener
from qfleet.replay.table import Table, TableSampler
from qfleet.runs.plan import Plan
from qfleet.runs.records import Records, checkpoint_if_due
from qfleet.seeds import derive_seed

_WORTH_A_DEVICE = 10_000_000  # Multiplications in a forward pass. A CPU answers sooner below that.


class Trainer:
    """Owns the run directory from construction until `close`."""

    def __init__(self, plan: Plan, open_table: Callable[[], Table], listener: Listener) -> None:
        config, self._task, self._pretraining_steps = plan.config, plan.task, plan.pretraining_steps
        at_once = 1 if config.launch == "local" else config.actors  # Local actors take turns.
        limiter = make_limiter(config, plan.task.layout, config.envs_per_actor, at_once)
        devices = Devices(config)
        self.acting_device = devices.first if _acts_beside_learner(plan.task, devices) else None
        with contextlib.ExitStack() as stack:
            stack.enter_context(plan.directory.claimed(plan.config_toml, plan.is_resumed))
            devices.announce(config.progress)
            self.table = stack.enter_context(contextlib.closing(open_table()))
            batches = ReplayBatches(self._sampler(plan), config.frame_stack)
            self._learner = Learner(
                plan.task.algorithm,
                batches,
                config,
                limiter.samples_per_call,
                plan.task.layout.length,
                shares_device=self.acting_device is not None,
                rollouts=config.envs_per_actor * plan.task.layout.is_rollout,
            )
            stack.callback(self._learner.close)
            state, counters = plan.starting_point(self._learner.save())
            self._learner.restore(state)
            self._records = Records(plan, listener, self._learner, self.table, limiter, counters)
            stack.callback(self._records.close)
            self._resources = stack.pop_all()
        self.coordinator = self._records.coordinator
        self.selection = self._records.selection

    def inference_server(self) -> InferenceServer:
        """For a fleet's actors, if they leave their forward pass to the learner."""
        task, incarnation = self._task, self.coordinator.incarnation
        seed = derive_seed(task.config.seed, "inference", incarnation)
        forward = Forward(task.algorithm, seed, device=self.acting_device)
        return InferenceServer(forward, lambda: self._learner.snapshot.params)

    @property
    def is_done(self) -> bool:
        return self._records.is_done

    def step(self, timeout: float) -> None:
        """Makes at most one learner call, and does whatever else is due."""
        if self.coordinator.is_held:
            self._pretrain()
        else:
            self._learn(timeout)
        checkpoint_if_due([self._records])

    def close(self) -> None:
        """Takes a last checkpoint, unless the learner has failed."""
        self._resources.close()

    def _learn(self, timeout: float) -> None:
        if learns := self.coordinator.claim_call(timeout):
            self._learner.step(self.coordinator.env_steps)
            self.coordinator.publish(self._learner.snapshot)
        self._records.update(learns, timeout)

    def _pretrain(self) -> None:
        self._learner.step(env_steps=0)
        if self._learner.steps_begun >= self._pretraining_steps:
            self._learner.finish()
            self.coordinator.publish(self._learner.snapshot)
            self.coordinator.release()
        self._records.do_periodic_work()

    def _sampler(self, plan: Plan) -> TableSampler:
        if not plan.demonstrations:
            return self.table
        if not plan.directory.demonstrations.exists():  # So that a resume needs nothing else.
            write_episodes(plan.directory.demonstrations, plan.demonstrations, plan.task.spec)
        if plan.config.progress:
            notify(f"Learning from {len(plan.demonstrations):,} demonstrated episodes.")
        return with_demonstrations(self.table, plan.demonstrations, plan.task)


def _acts_beside_learner(task: Task, devices: Devices) -> bool:
    config, algorithm = task.config, task.algorithm
    if config.inference != "auto" or config.launch != "local" or not devices.is_accelerator:
        return config.inference == "learner"
    weights = sum(leaf.size for leaf in jax.tree.leaves(algorithm.param_shapes()))
    return weights * config.envs_per_actor >= _WORTH_A_DEVICE or algorithm.may_convolve
