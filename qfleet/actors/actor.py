"""The actor: steps a batch of environments and writes blocks to replay."""

import math
import time
from collections.abc import Callable

import numpy as np

from qfleet.actors.adders import make_adder
from qfleet.actors.context import Context
from qfleet.actors.exploration import HeldExploration, epsilons
from qfleet.actors.forward import Behaviour, Forward
from qfleet.actors.loop import ActingLoop
from qfleet.actors.variable_client import VariableClient
from qfleet.envs.batched import BatchedEnv
from qfleet.messages import ActorLink, BlockReport
from qfleet.replay.table import Block, Layout, TableWriter
from qfleet.seeds import derive_seed
from qfleet.settings.config import Config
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
    ) -> None:
        self._config = config
        self._behaviour = behaviour
        self._table, self._period = table, layout.period
        self._coordinator = coordinator
        # A lone actor beside the table can leave new items at the largest priority so far.
        self._sets_priorities = remote or config.actors > 1
        self._id = coordinator.join(slot)
        seed = derive_seed(config.seed, "actor", slot, self._id.incarnation)
        seed = derive_seed(seed, "restart", self._id.restart) if self._id.restart else seed
        # NumPy would hold the GIL that a learner in the same process needs.
        forward = Forward(behaviour, seed, in_numpy=remote)
        self._variables = variables = VariableClient(coordinator, background=remote)
        self._envs = make_envs(seed)
        gammas = np.array(config.gammas(slot * self._envs.count, self._envs.count))
        shown = gammas if config.discounts else None
        self._loop = ActingLoop(
            self._envs,
            lambda frames: forward(variables.params, frames),
            Context(behaviour.last_action_shape, shown, hides_rewards=True),
            *(config.frame_stack, seed, f"actor {slot}"),
        )
        self._returns = np.zeros(self._envs.count)  # Of the episodes so far.
        self._adder = make_adder(config, layout, slot, self._loop.first_observation, gammas)
        self._exploration = HeldExploration(
            config.exploration_hold, self._loop.choice.scores.shape, np.random.default_rng(seed)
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
        stored = block.items * self._period
        report = BlockReport(env_steps, stored, returns, float(epsilon.mean()), lag, busy)
        self._coordinator.report_block(self._id, report)
        return True

    def close(self) -> None:
        self._variables.close()
        self._envs.close()

    def _collect(self, length: int, epsilon: np.ndarray) -> tuple[Block, int, list[float]]:
        # A slow environment leaves the caches cold, so all that can wait is left for the end.
        values, moves = [self._loop.choice.values], []
        noise = self._exploration.noise(epsilon, length)
        for index, explores in enumerate(noise.reshape(length, -1).any(axis=1).tolist()):
            moves.append(self._loop.step(noise[index] if explores else None))
            values.append(self._loop.choice.values)
        env_steps, returns = 0, []
        for move in moves:
            self._adder.add(*move)
            env_steps += int(np.count_nonzero(move.step.taken))
            self._returns += move.step.reward
            if move.step.final_observation is not None:
                returns += self._returns[move.step.ended].tolist()
                self._returns[move.step.ended] = 0
        priority = self._behaviour.first_priorities if self._sets_priorities else None
        return self._adder.build(values, priority), env_steps, returns
