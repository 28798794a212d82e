"""Places the roles on Ray, as workers for the supervisor."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import cloudpickle
import ray

from qfleet.errors import InputError, RunError
from qfleet.launch.host import supervise_for_caller
from qfleet.launch.mailbox import Mailbox
from qfleet.launch.ray import workers
from qfleet.launch.ray.job import RayJob
from qfleet.launch.ray.placement import Placement
from qfleet.system.restarts import KILLED, Crash

_SECONDS_TO_PLACE = 20


def drive(job: RayJob, mailbox: Mailbox) -> None:
    config = job.plan.config
    placement = Placement(config, is_cluster=bool(job.address))
    plan, task = (ray.put(cloudpickle.dumps(each)) for each in (job.plan, job.plan.task))

    def place(worker: type, **options: Any) -> Any:
        remote: Any = ray.remote(**{"num_cpus": 0, "max_restarts": -1, **options})(worker)
        return remote.remote(None if job.address else mailbox)

    def worker(name: str, handle: Any, arguments: Callable[[bool], tuple[Any, ...]]) -> _Worker:
        return _Worker(name, handle, arguments, learner, placement, mailbox, config.max_restarts)

    def player(name: str, handle: Any, slot: int | None) -> _Worker:
        return worker(name, handle, lambda _: (task, learner, slot))

    with _probe(job) as probe:
        threads = config.actors + 4  # Each actor may be waiting for a permit.
        learner = place(workers.Learner, max_concurrency=threads, **placement.options)
        if placement.takes_cpu:  # Or the actors might take that CPU first.
            ray.wait([learner.ready.remote()], timeout=_SECONDS_TO_PLACE)
        cpus = config.cpus_per_actor * bool(job.address)
        roles = [worker("learner", learner, lambda is_restart: (plan, probe, is_restart))]
        if job.plan.task.evaluation_copies:
            roles.append(player("evaluator", place(workers.Evaluator), None))
        for slot in range(config.actors):
            roles.append(player(f"actor {slot}", place(workers.Actor, num_cpus=cpus), slot))
        supervise_for_caller(roles, mailbox)


class _Worker:
    """Ray itself starts a dead process again. This waits for the new one, and sets it to work."""

    def __init__(
        self,
        name: str,
        handle: Any,
        arguments: Callable[[bool], tuple[Any, ...]],
        learner: Any,
        placement: Placement,
        mailbox: Mailbox,
        max_restarts: int,
    ) -> None:
        self.name, self.max_restarts, self.saves = name, max_restarts, handle is learner
        self._handle, self._arguments = handle, arguments
        self._learner, self._placement, self._mailbox = learner, placement, mailbox
        self._is_working = self._is_stopping = False

    def start(self, is_restart: bool) -> None:
        self._is_restart = is_restart
        self._call: Future[Any] = self._handle.ready.options(max_task_retries=-1).remote().future()

    def poll(self) -> bool:
        if self._is_stopping and not self._is_working:
            return True
        if self.saves and self._is_working:
            self._placement.mark_placed()
        elif self.saves:
            self._placement.explain_wait()
        if not self._call.done():
            return False
        was_working, self._is_working = self._is_working, False
        try:
            news = self._call.result() or workers.News()
        except ray.exceptions.RayError as error:
            if was_working:
                raise Crash(KILLED) from None
            raise RunError(f"Ray could not start the {self.name}.\n{error}") from None
        for row in news.rows:
            self._mailbox.send_row(row)
        if isinstance(news.error, Crash):  # A simulator may have spoiled its process.
            ray.kill(self._handle, no_restart=False)
        if news.error:
            raise news.error
        if news.has_ended or (self._is_stopping and not self.saves):
            return True
        self._call = self._handle.work.remote(*self._arguments(self._is_restart)).future()
        self._is_working = self._is_restart = True  # A later call may meet a new process.
        return False

    def stop(self) -> None:
        """The others stop when the learner turns them away."""
        self._is_stopping = True
        self._learner.stop.remote()

    def kill(self) -> None:
        """Ray ends its actors with their driver."""


@contextlib.contextmanager
def _probe(job: RayJob) -> Iterator[Path | None]:
    """A file by which a learner on another node can tell that it shares the run directory."""
    if not job.address:
        yield None
        return
    probe = job.plan.directory.path / f".probe-{time.time_ns()}"
    try:
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.touch()
    except OSError as error:
        raise InputError(f"Cannot write in {probe.parent}: {error.strerror}.") from None
    try:
        yield probe
    finally:
        probe.unlink(missing_ok=True)
