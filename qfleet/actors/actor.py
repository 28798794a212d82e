"""The actor: steps a batch of environments and writes blocks to replay."""

import math
import time
from collections.abc import Callable

import numpy as np

from qfleet.actors.adders import block_builder
from qfleet.actors.exploration import HeldExploration, epsilons
from qfleet.actors.forward import Behaviour, NoisyForward
from qfleet.actors.loop import Episodes, Returns
from qfleet.actors.variable_client import VariableClient
from qfleet.envs.batched import BatchedEnv
from qfleet.envs.discounted import ShowingDiscounts
from qfleet.messages import ActorLink, BlockReport
from qfleet.replay.table import Block, TableWriter
from qfleet.seeds import derive_seed
from qfleet.settings.config import Config
from qfleet.system import interrupts


class Actor:
    def __init__(
        self,
        config: Config,
        behaviour: Behaviour,
        make_envs: Callable[[int], BatchedEnv],
        table: TableWriter,
        coordinator: ActorLink,
        slot: int,
        remote: bool,
        single_steps: int = 0,
    ) -> None:
        """Each item also holds its first `single_steps` steps one by one."""
        self._config = config
        self._behaviour = behaviour
        self._table = table
        self._coordinator = coordinator
        # A lone actor beside the table can leave new items at the largest priority so far.
        self._sets_priorities = remote or config.actors > 1
        self._id = coordinator.join(slot)
        seed = derive_seed(config.seed, "actor", slot, self._id.incarnation)
        seed = derive_seed(seed, "restart", self._id.restart) if self._id.restart else seed
        # NumPy would hold the GIL that a learner in the same process needs.
        self._forward = NoisyForward(behaviour, seed, in_numpy=remote)
        self._variables = VariableClient(coordinator, background=remote)
        self._envs = make_envs(seed)
        gammas = np.array(config.gammas(slot * self._envs.count, self._envs.count))
        if config.discounts:
            self._envs = ShowingDiscounts(self._envs, gammas)
        self._episodes = Episodes(self._envs, seed, config.frame_stack, f"actor {slot}")
        self._returns = Returns(self._envs.count)
        self._blocks = block_builder(
            config, slot, self._episodes.first_observation, gammas, single_steps
        )
        self._choice = self._forward(self._variables.params, self._episodes.stack.frames)
        self._exploration = HeldExploration(
            config.exploration_hold, self._choice.scores.shape, np.random.default_rng(seed)
        )

    def step(self, timeout: float) -> bool:
        """Writes one block, if the coordinator permits one within the time-out."""
        permit = self._coordinator.request_permit(self._id, timeout)
        if permit is None:
            return False
        started = time.perf_counter()
        self._variables.announce(permit.version)
        epsilon = epsilons(self._config, self._id.slot, permit.env_steps)
        length = min(self._config.block_steps, math.ceil(permit.steps_left / self._envs.count))
        lag = self._variables.lag
        with interrupts.allowed():
            block, env_steps, returns = self._collect(length, epsilon)
        self._table.insert(block)
        busy = time.perf_counter() - started
        report = BlockReport(env_steps, block.items, returns, float(epsilon.mean()), lag, busy)
        self._coordinator.report_block(self._id, report)
        return True

    def close(self) -> None:
        self._variables.close()
        self._envs.close()

    def _collect(self, length: int, epsilon: np.ndarray) -> tuple[Block, int, list[float]]:
        # A slow environment leaves the caches cold, so all that can wait is left for the end.
        values, moves = [self._choice.values], []
        bonuses = self._exploration.bonuses(epsilon, length)
        for index, explores in enumerate(bonuses.reshape(length, -1).any(axis=1).tolist()):
            scores = self._choice.scores + bonuses[index] if explores else self._choice.scores
            actions = scores.argmax(-1)
            moves.append((actions, self._episodes.step(actions)))
            self._choice = self._forward(self._variables.params, self._episodes.stack.frames)
            values.append(self._choice.values)
        env_steps, returns = 0, []
        for actions, step in moves:
            self._blocks.add(actions, step)
            returns += self._returns.add(step)
            env_steps += int(np.count_nonzero(step.taken))
        if self._sets_priorities:
            block = self._blocks.build(np.array(values), self._behaviour.first_priorities)
        else:
            block = self._blocks.build()
        return block, env_steps, returns
