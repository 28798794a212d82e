"""The actor: steps a batch of environments and writes blocks to replay."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from qfleet.actors.adders import make_adder
from qfleet.actors.alternating import AlternatingLoops
from qfleet.actors.context import Context
from qfleet.actors.exploration import epsilons, make_exploration
from qfleet.actors.forward import Behaviour, Forward
from qfleet.actors.inference import Inference, OwnInference, RemoteInference
from qfleet.actors.loop import ActingLoop
from qfleet.config.settings import Config
from qfleet.envs.batched import BatchedEnv
from qfleet.envs.worker_link import EpisodesLost
from qfleet.envs.workers import WorkerEnvs
from qfleet.losses.reward_size import NOTHING_SEEN, updated_size
from qfleet.messages import ActorLink, BlockReport
from qfleet.replay.table import Block, Layout, TableWriter
from qfleet.seeds import derive_seed
from qfleet.system import interrupts


class Actor:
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
        device: Any = None,
    ) -> None:
        """An actor in the learner's process may be given a `device` to act on."""
        self._config = config
        self._behaviour = behaviour
        self._table, self._period = table, layout.period
        self._coordinator = coordinator
        # A lone actor beside the table can leave new items at the largest priority so far.
        self._sets_priorities = (remote or config.actors > 1) and not layout.is_rollout
        self._reward_size = NOTHING_SEEN
        self.slot, self._id = slot, coordinator.join(slot)
        seed = derive_seed(config.seed, "actor", slot, self._id.incarnation)
        seed = derive_seed(seed, "restart", self._id.restart) if self._id.restart else seed
        self._inference: Inference
        if remote and config.inference == "learner":
            self._inference = RemoteInference(coordinator.choose)  # type: ignore[attr-defined]
        else:
            forward = Forward(behaviour, seed, device=device)
            self._inference = OwnInference(forward, coordinator, background=remote)
        self.envs, self._seed, self._is_remote = make_envs(seed), seed, remote
        self._gammas = np.array(config.gammas(slot * self.envs.count, self.envs.count))
        try:
            self._begin_episodes()
        except BaseException:
            self.close()
            raise
        self._adder = make_adder(config, layout, slot, self._loop.first_observation, self._gammas)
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
        lag, restarts = self._inference.lag, 0
        with interrupts.allowed():
            while not (collected := self._collect(length, epsilon)):
                restarts += 1
        block, env_steps, returns, rewards = collected
        self._table.insert(block)
        busy = time.perf_counter() - started
        stored, explored = block.items * self._period, float(epsilon.mean())
        report = BlockReport(env_steps, stored, returns, explored, lag, busy, restarts, rewards)
        self._coordinator.report_block(self._id, report)
        return True

    def restart_episodes(self) -> None:
        """Those under way are cut off where the last block ended."""
        self._seed = derive_seed(self._seed, "restart")
        self._begin_episodes()
        self._adder.restart(self._loop.first_observation)

    def close(self) -> None:
        self._inference.close()
        self.envs.close()

    def _begin_episodes(self) -> None:
        config, envs, choose = self._config, self.envs, self._inference.choose

        def make_loop(envs: BatchedEnv, rows: slice = slice(None)) -> ActingLoop:
            shown = self._gammas[rows] if config.discounts else None
            shape, counts = self._behaviour.last_action_shape, config.novelty_bonus > 0
            context = Context(shape, shown, hides_rewards=True, counts_visits=counts)
            owner = f"actor {self.slot}"
            return ActingLoop(envs, choose, context, config.frame_stack, self._seed, owner)

        self._loop: ActingLoop | AlternatingLoops
        if isinstance(envs, WorkerEnvs) and not self._is_remote:  # In a fleet, actors overlap.
            self._loop = AlternatingLoops(envs.groups, make_loop)
        else:
            self._loop = make_loop(envs)
        self._returns = np.zeros(envs.count)  # Of the episodes so far.
        self._side = np.ones(envs.count)  # In self-play, they are the first player's.

    def _collect(
        self, length: int, epsilon: np.ndarray
    ) -> tuple[Block, int, list[float], Any] | None:
        """The block, its steps, its returns and its rewards' range. None if a worker was lost."""
        try:
            moves, values = self._loop.run(self._exploration.noise(epsilon, length))
        except EpisodesLost:
            self.restart_episodes()
            return None
        # A slow environment leaves the caches cold, so all that can wait is left for the end.
        env_steps, returns = 0, []
        for move in moves:
            self._adder.add(*move)
            env_steps += int(np.count_nonzero(move.step.taken))
            self._returns += self._side * move.step.reward
            self._side[move.step.discount < 0] *= -1
            if move.step.final_observation is not None:
                returns += self._returns[move.step.ended].tolist()
                self._returns[move.step.ended], self._side[move.step.ended] = 0, 1
                self._exploration.end_episodes(move.step.ended)
        block = self._adder.build(values, self._priorities if self._sets_priorities else None)
        if self._sets_priorities and self._config.divides_rewards:
            rewards = block.fields["r_t"] / self._config.reward_scale
            least = self._behaviour.least_reward_size
            self._reward_size = updated_size(self._reward_size, rewards, least=least)
        rewards = np.array([move.step.reward for move in moves])
        return (
            block,
            env_steps,
            returns,
            (float(rewards.min(initial=0)), float(rewards.max(initial=0))),
        )

    def _priorities(self, targets: np.ndarray, values: np.ndarray) -> np.ndarray:
        size = self._reward_size["size"]  # Its own estimate, since it may hold no parameters.
        return self._behaviour.first_priorities(targets / size, values / size)
