"""Environments in worker processes, each of which steps many into shared memory."""

import contextlib
import math
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from qfleet.envs.batched import Step, joined
from qfleet.envs.spec import Observation, Spec
from qfleet.envs.worker import Rows, shared_records
from qfleet.envs.worker_link import Limits, WorkerLink
from qfleet.errors import InputError, RunError
from qfleet.system.hardware import usable_cores
from qfleet.system.pickling import pickled
from qfleet.system.restarts import RestartPolicy

_SECONDS_PER_WORKER = 1e-4  # What each costs the parent in a step.
_MOST_PER_CORE = 8
_SECONDS_TO_CLOSE = 2


def worker_count(envs: int, cores: float, seconds: float, cpu_seconds: float) -> int:
    """From the cost of one step. Steps that mostly wait leave room for several workers a core."""
    per_core = min(_MOST_PER_CORE, max(1, int(seconds / max(cpu_seconds, 1e-9))))
    # A step of all takes envs * seconds / workers + workers * _SECONDS_PER_WORKER.
    quickest = math.sqrt(envs * seconds / _SECONDS_PER_WORKER)
    most = max(1, min(envs, round(quickest), int(cores * per_core)))
    return math.ceil(envs / math.ceil(envs / most))  # No more than shorten the longest share.


class WorkerEnvs:
    """Its two `groups` can be stepped apart. No result depends on the number of workers."""

    def __init__(
        self,
        make: Callable[[int], Any],
        spec: Spec,
        count: int,
        seed: int,
        limits: Limits,
        one_each: bool = False,
    ) -> None:
        self.count, job = count, _job(make, spec, count, seed)
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile())
            records, policy = shared_records(file, spec, count), RestartPolicy()
            self._workers: list[WorkerLink] = []
            stack.callback(self._close_workers)
            self._workers.append(first := WorkerLink(0, job, file, limits, policy))
            cores = usable_cores() / limits.actors
            workers = count if one_each else worker_count(count, cores, *first.ask("time_steps"))
            # Or what a copy draws would depend on which others share its worker.
            own_generators = not one_each and first.ask("trial_used_global_generators")
            for index in range(1, workers):
                self._workers.append(WorkerLink(index, job, file, limits, policy))
            halves = [x for x in (range(count // 2), range(count // 2, count)) if x]
            for index, worker in enumerate(self._workers):
                shares = {x.start: x[(index - x.start) % workers :: workers] for x in halves}
                worker.open({group: x for group, x in shares.items() if x}, own_generators)
            self.groups = [Group(slice(x.start, x.stop), records, self._workers) for x in halves]
            self._resources = stack.pop_all()

    def reset(self, seed: int) -> Observation:
        return joined([group.reset(seed) for group in self.groups])

    def step(self, actions: np.ndarray) -> Step:
        for group in self.groups:
            group.send(actions[group.rows])
        return joined([group.step(actions[group.rows]) for group in self.groups])

    def close(self) -> None:
        self._resources.close()

    def _close_workers(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for worker in self._workers:
            worker.stop()
        for worker in self._workers:
            worker.end(deadline)


def ask_a_worker(question: str, make: Callable[[int], Any], spec: Spec, limits: Limits) -> Any:
    """Asks a worker of its own about the environment. None if that cannot run there."""
    with contextlib.suppress(InputError, RunError), tempfile.TemporaryFile() as file:
        job, limits = _job(make, spec, 1, 0), limits._replace(max_restarts=0)
        worker = WorkerLink(0, job, file, limits, RestartPolicy())
        try:
            return worker.ask(question)
        finally:
            worker.end(time.monotonic() + _SECONDS_TO_CLOSE)
    return None


class Group:
    """Some `rows` of the environments. `send` starts a step, and `step` waits for it."""

    def __init__(self, rows: slice, records: np.ndarray, workers: list[WorkerLink]) -> None:
        self.rows, self.count, self._shared = rows, rows.stop - rows.start, Rows.of(records[rows])
        self._workers = [worker for worker in workers if rows.start in worker.shares]
        self._is_stepping = False

    def reset(self, seed: int) -> Observation:
        self._is_stepping = False
        for worker in self._workers:
            worker.reset(self.rows.start, seed)
        for worker in self._workers:
            worker.await_reset()
        return self._observation()

    def send(self, actions: np.ndarray) -> None:
        self._shared.action[:], self._is_stepping = actions, True
        for worker in self._workers:
            worker.step(self.rows.start)

    def step(self, actions: np.ndarray) -> Step:
        if not self._is_stepping:
            self.send(actions)
        self._is_stepping = False
        for worker in self._workers:
            worker.await_step()
        shared, ended, final = self._shared, self._shared.ended.copy(), None
        if ended.any():
            final = {name: x[ended] for name, x in shared.final_observation.items()}
        taken, reward, discount = shared.taken.copy(), shared.reward.copy(), shared.discount.copy()
        return Step(self._observation(), ended, taken, reward, discount, ended, final)

    def close(self) -> None:
        """The workers belong to the whole batch."""

    def _observation(self) -> Observation:
        return {name: x.copy() for name, x in self._shared.observation.items()}


def _job(make: Any, spec: Spec, count: int, seed: int) -> bytes:
    return pickled((make, spec, count, seed), "env or env_kwargs", "use vectorization=subprocess")
