"""One jitted loop on the device, for one seed or for several at once."""

import contextlib
import copy
import math
import time
from collections.abc import Sequence

import numpy as np

from qfleet.actors.exploration import epsilons
from qfleet.config.settings import Config
from qfleet.config.stored import stored_form
from qfleet.errors import notify
from qfleet.launch.compiled.loop import Schedule
from qfleet.launch.compiled.runs import CompiledRun, CompiledRuns
from qfleet.learners.coordinator import Coordinator
from qfleet.learners.update import annealed_at
from qfleet.messages import EvaluationJob, EvaluationReport, Listener
from qfleet.runs.counters import Counters
from qfleet.runs.metrics import FEWEST_ROWS
from qfleet.runs.plan import Plan
from qfleet.runs.records import checkpoint_if_due
from qfleet.runs.saved_replay import saved_at_step
from qfleet.system import interrupts
from qfleet.system.tensors import read_tensors

_MOST_BLOCKS = 256  # In one run of the loop.
_SECONDS_PER_RUN = 0.5  # The loop cannot be interrupted, or show its progress, within one.


def can_run_together(plans: Sequence[Plan]) -> bool:
    """Whether they are compiled, differ only in their seeds, and have come equally far."""
    if {plan.config.launch for plan in plans} != {"compiled"}:
        return False
    if any(plan.config.stop_at_return is not None for plan in plans):  # Each ends in its own time.
        return False
    first, *others = map(_position, plans)
    if not (are_alike := all(position == first for position in others)):
        notify("These runs differ in their settings or their progress, so they go on in turn.")
    return are_alike


def run_together(plans: Sequence[Plan], listeners: Sequence[Listener]) -> None:
    config = plans[0].config
    with contextlib.ExitStack() as stack:
        runs = CompiledRuns(plans, listeners, stack)
        first = runs.each[0].records.coordinator
        with interrupts.allowed():
            evaluator = plans[0].task.evaluator(_Evaluations(runs.each))
            stack.callback(evaluator.close)
            params = runs.each[0].snapshot.params
            runs.compile(_schedule(config, first, 0), meanwhile=lambda: evaluator.warm_up(params))
        blocks = 1
        while not all(run.records.is_done for run in runs.each):
            interrupts.check()
            calls = 0
            if first.env_steps < first.budget:
                schedule, started = _schedule(config, first, blocks), time.perf_counter()
                runs.run(schedule)
                calls = schedule.calls.sum()
                fitting = schedule.blocks * _SECONDS_PER_RUN / (time.perf_counter() - started)
                blocks = max(1, min(int(fitting), 2 * blocks, _MOST_BLOCKS)) if calls else 1
            for run in runs.each:
                run.records.update(has_learned=calls > 0, timeout=0)
            for setting in filter(None, [run.records.stopped_by for run in runs.each]):
                for run in runs.each:  # They step together, so they end together.
                    run.records.end_early(setting)
            checkpoint_if_due([run.records for run in runs.each])
            while evaluator.step(timeout=0):
                pass


def _position(plan: Plan) -> object:
    counters = Counters.of(read_tensors(plan.checkpoint)) if plan.checkpoint else Counters()
    replay = plan.saved_replay and saved_at_step(plan.saved_replay)
    return stored_form(plan.config) | {"seed": 0}, counters.env_steps, counters.limiter, replay


def _schedule(config: Config, coordinator: Coordinator, most_blocks: int) -> Schedule:
    """Stops at the next evaluation and row, so that timing changes neither."""
    size, start = config.envs_per_actor * config.block_steps, coordinator.env_steps
    periods = (config.eval_period or config.steps, math.ceil(config.steps / FEWEST_ROWS))
    stop = min(config.steps, *((start // period + 1) * period for period in periods))
    schedule = Schedule(
        np.int32(min(most_blocks, math.ceil((stop - start) / size))),
        np.zeros((_MOST_BLOCKS, config.envs_per_actor), np.float32),
        np.zeros((_MOST_BLOCKS, 2), np.float32),
        np.zeros(_MOST_BLOCKS, np.int32),
    )
    limiter = copy.copy(coordinator.limiter)
    for index in range(schedule.blocks):
        schedule.epsilon[index] = epsilons(config, 0, start + index * size)
        schedule.annealed[index] = annealed_at(config, start + (index + 1) * size)
        limiter.record_inserts(size)
        schedule.calls[index] = limiter.take_calls()
    return schedule


class _Evaluations:
    """Every run's queue as one, so that one evaluator, compiled once, serves them all."""

    def __init__(self, runs: Sequence[CompiledRun]) -> None:
        self._queues = [run.records.selection.queue for run in runs]

    def take_job(self, timeout: float) -> EvaluationJob | None:
        return next(filter(None, (queue.take_job(0) for queue in self._queues)), None)

    def report_returns(self, name: str, report: EvaluationReport) -> None:
        for queue in self._queues:  # Each passes over an answer to another's job.
            queue.report_returns(name, report)
