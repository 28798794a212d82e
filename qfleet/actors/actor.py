"""The actor: steps a batch of environments and writes blocks to replay."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from qfleet.actors.adders import make_adder
from qfleet.actors.carry import Tally
from qfleet.actors.exploration import epsilons, make_exploration
from qfleet.actors.forward import Behaviour, Forward
from qfleet.actors.inference import Inference, OwnInference, RemoteInference
from qfleet.actors.loop import ActingLoop, AlternatingLoops
from qfleet.actors.streams import StreamAdder
from qfleet.config.settings import Config
from qfleet.envs.batched import BatchedEnv
from qfleet.envs.workers import EpisodesLost, WorkerEnvs
from qfleet.losses.scaling import NOTHING_SEEN, updated_size
from qfleet.messages import ActorLink, BlockReport
from qfleet.replay.table import Block, ItemKind, Layout, TableWriter
from qfleet.seeds import derive_seed
from qfleet.system import interrupts


class _Collected(NamedTuple):
    block: Block
    env_steps: int
    returns: list[float]  # Of the episodes that ended.
    reward_range: tuple[float, float]


class Actor:
    """The role that explores: for each permit of the coordinator, it writes one block to replay.

    `make_envs` takes a seed. A `remote` actor has a process of its own. One in the learner's
    process may be given a `device` to act on.
    """

    def __init__(
        self,
        config: Config,
        behaviour: Behaviour,
        layout: Layout,
        make_envs: Callable[[int], BatchedEnv],
        table: TableWriter,
        coordinator: ActorLink,
        slot: int,
        remote: bool,
        device: jax.Device | None = None,
        has_streams: bool = False,
    ) -> None:
        self._config = config
        self._behaviour = behaviour
        self._table = table
        self._period = layout.period
        self._coordinator = coordinator
        self._is_remote = remote
        self.slot = slot
        # A lone actor beside the table can leave new items at the largest priority so far.
        is_alone = not remote and config.actors == 1
        self._sets_priorities = not (is_alone or has_streams or layout.kind is ItemKind.ROLLOUT)
        self._reward_size = NOTHING_SEEN
        self._lost_blocks = 0  # Since its last report.
        self._id = coordinator.join(slot)
        seed = derive_seed(config.seed, "actor", slot, self._id.incarnation)
        if self._id.restart:
            seed = derive_seed(seed, "restart", self._id.restart)
        self._seed = seed
        self._inference: Inference
        if remote and config.inference == "learner":
            self._inference = RemoteInference(coordinator.choose)  # type: ignore[attr-defined]
        else:
            forward = Forward(behaviour, seed, device)
            self._inference = OwnInference(forward, coordinator, background=remote)
        self.envs = make_envs(seed)
        self._gammas = np.array(config.gammas(slot * self.envs.count, self.envs.count))
        try:
            self._begin_episodes()
        except BaseException:
            self.close()
            raise
        first, kind = self._loop.first_observation, StreamAdder if has_streams else None
        self._adder = make_adder(config, layout, slot, first, self._gammas, kind)
        self._exploration = make_exploration(config, self._loop.scores_shape, seed)

    def step(self, timeout: float) -> bool:
        """Writes one block, if the coordinator permits one within the time-out."""
        permit = self._coordinator.request_permit(self._id, timeout)
        if permit is None:
            return False
        started = time.perf_counter()
        self._inference.announce(permit.version)
        epsilon = epsilons(self._config, self.slot, permit.env_steps)
        length = min(self._config.block_steps, math.ceil(permit.steps_left / self.envs.count))
        lag = self._inference.lag
        with interrupts.allowed():
            collected = self._collect(length, epsilon)
        if collected is None:  # The permit's steps may have been taken, so it asks for another.
            self._lost_blocks += 1
            return False
        restarts, self._lost_blocks = self._lost_blocks, 0
        self._table.insert(collected.block)
        report = BlockReport(
            env_steps=collected.env_steps,
            items=collected.block.items * self._period,
            episode_returns=collected.returns,
            epsilon=float(epsilon.mean()),
            policy_lag=lag,
            busy_seconds=time.perf_counter() - started,
            restarts=restarts,
            reward_range=collected.reward_range,
            simulator_steps=self.envs.meter.take(),
        )
        self._coordinator.report_block(self._id, report)
        return True

    def restart_episodes(self) -> None:
        """Begins new episodes. Those under way are cut off where the last block ended."""
        self._seed = derive_seed(self._seed, "restart")
        self._begin_episodes()
        self._adder.restart(self._loop.first_observation)

    def close(self) -> None:
        self._inference.close()
        self.envs.close()

    def _begin_episodes(self) -> None:
        self._loop: ActingLoop | AlternatingLoops
        # In a fleet, other actors use the time for which this one waits.
        if isinstance(self.envs, WorkerEnvs) and not self._is_remote:
            self._loop = AlternatingLoops(self.envs.groups, self._make_loop)
        else:
            self._loop = self._make_loop(self.envs, slice(None))
        self._tally = Tally.begin(self.envs.count)

    def _make_loop(self, envs: BatchedEnv, rows: slice) -> ActingLoop:
        inputs = self._behaviour.inputs.with_gammas(self._gammas[rows])
        choose, owner = self._inference.choose, f"actor {self.slot}"
        return ActingLoop(envs, choose, inputs, self._seed, owner, hides_rewards=True)

    def _collect(self, length: int, epsilon: np.ndarray) -> _Collected | None:
        """Plays a block of steps. Gives None if a worker was lost."""
        try:
            moves, values = self._loop.run(self._exploration.noise(epsilon, length))
        except EpisodesLost:
            self.restart_episodes()
            return None
        # A slow environment leaves the caches cold, so all that can wait is left for the end.
        returns = []
        for move in moves:
            step = move.step
            self._adder.add(*move)
            self._tally = self._tally.after(step.reward, step.discount)
            if step.final_observation is not None:
                returns += self._tally.earned[step.ended].tolist()
                self._tally = self._tally.restarted(step.ended)
                self._exploration.end_episodes(step.ended)
        block = self._adder.build(values, self._priorities if self._sets_priorities else None)
        if self._sets_priorities and self._config.divides_rewards:
            rewards = block.fields["r_t"] / self._config.reward_scale
            least = self._behaviour.least_reward_size
            self._reward_size = updated_size(self._reward_size, rewards, least=least)
        env_steps = int(np.count_nonzero([move.step.taken for move in moves]))
        rewards = np.array([move.step.reward for move in moves])
        reward_range = float(rewards.min(initial=0)), float(rewards.max(initial=0))
        return _Collected(block, env_steps, returns, reward_range)

    def _priorities(self, targets: np.ndarray, values: np.ndarray) -> np.ndarray:
        size = self._reward_size["size"]  # Its own estimate, since it may hold no parameters.
        return self._behaviour.first_priorities(targets / size, values / size)
