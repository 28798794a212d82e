"""The Ray actors that hold the roles, and the link by which a role reaches the learner.

A process imports JAX and the rest only once it has work: one that died while starting would be
started again without end, unseen by the driver.
"""

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import ray

from qfleet.errors import InputError, RunError, concealed, concealing_errors
from qfleet.launch.hosting import Mailbox
from qfleet.launch.supervisor import POLL_SECONDS
from qfleet.messages import (
    ActorId,
    BlockReport,
    Disconnected,
    EvaluationJob,
    EvaluationReport,
    Permit,
    Row,
    Snapshot,
)
from qfleet.system.restarts import Crash

if TYPE_CHECKING:
    from qfleet.actors.actor import Actor
    from qfleet.actors.evaluator import EvaluatingActor, Evaluator
    from qfleet.actors.forward import HostChoice
    from qfleet.envs.spec import Observation
    from qfleet.replay.table import Block
    from qfleet.runs.task import Task

_SECONDS_PER_WAIT = 1.0  # Each call costs the learner's process a little, so idle roles ask rarely.


class News(NamedTuple):
    """What a call to work returns. Errors come back as values, so that Ray does not log them."""

    rows: Sequence[Row] = ()
    has_ended: bool = False
    error: Exception | None = None


class _RoleProcess:
    """A Ray actor that plays a role. Ray names its process and its log lines after the subclass.

    On a cluster there is no mailbox at hand, and Ray passes on what is printed.
    """

    def __init__(self, mailbox: Mailbox | None) -> None:
        self._is_spent = False  # It has crashed, or has been told to exit.
        sys.unraisablehook = _report_unless_exit
        if mailbox:  # Ray's own logs either grow without end or, if rotated, lose the last lines.
            mailbox.redirect_output()

    def ready(self) -> None:
        """Returns only in a process that can work. Otherwise Ray asks its successor."""
        if self._is_spent:
            time.sleep(5)
            os._exit(1)  # The driver never heard of the crash, as after a partition.

    def work(self, *arguments: Any) -> News:
        try:
            with concealing_errors():
                news = self._work(*arguments)
        except (InputError, RunError) as error:
            news = News(error=error)
        except (Exception, SystemExit):
            news = News(error=Crash(concealed(traceback.format_exc()).rstrip()))
        self._is_spent |= isinstance(news.error, Crash)
        return news

    def _work(self, job: bytes, *arguments: Any) -> News:
        """Plays until the learner has gone, and is then called again."""
        from qfleet.system.backends import start_on_one_cpu_thread

        start_on_one_cpu_thread()
        _play(_unpickled(job), *arguments)
        return News()


class LearnerProcess(_RoleProcess):
    """The learner's process. Its methods run side by side, in Ray's threads."""

    def __init__(self, mailbox: Mailbox | None) -> None:
        super().__init__(mailbox)
        self._has_started, self._stop = threading.Event(), threading.Event()
        self._service: Any = None
        self._exit: Any = signal.signal(signal.SIGTERM, self._save_and_exit)

    def stop(self) -> None:
        self._stop.set()

    def serve(self, method: str, *arguments: Any) -> Any:
        self._has_started.wait()
        try:
            return self._service.serve(method, *arguments)
        except Disconnected as error:
            return error

    def _save_and_exit(self, *signal_and_frame: Any) -> None:
        """Handles SIGTERM: takes a last checkpoint, and then exits as Ray would.

        A scheduler may signal all of a job's processes at once, so the driver cannot be waited for.
        """
        self._is_spent = True
        self.stop()
        if self._service:
            self._service.wait()
            time.sleep(2 * POLL_SECONDS)  # For the driver to hear of it.
        self._exit(*signal_and_frame)

    def _work(self, job: bytes, *arguments: Any) -> News:
        """Starts training unless it has, and tells what has happened since the last call."""
        if self._service is None:
            from qfleet.launch.ray.service import LearnerService
            from qfleet.system.backends import cpu_only, start_without_async_dispatch

            start_without_async_dispatch()
            with cpu_only():  # The plan says which device to open.
                plan = _unpickled(job)
            probe, is_restart = arguments
            self._service = LearnerService(plan, probe, is_restart, self._stop)
            self._has_started.set()
        news = News(*self._service.news())
        if self._is_spent and news.has_ended:  # The run is not over, unless its driver stops too.
            return news._replace(error=news.error or Disconnected("It was stopped by a signal."))
        return news


class ActorProcess(_RoleProcess):
    """An actor's process."""


class EvaluatorProcess(_RoleProcess):
    """The evaluator's process."""


def _report_unless_exit(unraisable: Any) -> None:
    """Hides the SystemExit by which Ray ends a worker, which may be raised in a finaliser."""
    if unraisable.exc_type is not SystemExit:
        sys.__unraisablehook__(unraisable)


def _unpickled(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except ImportError as error:
        raise InputError(
            f"A Ray worker cannot import what the run needs ({error}). Install it on every node."
        ) from None


def _play(task: "Task", learner: Any, slot: int | None) -> None:
    """Acts in this slot, or with none evaluates, until the learner has gone."""
    link = RayLink(learner)
    with contextlib.suppress(Disconnected):
        role: Actor | EvaluatingActor | Evaluator
        if slot is None:
            role = task.evaluator(link, on_progress=lambda: None)
        else:
            actor = task.actor(slot, link, link, remote=True, on_progress=lambda: None)
            role = task.actor_role(actor, link)
        with contextlib.closing(role):
            while True:
                role.step(_SECONDS_PER_WAIT)
    time.sleep(POLL_SECONDS)


class RayLink:
    """The learner, as an actor or the evaluator sees it through Ray.

    A block and its report ride on the request for the next permit, so one call is in flight.
    """

    def __init__(self, learner: Any) -> None:
        self._learner = learner
        self._block: Block
        self._delivery: tuple[Block, BlockReport] | None = None
        self._stored: Any = None

    def join(self, slot: int) -> ActorId:
        _get(self._learner.ready.options(max_task_retries=-1).remote())
        actor_id, stored = self._call("join", slot)
        self._stored = stored or Snapshot(-1, None)
        return actor_id

    def insert(self, block: "Block") -> None:
        self._block = block

    def report_block(self, actor_id: ActorId, report: BlockReport) -> None:
        self._delivery = (self._block, report)

    def request_permit(self, actor_id: ActorId, timeout: float) -> Permit | None:
        delivery, self._delivery = self._delivery, None
        permit, stored = self._call("exchange", actor_id, delivery, self._stored.version, timeout)
        self._stored = stored or self._stored
        return permit

    def fetch(self, held_version: int) -> Snapshot | None:
        """The parameters of the last reply. Large ones come from this node's object store."""
        version, packed = self._stored
        if version == held_version:
            return None
        return Snapshot(version, pickle.loads(packed) if type(packed) is bytes else _get(packed))

    def choose(self, observation: "Observation") -> "HostChoice":
        return self._call("choose", observation)

    def take_job(self, timeout: float) -> EvaluationJob | None:
        _get(self._learner.ready.options(max_task_retries=-1).remote())
        return self._call("take_job", timeout)

    def report_returns(self, name: str, report: EvaluationReport) -> None:
        self._call("report_returns", name, report)

    def _call(self, method: str, *arguments: Any) -> Any:
        result = _get(self._learner.serve.remote(method, *arguments))
        if isinstance(result, Disconnected):
            raise result
        return result


def _get(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError) as error:
        raise Disconnected("The learner has gone.") from error
