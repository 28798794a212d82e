"""The loop's state on the device, and each seed's view of its part."""

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from qfleet.agents.task import Task
from qfleet.config.settings import Config
from qfleet.errors import Diverged, RunError, notify
from qfleet.launch.compiled.loop import LoopState, RolloutLoop, Schedule, Totals
from qfleet.launch.compiled.replay import ReplayLoop, steps_per_item
from qfleet.learners.devices import Devices
from qfleet.learners.dispatch import jit_for
from qfleet.learners.learner import divergence, first_state, has_diverged, is_finite, make_limiter
from qfleet.learners.update import LearnerState
from qfleet.messages import BlockReport, Listener, Snapshot
from qfleet.replay.limiter import RateLimiter
from qfleet.replay.rollouts import RolloutQueue
from qfleet.replay.table import Saveable
from qfleet.runs.counters import Counters
from qfleet.runs.plan import Plan
from qfleet.runs.records import Records
from qfleet.seeds import derive_seed
from qfleet.system.xla import jit_for_rare_calls, traced_for


class CompiledRuns:
    """With several seeds, each array of the state has an axis for them first."""

    def __init__(
        self, plans: Sequence[Plan], listeners: Sequence[Listener], stack: contextlib.ExitStack
    ) -> None:
        """`stack` gets what must be closed."""
        task, config = plans[0].task, plans[0].config
        self._config = config
        self._is_vectorised = len(plans) > 1
        draws = _limiter(task).samples_per_call // task.layout.length
        self.devices = Devices(config)
        platform = self.devices.platform
        shared = config, task.algorithm, task.source.make(0)
        self.loop: Any = (
            RolloutLoop(*shared, updates=draws // config.batch_size)
            if task.layout.is_rollout
            else ReplayLoop(*shared, draws, platform)
        )
        if platform == "cpu" and task.algorithm.may_convolve:
            notify(
                "On a CPU, this torso's convolutions are several times faster with launch=local."
            )
        for plan in plans:
            stack.enter_context(plan.directory.claimed(plan.config_toml, plan.is_resumed))
        self.devices.announce(config.progress)
        self._begin = jit_for_rare_calls(self.loop.begin)
        states, counters = zip(*map(self._start, plans), strict=True)
        self._jit = jit_for(
            states[0].learner.params, config.batch_size * task.layout.length * len(plans), platform
        )
        # Copied, so that no two leaves share a buffer that is then donated.
        self.state = self.devices.put_whole(
            jax.tree.map(lambda *x: np.array(x if self._is_vectorised else x[0]), *states)
        )
        self.each: list[CompiledRun] = []
        for index, parts in enumerate(zip(plans, listeners, counters, strict=True)):
            self.each.append(CompiledRun(self, index, *parts))
            stack.callback(self.each[-1].records.close)

    def compile(self, example: Schedule, meanwhile: Callable[[], None]) -> None:
        run = jax.vmap(self.loop.run, (0, None)) if self._is_vectorised else self.loop.run
        run = traced_for(self.devices.platform, run)
        lowered = self._jit(run, donate_argnums=0).lower(self.state, example)
        with ThreadPoolExecutor(1, "compiler") as pool:  # XLA compiles without the GIL.
            compiling = pool.submit(lowered.compile)
            meanwhile()
            self._run = compiling.result()

    def run(self, schedule: Schedule) -> None:
        started = time.perf_counter()
        self.state, totals = self._run(self.state, schedule)
        learner = self.state.learner
        results = jax.tree.map(np.array, (totals, Snapshot(learner.steps, learner.params)))
        seconds = time.perf_counter() - started
        faults = [run.take(schedule, seconds, *self.part(results, run.index)) for run in self.each]
        for fault in filter(None, faults):  # Only now, so that the other seeds are whole.
            raise fault

    def part(self, nest: Any, index: int) -> Any:
        return jax.tree.map(lambda x: x[index], nest) if self._is_vectorised else nest

    def _start(self, plan: Plan) -> tuple[LoopState, Counters]:
        learner, counters = plan.starting_point(first_state(self.loop.update, plan.config.seed))
        state = self._begin(learner, derive_seed(plan.config.seed, "loop", counters.incarnation))
        if plan.saved_replay:
            state = state._replace(buffer=self.loop.table.restore(state.buffer, plan.saved_replay))
        elif "s" in plan.task.layout.pointers:
            state = jax.jit(self.loop.padded)(state)
        return state, counters


class CompiledRun:
    """One seed: to its records, it is the learner."""

    def __init__(
        self, runs: CompiledRuns, index: int, plan: Plan, listener: Listener, counters: Counters
    ) -> None:
        self._runs, self.devices = runs, runs.devices
        self._config = plan.config
        self.index = index
        self.metrics: dict[str, float] = {}
        self.has_failed = False
        self.busy_seconds = 0.0
        state = self.save()
        self.snapshot = Snapshot(int(state.steps), state.params)
        limiter = _limiter(plan.task)
        layout = plan.task.layout
        replay: Saveable = (
            RolloutQueue(layout) if layout.is_rollout else _Replay(runs, index, layout.period)
        )
        self.records = Records(plan, listener, self, replay, limiter, counters)
        limiter.credit %= limiter.samples_per_call  # Calls may have shrunk, and only follow blocks.
        self.records.coordinator.join(0)

    def take(
        self, schedule: Schedule, seconds: float, totals: Totals, snapshot: Snapshot
    ) -> RunError | None:
        """Counts a run of the loop, or else gives what was wrong with it."""
        broken = [name for name, is_broken in totals.is_broken.items() if is_broken]
        if broken or has_diverged(totals.metrics) or not is_finite(snapshot):
            self.has_failed = True
            blame = f"An environment of seed {self._config.seed} broke its spec"
            if broken:
                return RunError(f"{blame}: {broken[0]} holds NaN or infinity.")
            return Diverged(f"{divergence(int(snapshot.version))} The seed is {self._config.seed}.")
        size = _block_size(self._config)
        returns = [float(totals.score / max(1, totals.episodes))] * int(totals.episodes)
        rewards = tuple(totals.reward_range.tolist())
        for epsilons in schedule.epsilon[: schedule.blocks]:
            report, returns = BlockReport(size, size, returns, float(epsilons.mean()), 0, 0), []
            self.records.coordinator.count(report._replace(reward_range=rewards))
            if self.records.coordinator.limiter.take_calls():
                self.metrics = {name: float(value) for name, value in totals.metrics.items()}
        self.snapshot = Snapshot(int(snapshot.version), snapshot.params)
        self.busy_seconds += seconds
        return None

    def finish(self) -> None:
        """No call is ever under way."""

    def save(self) -> LearnerState:
        return jax.tree.map(np.array, self._runs.part(self._runs.state.learner, self.index))


class _Replay:
    def __init__(self, runs: CompiledRuns, index: int, period: int) -> None:
        self._runs, self._index, self._period = runs, index, period

    def __len__(self) -> int:
        return self._runs.loop.table.size(self._buffer()) // self._period

    def size_on_disk(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self._buffer())) if len(self) else 0

    def save(self, folder: Path) -> None:
        self._runs.loop.table.save(self._buffer(), folder)

    def _buffer(self) -> Any:
        return self._runs.part(self._runs.state.buffer, self._index)


def _block_size(config: Config) -> int:
    return config.envs_per_actor * config.block_steps


def _limiter(task: Task) -> RateLimiter:
    config, envs = task.config, task.config.envs_per_actor
    limiter = make_limiter(config, task.layout, envs)
    if not task.layout.is_rollout:  # No item can be drawn until each row holds one.
        limiter.min_size = max(limiter.min_size, envs * steps_per_item(config, task.layout))
    return limiter
