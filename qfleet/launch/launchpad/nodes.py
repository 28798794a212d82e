"""The Courier nodes. Each makes a role from its handles and steps it until the program stops."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from qfleet.launch.launchpad.lifetime import Lifeline, lp
from qfleet.replay.reverb import ReverbTable
from qfleet.runs.plan import Plan
from qfleet.runs.progress import Listener, listening
from qfleet.runs.roles import make_actor, make_evaluator
from qfleet.runs.trainer import Trainer
from qfleet.xla import start_without_async_dispatch

_POLL_SECONDS = 0.25
_SECONDS_TO_END_A_STEP = 5


class _Node:
    def __init__(self, name: str, plan: Plan, lifeline: Lifeline) -> None:
        self._name, self._plan, self._lifeline = name, plan, lifeline
        self._stop = lp.stop_event()
        lifeline.attach()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._lifeline.report(self._name, error)

    def _repeat(self, step: Callable[[float], Any], until: Callable[[], bool] = bool) -> None:
        """Steps in another thread: a call to a node that has died would never return."""
        errors: list[Exception] = []

        def work() -> None:
            try:
                while not (self._stop.is_set() or until()):
                    step(_POLL_SECONDS)
            except Exception as error:
                errors.append(error)

        worker = threading.Thread(target=work, name=self._name, daemon=True)
        worker.start()
        while worker.is_alive() and not self._stop.is_set():
            worker.join(_POLL_SECONDS)
        if errors and not self._stop.is_set():
            raise errors[0]
        worker.join(_SECONDS_TO_END_A_STEP)


class LearnerNode(_Node):
    """Runs the trainer, and serves its coordinator and its queue of evaluations."""

    def __init__(self, plan: Plan, replay: Any, lifeline: Lifeline) -> None:
        super().__init__("learner", plan, lifeline)
        self._replay = replay

    def set_courier_server(self, server: Any) -> None:
        """Launchpad's hook for a node that starts its server itself."""
        server.Unbind("run")
        self._server = server

    def run(self) -> None:
        with self._listening() as listener, self._reporting():
            start_without_async_dispatch()
            trainer = Trainer(
                self._plan, lambda: ReverbTable(self._plan.layout, self._replay), listener
            )
            with contextlib.closing(trainer):
                coordinator, queue = trainer.coordinator, trainer.selection.queue
                for method in (
                    *(coordinator.join, coordinator.request_permit, coordinator.report_block),
                    *(coordinator.fetch, queue.take_job, queue.report_returns),
                ):
                    self._server.Bind(method.__name__, _answering_from_host(method))
                self._server.Start()
                self._repeat(trainer.step, until=lambda: trainer.is_done)
        self._lifeline.stop_program()
        time.sleep(2 * _POLL_SECONDS)  # Lets the other nodes' last calls return.
        if self._server.has_started:
            self._server.Stop()

    @contextlib.contextmanager
    def _listening(self) -> Iterator[Listener]:
        mailbox = self._lifeline.mailbox
        if mailbox is None:
            with listening(self._plan.config) as listener:
                yield listener
            return
        mailbox.unsaved_work.touch()
        try:
            yield lambda row: mailbox.send("row", row)
        finally:
            mailbox.unsaved_work.unlink()


class ActorNode(_Node):
    def __init__(self, plan: Plan, replay: Any, learner: Any, lifeline: Lifeline) -> None:
        super().__init__("actor", plan, lifeline)
        self._replay, self._learner = replay, learner

    def run(self) -> None:
        with self._reporting():
            _keep_to_one_cpu_thread(self._lifeline)
            table = ReverbTable(self._plan.layout, self._replay)
            actor = make_actor(self._plan, table, self._learner, remote=True)
            with contextlib.closing(actor):
                self._repeat(actor.step)
            table.close()
        self._lifeline.stop_program()


class EvaluatorNode(_Node):
    def __init__(self, plan: Plan, learner: Any, lifeline: Lifeline) -> None:
        super().__init__("evaluator", plan, lifeline)
        self._learner = learner

    def run(self) -> None:
        with self._reporting():
            _keep_to_one_cpu_thread(self._lifeline)
            with contextlib.closing(make_evaluator(self._plan, self._learner)) as evaluator:
                self._repeat(evaluator.step)
        self._lifeline.stop_program()


def _answering_from_host(method: Callable[..., Any]) -> Callable[..., Any]:
    """Parameters leave the device in Courier's thread, so the learner never waits for that."""
    return lambda *arguments: jax.tree.map(
        lambda leaf: np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf, method(*arguments)
    )


def _keep_to_one_cpu_thread(lifeline: Lifeline) -> None:
    """Must come before JAX's first computation, which would claim most of a GPU's memory."""
    if lifeline.has_own_process:
        jax.config.update("jax_platforms", "cpu")
        os.environ["PJRT_NPROC"] = "1"
        start_without_async_dispatch()
