"""The Courier nodes. Each makes a role from its handles and steps it until the program stops."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from qfleet.launch.launchpad.lifetime import Lifeline
from qfleet.launch.launchpad.serving import bind_trainer
from qfleet.launch.stepping import POLL_SECONDS, repeat
from qfleet.replay.reverb import ReverbTable
from qfleet.runs.plan import Plan
from qfleet.runs.progress import Listener, listening
from qfleet.runs.task import Task
from qfleet.runs.trainer import Trainer
from qfleet.xla import start_on_one_cpu_thread, start_without_async_dispatch


class LearnerNode:
    """Runs the trainer, and serves its coordinator and its queue of evaluations."""

    def __init__(self, plan: Plan, replay: Any, lifeline: Lifeline) -> None:
        self._plan, self._replay, self._lifeline = plan, replay, lifeline
        self._stop = lifeline.attach()

    def set_courier_server(self, server: Any) -> None:
        """Launchpad's hook for a node that starts its server itself."""
        server.Unbind("run")
        self._server = server

    def run(self) -> None:
        with self._listening() as listener, self._lifeline.reporting("learner/0"):
            start_without_async_dispatch()
            table = ReverbTable(self._plan.task.layout, self._replay)
            with contextlib.closing(Trainer(self._plan, lambda: table, listener)) as trainer:
                bind_trainer(self._server, trainer)
                self._server.Start()
                repeat(trainer.step, self._stop.is_set, lambda: trainer.is_done)
        self._lifeline.stop_program()
        time.sleep(2 * POLL_SECONDS)  # Lets the other nodes' last calls return.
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


class _ActingNode:
    def __init__(self, name: str, lifeline: Lifeline) -> None:
        self._name, self._lifeline = name, lifeline
        self._stop = lifeline.attach()

    def run(self) -> None:
        with self._lifeline.reporting(self._name, restartable=True):
            if self._lifeline.has_own_process:
                start_on_one_cpu_thread()
            with contextlib.ExitStack() as stack:
                role = self._make_role(stack, watched=self._lifeline.mailbox is not None)
                stack.callback(role.close)
                repeat(role.step, self._stop.is_set)
        self._lifeline.stop_program()

    def _make_role(self, stack: contextlib.ExitStack, watched: bool) -> Any:
        raise NotImplementedError


class ActorNode(_ActingNode):
    def __init__(
        self, task: Task, slot: int, replay: Any, learner: Any, lifeline: Lifeline
    ) -> None:
        super().__init__(f"actor/{slot}", lifeline)
        self._task, self._slot, self._replay, self._learner = task, slot, replay, learner

    def _make_role(self, stack: contextlib.ExitStack, watched: bool) -> Any:
        table = ReverbTable(self._task.layout, self._replay)
        stack.callback(table.close)
        return self._task.actor(self._slot, table, self._learner, remote=True, watched=watched)


class EvaluatorNode(_ActingNode):
    def __init__(self, task: Task, learner: Any, lifeline: Lifeline) -> None:
        super().__init__("evaluator/0", lifeline)
        self._task, self._learner = task, learner

    def _make_role(self, stack: contextlib.ExitStack, watched: bool) -> Any:
        return self._task.evaluator(self._learner, watched=watched)
