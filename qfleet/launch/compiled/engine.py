"""The compiled engine: the host's side of one jitted loop, for one seed or for several at once."""

import contextlib
import copy
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np

from qfleet.actors.exploration import epsilons
from qfleet.config.settings import Config
from qfleet.config.stored import stored_form
from qfleet.errors import Diverged, InputError, RunError, import_extra, notify
from qfleet.launch.compiled.device_loop import (
    CallTotals,
    LoopState,
    ReplayLoop,
    RolloutLoop,
    Schedule,
    steps_per_item,
)
from qfleet.launch.compiled.device_table import Buffer, DeviceTable
from qfleet.launch.engine import EnvEngine
from qfleet.learners.devices import Devices, jit_for
from qfleet.learners.learner import divergence, first_state, has_diverged, is_finite, make_limiter
from qfleet.learners.update import LearnerState, annealed_at
from qfleet.messages import EvaluationJob, EvaluationReport, Listener, Snapshot
from qfleet.replay.capacity import check_memory
from qfleet.replay.limiter import RateLimiter
from qfleet.replay.table import ItemKind, RolloutQueue, Saveable
from qfleet.runs.allowance import steps_kept_for_the_end
from qfleet.runs.counts import ActingCounts
from qfleet.runs.metrics import FEWEST_ROWS
from qfleet.runs.plans import EnvPlan
from qfleet.runs.run import Run, checkpoint_if_due
from qfleet.runs.saved_replay import REFILLS, read_manifest, saved_at_step
from qfleet.runs.selection import EvaluationQueue, PolicySelection
from qfleet.runs.task import Task
from qfleet.seeds import derive_seed
from qfleet.system import interrupts
from qfleet.system.xla import jit_for_rare_calls, traced_for

_MOST_BLOCKS = 256  # In one call of the loop.
_SECONDS_PER_CALL = 0.5  # The loop cannot be interrupted, or show its progress, within one.

_LOOP = "loop"  # Its name in a run's `StepAccount`.

_Nest = TypeVar("_Nest")


class CompiledEngine(EnvEngine):
    """Acts and learns in one program on the device. The host schedules it, and evaluates."""

    tables = ("flashbax",)

    def check_settings(self, config: Config) -> None:
        super().check_settings(config)
        if config.actors > 1:
            raise _cannot_have("several actors. Raise envs_per_actor instead")
        if config.learner_devices > 1:
            raise _cannot_have("several learner_devices")
        if config.discounts:
            raise _cannot_have("discounts")
        if config.seat is not None:
            raise _cannot_have("a seat, whose opponent moves in Python")
        if config.own.get("demonstrations") is not None:
            raise _cannot_have("demonstrations")
        if not config.samples_per_insert:
            raise _cannot_have("samples_per_insert=none: acting and learning take turns")

    def fewest_steps(self, config: Config) -> int:
        return config.envs_per_actor * config.block_steps

    def require_installed(self, config: Config) -> None:
        import_extra("flashbax", "compiled")

    def check_plan(self, plan: EnvPlan) -> None:
        config, task, layout = plan.config, plan.task, plan.task.layout
        if not task.source.is_jax:
            raise InputError(
                "launch=compiled needs an environment written in JAX: one of gymnax, pgx or "
                "Jumanji, by its id or by module:callable. For this one, use launch=local."
            )
        if task.spec.actions.parts:
            raise InputError("launch=compiled cannot have a nest of actions. Use launch=local.")
        if layout.kind is not ItemKind.ROLLOUT:
            steps = config.block_steps + steps_per_item(config, layout) + layout.period - 1
            least = config.envs_per_actor * steps
            if config.max_replay_size < least:
                raise _cannot_have(
                    f"a max_replay_size below {least:,}: each environment needs room for a block "
                    "and an item"
                )

    def prepare(self, plan: EnvPlan) -> EnvPlan:
        prepared = super().prepare(plan)
        if prepared.saved_replay:
            rows = read_manifest(prepared.saved_replay)["envs_per_actor"]
            if rows != plan.config.envs_per_actor:
                notify(f"The saved replay has rows for {rows} environments. {REFILLS}")
                return plan
        return prepared

    def groups(self, plans: Sequence[EnvPlan]) -> list[list[EnvPlan]]:
        """Runs train at once if they differ only in their seeds, and have come equally far."""
        each_ends_alone = any(plan.config.stop_at_return is not None for plan in plans)
        if len(plans) == 1 or each_ends_alone:
            return super().groups(plans)
        first, *others = map(_position, plans)
        if any(position != first for position in others):
            notify("These runs differ in their settings or their progress, so they go on in turn.")
            return super().groups(plans)
        check_memory(plans[0].config, plans[0].task.layout, len(plans))
        return [list(plans)]

    def run(self, plans: Sequence[EnvPlan], listeners: Sequence[Listener]) -> None:
        with contextlib.ExitStack() as stack:
            program = _Program(plans[0].task, len(plans))
            for plan in plans:
                stack.enter_context(plan.claimed())
            program.devices.announce(plans[0].config.progress)
            program.begin(plans)
            seeds = []
            for index, (plan, listener) in enumerate(zip(plans, listeners, strict=True)):
                seeds.append(_Seed(program, index, plan, listener))
                stack.callback(seeds[-1].run.close)
            with interrupts.allowed():
                queues = _Queues([seed.selection.queue for seed in seeds])
                evaluator = plans[0].task.evaluator(queues)
                stack.callback(evaluator.close)
                params = seeds[0].snapshot.params
                program.compile(seeds[0].schedule(0), meanwhile=lambda: evaluator.warm_up(params))
            _train(program, seeds, evaluator.step)


def _cannot_have(what: str) -> InputError:
    return InputError(f"launch=compiled cannot have {what}. Or use launch=local.")


def _position(plan: EnvPlan) -> object:
    """All that must be equal for runs to share a schedule."""
    replay_step = saved_at_step(plan.saved_replay) if plan.saved_replay else None
    settings = stored_form(plan.config) | {"seed": 0}
    return settings, plan.counters.env_steps, plan.counters.limiter, replay_step


def _train(
    program: "_Program", seeds: Sequence["_Seed"], evaluate: Callable[[float], object]
) -> None:
    """Calls the loop and plays the evaluations in turn, until every seed is done."""
    runs = [seed.run for seed in seeds]
    blocks = 1
    while not all(run.is_done for run in runs):
        interrupts.check()
        has_learned = False
        affordable = min(seed.affordable_blocks for seed in seeds)
        if runs[0].is_training and not affordable:
            for run in runs:
                run.stop("max_simulator_steps")
        if runs[0].is_training:
            schedule, started = seeds[0].schedule(min(blocks, affordable)), time.perf_counter()
            for seed in seeds:
                seed.hold_steps(schedule)
            results = program.call(schedule)
            seconds = time.perf_counter() - started
            faults = [seed.take(schedule, seconds, *results[seed.index]) for seed in seeds]
            if fault := next(filter(None, faults), None):  # Only now: the other seeds are whole.
                raise fault
            has_learned = bool(schedule.calls.any())
            fitting = int(schedule.blocks * _SECONDS_PER_CALL / seconds)
            # Blocks that only fill replay say nothing of how long those that learn will take.
            blocks = max(1, min(fitting, 2 * blocks, _MOST_BLOCKS)) if has_learned else 1
        for run in runs:
            run.update(has_learned, is_finished=not run.is_training)
        if setting := next((run.stopped_by for run in runs if run.stopped_by), None):
            for run in runs:  # They step together, so they end together.
                run.stop(setting)
        checkpoint_if_due(runs)
        while evaluate(0):
            pass


class _Program:
    """The compiled loop and its state. With several seeds, each array leads with their axis."""

    def __init__(self, task: Task, seeds: int) -> None:
        config, layout, algorithm = task.config, task.layout, task.algorithm
        self._seeds = seeds
        self._samples_per_update = config.batch_size * layout.length * seeds
        self.devices = Devices(config)
        draws = _limiter(task).samples_per_call // layout.length
        env = task.source.make(0)
        self.loop: RolloutLoop | ReplayLoop
        if layout.kind is ItemKind.ROLLOUT:
            self.loop = RolloutLoop(config, algorithm, env, updates=draws // config.batch_size)
        else:
            self.loop = ReplayLoop(config, algorithm, env, draws, self.devices.platform)
        if self.devices.platform == "cpu" and algorithm.may_convolve:
            notify(
                "On a CPU, this torso's convolutions are several times faster with launch=local."
            )

    def begin(self, plans: Sequence[EnvPlan]) -> None:
        """Puts each seed's first state on the device."""
        loop, begin, states = self.loop, jit_for_rare_calls(self.loop.begin), []
        for plan in plans:
            learner = plan.starting_state(first_state(loop.update, plan.config.seed))
            state = begin(learner, derive_seed(plan.config.seed, "loop", plan.counters.incarnation))
            if isinstance(loop, ReplayLoop):
                if plan.saved_replay:
                    buffer = loop.table.restore(state.buffer, plan.saved_replay)
                    state = state._replace(buffer=buffer)
                elif plan.task.layout.kind is ItemKind.SEQUENCE:
                    state = jax.jit(loop.padded)(state)
                    if plan.config.burn_in:  # That took a step.
                        plan.step_account.settle(_LOOP, plan.config.envs_per_actor)
            states.append(state)
        platform = self.devices.platform
        self._jit = jit_for(states[0].learner.params, self._samples_per_update, platform)
        # Copied, so that no two leaves share a buffer that is then donated.
        stacked = jax.tree.map(lambda *x: np.array(x if self._seeds > 1 else x[0]), *states)
        self.state: LoopState = self.devices.put_whole(stacked)

    def compile(self, example: Schedule, meanwhile: Callable[[], None]) -> None:
        run = jax.vmap(self.loop.run, (0, None)) if self._seeds > 1 else self.loop.run
        run = traced_for(self.devices.platform, run)
        lowered = self._jit(run, donate_argnums=0).lower(self.state, example)
        with ThreadPoolExecutor(1, "compiler") as pool:  # XLA compiles without the GIL.
            compiling = pool.submit(lowered.compile)
            meanwhile()
            self._compiled = compiling.result()

    def call(self, schedule: Schedule) -> list[tuple[CallTotals, Snapshot]]:
        """Runs the scheduled blocks, and gives each seed's results on the host."""
        self.state, totals = self._compiled(self.state, schedule)
        learner = self.state.learner
        results = jax.tree.map(np.array, (totals, Snapshot(learner.steps, learner.params)))
        return [self.of_seed(results, index) for index in range(self._seeds)]

    def of_seed(self, nest: _Nest, index: int) -> _Nest:
        return jax.tree.map(lambda x: x[index], nest) if self._seeds > 1 else nest


class _Seed:
    """One seed's part of the program. To its `Run`, it is the learner."""

    def __init__(self, program: _Program, index: int, plan: EnvPlan, listener: Listener) -> None:
        self._program = program
        self._config = plan.config
        self._account = plan.step_account
        self.devices = program.devices
        self.index = index
        self.metrics: dict[str, float] = {}
        self.has_failed = False
        self.busy_seconds = 0.0
        state, layout = self.save(), plan.task.layout
        self.snapshot = Snapshot(int(state.steps), state.params)
        replay: Saveable = RolloutQueue(layout)  # Empty, as befits an agent without replay.
        if isinstance(program.loop, ReplayLoop):
            replay = _SeedsReplay(program.loop.table, self._buffer, layout.period)
        self._limiter = _limiter(plan.task)
        self._counts = ActingCounts(plan, self._limiter, replay)
        # Calls may have shrunk since the checkpoint, and here they only follow blocks.
        self._limiter.credit %= self._limiter.samples_per_call
        self.selection = PolicySelection.of(plan, self.snapshot)
        self.run = Run(plan, listener, self, self._counts, self.selection, replay)

    @property
    def affordable_blocks(self) -> int:
        """How many the cap allows, up to those of one call."""
        spare = self._account.left - steps_kept_for_the_end(self._config)
        return max(0, int(min(_MOST_BLOCKS, spare / self._block_size)))

    def hold_steps(self, schedule: Schedule) -> None:
        self._account.hold(_LOOP, int(schedule.blocks) * self._block_size)

    def schedule(self, most_blocks: int) -> Schedule:
        """The next blocks. They stop at the next evaluation and row, so timing changes neither."""
        config, start, size = self._config, self._counts.steps, self._block_size
        periods = (config.eval_period or config.steps, math.ceil(config.steps / FEWEST_ROWS))
        stop = min(config.steps, *((start // period + 1) * period for period in periods))
        schedule = Schedule(
            blocks=np.int32(min(most_blocks, math.ceil((stop - start) / size))),
            epsilon=np.zeros((_MOST_BLOCKS, config.envs_per_actor), np.float32),
            annealed=np.zeros((_MOST_BLOCKS, 2), np.float32),
            calls=np.zeros(_MOST_BLOCKS, np.int32),
        )
        limiter = copy.copy(self._limiter)
        for index in range(schedule.blocks):
            schedule.epsilon[index] = epsilons(config, 0, start + index * size)
            schedule.annealed[index] = annealed_at(config, start + (index + 1) * size)
            limiter.record_inserts(size)
            schedule.calls[index] = limiter.take_calls()
        return schedule

    def take(
        self, schedule: Schedule, seconds: float, totals: CallTotals, snapshot: Snapshot
    ) -> RunError | None:
        """Counts a call of the loop, or else gives what was wrong with it."""
        self._account.settle(_LOOP, int(schedule.blocks) * self._block_size)
        broken = [name for name, is_broken in totals.is_broken.items() if is_broken]
        if broken or has_diverged(totals.metrics) or not is_finite(snapshot):
            self.has_failed = True
            blame = f"An environment of seed {self._config.seed} broke its spec"
            if broken:
                return RunError(f"{blame}: {broken[0]} holds NaN or infinity.")
            return Diverged(f"{divergence(int(snapshot.version))} The seed is {self._config.seed}.")
        for epsilon in schedule.epsilon[: schedule.blocks]:
            self._counts.add_block(self._block_size, float(epsilon.mean()))
            self._limiter.record_inserts(self._block_size)
            self._limiter.take_calls()
        self._counts.add_episodes(int(totals.episodes), float(totals.score))
        self._counts.add_rewards(*totals.reward_range.tolist())
        if schedule.calls.any():
            self.metrics = {name: float(value) for name, value in totals.metrics.items()}
        self.snapshot = Snapshot(int(snapshot.version), snapshot.params)
        self.busy_seconds += seconds
        return None

    def finish(self) -> None:
        """Does nothing, since no call is ever under way."""

    def save(self) -> LearnerState:
        state = self._program.of_seed(self._program.state.learner, self.index)
        return jax.tree.map(np.array, state)

    @property
    def _block_size(self) -> int:
        return self._config.envs_per_actor * self._config.block_steps

    def _buffer(self) -> Buffer:
        return self._program.of_seed(self._program.state.buffer, self.index)


class _SeedsReplay:
    """One seed's replay on the device, as something that can be saved."""

    def __init__(self, table: DeviceTable, buffer: Callable[[], Buffer], period: int) -> None:
        self._table, self._buffer, self._period = table, buffer, period

    def __len__(self) -> int:
        return self._table.size(self._buffer()) // self._period

    def size_on_disk(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self._buffer())) if len(self) else 0

    def save(self, folder: Path) -> None:
        self._table.save(self._buffer(), folder)


class _Queues:
    """Every seed's evaluations as one queue, so that one evaluator, compiled once, serves all."""

    def __init__(self, queues: Sequence[EvaluationQueue]) -> None:
        self._queues = queues

    def take_job(self, timeout: float) -> EvaluationJob | None:
        for queue in self._queues:
            if job := queue.take_job(0):
                return job
        return None

    def report_returns(self, name: str, report: EvaluationReport) -> None:
        for queue in self._queues:  # Each passes over an answer to another's job.
            queue.report_returns(name, report)


def _limiter(task: Task) -> RateLimiter:
    config, layout = task.config, task.layout
    limiter = make_limiter(config, layout, config.envs_per_actor)
    if layout.kind is not ItemKind.ROLLOUT:  # No item can be drawn until each row holds one.
        least = config.envs_per_actor * steps_per_item(config, layout)
        limiter.min_size = max(limiter.min_size, least)
    return limiter
