"""Places the roles, passes on the learner's rows, and sets restarted roles to work again."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import ray

from qfleet.errors import InputError, RunError
from qfleet.launch.host import is_dismissed
from qfleet.launch.mailbox import Mailbox
from qfleet.launch.ray import workers
from qfleet.launch.ray.cluster import learner_options
from qfleet.launch.ray.order import Order
from qfleet.launch.restarts import KILLED, Restarts

_POLL_SECONDS = 0.1
_SECONDS_TO_CLOSE_ENVIRONMENTS = 2


class _Role:
    """Ray starts a dead process again. This counts that, and gives the new one its work.

    `work` is told whether there has been a restart.
    """

    def __init__(
        self, name: str, handle: Any, work: Callable[[bool], Any], restarts: Restarts
    ) -> None:
        self._name, self._handle, self._work, self._restarts = name, handle, work, restarts
        self.call: Any
        self.is_starting: bool
        self._starts = 0
        self._await_process()

    def advance(self) -> Any:
        """Call when `call` is ready. Returns what the work gave, and asks for more."""
        try:
            result = ray.get(self.call)
        except ray.exceptions.RayError as error:
            if self.is_starting:
                raise RunError(f"Ray could not start the {self._name}.\n{error}") from None
            self._restarts.allow(self._name, KILLED)
            self._await_process()
            return None
        if isinstance(result, workers.Crash):
            self._restarts.allow(self._name, result.traceback)
            ray.kill(self._handle, no_restart=False)  # A simulator may have spoiled its process.
            self._await_process()
            return None
        if isinstance(result, Exception):
            raise result
        self.call, self.is_starting = self._work(self._starts > 1), False
        return result

    def _await_process(self) -> None:
        self._starts += 1
        self.call, self.is_starting = self._handle.ready.options(max_task_retries=-1).remote(), True


def drive(order: Order, mailbox: Mailbox) -> None:
    config, restarts = order.plan.config, Restarts(order.plan.config.max_restarts)
    plan, task = (ray.put(cloudpickle.dumps(each)) for each in (order.plan, order.plan.task))

    def place(worker: type, **options: Any) -> Callable[[], Any]:
        remote: Any = ray.remote(**{"num_cpus": 0, "max_restarts": -1, **options})(worker)
        return functools.partial(remote.remote, None if order.address else mailbox)

    with _probe(order) as probe:
        threads = config.actors + 4  # Each actor may be waiting for a permit.
        placement = learner_options(config.learner_devices)
        handle = place(workers.Learner, max_concurrency=threads, **placement)()
        learner = _Role(
            "learner", handle, functools.partial(handle.train.remote, plan, probe), restarts
        )

        def player(name: str, start: Callable[[], Any], slot: int | None) -> _Role:
            own = start()
            return _Role(name, own, lambda _: own.play.remote(task, handle, slot), restarts)

        actor = place(workers.Actor, num_cpus=config.cpus_per_actor * bool(order.address))
        players = [player("evaluator", place(workers.Evaluator), None)]
        players += [player(f"actor {slot}", actor, slot) for slot in range(config.actors)]
        _supervise(handle, learner, players, mailbox)


def _supervise(handle: Any, learner: _Role, players: list[_Role], mailbox: Mailbox) -> None:
    mailbox.unsaved_work.touch()
    try:
        while not is_dismissed(0):
            by_call = {role.call: role for role in (learner, *players)}
            for call in ray.wait(list(by_call), timeout=_POLL_SECONDS)[0]:
                if _pass_on(by_call[call].advance(), mailbox):
                    return
    finally:
        with contextlib.suppress(ray.exceptions.RayError):
            if not learner.is_starting:
                last = ray.get(handle.stop.remote())
                _pass_on(ray.get(learner.call), mailbox)
                _pass_on(last, mailbox)
        mailbox.unsaved_work.unlink()
        calls = [player.call for player in players if not player.is_starting]
        ray.wait(calls, num_returns=len(calls), timeout=_SECONDS_TO_CLOSE_ENVIRONMENTS)


def _pass_on(news: Any, mailbox: Mailbox) -> bool:
    """Whether the learner has ended."""
    if not isinstance(news, workers.News):
        return False
    for row in news.rows:
        mailbox.send("row", row)
    if news.error:
        mailbox.send_failure("learner", news.error)
    return news.has_ended


@contextlib.contextmanager
def _probe(order: Order) -> Iterator[Path | None]:
    """A file by which a learner on another node can tell that it shares the run directory."""
    if not order.address:
        yield None
        return
    probe = order.plan.directory.path / f".probe-{time.time_ns()}"
    try:
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.touch()
    except OSError as error:
        raise InputError(f"Cannot write in {probe.parent}: {error.strerror}.") from None
    try:
        yield probe
    finally:
        probe.unlink(missing_ok=True)
