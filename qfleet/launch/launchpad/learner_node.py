"""The learner node. It also tells the other nodes what the run is, and when it is over."""

import contextlib
import dataclasses
import functools
import json
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

from qfleet.actors.variables import pack
from qfleet.config.stored import stored_form
from qfleet.errors import InputError, RunError, notify
from qfleet.launch.forking import Parent
from qfleet.launch.launchpad.extra import import_launchpad_module
from qfleet.launch.launchpad.membership import Membership, Node, RunInfo
from qfleet.launch.launchpad.reverb.client import ShardedTable
from qfleet.launch.launchpad.reverb.encoding import is_streamed
from qfleet.launch.supervisor import POLL_SECONDS, SECONDS_TO_CLOSE
from qfleet.launch.trainer import Trainer
from qfleet.learners.devices import opened
from qfleet.learners.variable_server import VariableServer
from qfleet.messages import Disconnected, Listener
from qfleet.reporting.progress import closing_lines, listening
from qfleet.runs.diagnosis import require_learning
from qfleet.runs.plans import EnvPlan
from qfleet.seeds import derive_seed
from qfleet.system import interrupts
from qfleet.system.backends import cpu_only, start_without_async_dispatch
from qfleet.system.xla import on_host
from qfleet.version import VERSION

courier = import_launchpad_module("courier")

_SECONDS_BETWEEN_REMINDERS = 30
_LINGER_SECONDS = (3, 20)  # The least and the most: a node that is restarting must hear it too.


def learn(
    parent: Parent,
    node: Node,
    make_plan: Callable[[], EnvPlan | None],
    shards: int,
    listener: Listener | None = None,
) -> None:
    """Trains, serves the other nodes, and then tells them that the run is over.

    `make_plan` gives None for a run that has finished. With no `listener`, this node prints.
    """
    node.network.require_free(node.learner)
    start_without_async_dispatch()
    with interrupts.allowed(), cpu_only():  # The plan says which device to open.
        plan = make_plan()
    plan = plan and dataclasses.replace(plan, is_restart=parent.is_restart)
    learner = _LearnerNode(node, plan, shards)
    try:
        if plan:
            parent.set_max_restarts(plan.config.max_restarts)
            if is_streamed(plan.task.layout) and plan.config.actors % shards:
                notify(
                    "With observations this large each actor writes to one shard, so shards fill "
                    "unevenly or stay empty. Make actors a multiple of shards."
                )
            showing = (
                contextlib.nullcontext(listener)
                if listener
                else listening(plan.config, plan.directory)
            )
            with opened(plan.config), showing as show:
                summary = learner.train(plan, show)
            if plan.config.progress and not listener:
                print(closing_lines(plan.config, summary, plan.directory.path), flush=True)
            if not listener:
                require_learning(summary)
    except (InputError, RunError) as error:
        learner.announce_end(failure=str(error))
        raise
    learner.announce_end()


def _answer(method: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a method, and returns a refusal as a value: Courier would print its traceback."""
    try:
        return method(*arguments)
    except Disconnected as refusal:
        return refusal


class _LearnerNode:
    """The learner's Courier server, and its watch over the other nodes."""

    def __init__(self, node: Node, plan: EnvPlan | None, shards: int) -> None:
        self._node = node
        self._server: Any = None
        self._trainer: Trainer | None = None
        self._last_able = time.monotonic()
        self._lacking = ""  # The roles that the run has waited too long for.
        self._next_reminder = time.monotonic() + _SECONDS_BETWEEN_REMINDERS / 3
        about = plan and {
            "settings": stored_form(plan.config),
            "spec": dataclasses.asdict(plan.task.spec),
            "evaluation_copies": plan.task.evaluation_copies,
            "layout": dataclasses.asdict(plan.task.layout),
        }
        run_id, boot = plan.run_id if plan else "", secrets.token_hex(8)
        info = RunInfo(VERSION, run_id, boot, json.dumps(about), shards, [], is_over=not plan)
        self._members = Membership(info, node.say)

    def train(self, plan: EnvPlan, listener: Listener) -> dict[str, Any]:
        """Trains to the end of the run, and returns the summary."""
        trainer = self._trainer = Trainer(plan, lambda: self._open_table(plan), listener)
        with contextlib.closing(trainer):
            coordinator, queue = trainer.coordinator, trainer.selection.queue
            self._bind(coordinator.join, coordinator.request_permit, coordinator.report_block)
            self._bind(VariableServer(coordinator, pack).fetch, queue.report_returns)
            if trainer.acting_device:
                self._bind(trainer.inference_server().choose)
            self._server.Bind("take_job", lambda timeout: on_host(queue.take_job(timeout)))
            self._members.info = self._members.info._replace(addresses=self._addresses)
            self._step_until_the_end(trainer)
        if summary := plan.directory.read_summary():
            return summary
        self._check()
        raise Disconnected("A replay node has restarted.")

    def announce_end(self, failure: str = "") -> None:
        members = self._members
        members.info = members.info._replace(is_over=True, failure=failure)
        if self._server is None:
            if failure:
                return
            self._serve()
        least, most = (time.monotonic() + seconds for seconds in _LINGER_SECONDS)
        while not interrupts.is_pending():
            # With a run that was already over, there is no knowing which nodes are still to call.
            all_know = self._trainer is not None and members.has_told_everyone()
            if time.monotonic() >= (least if all_know else most):
                break
            time.sleep(0.05)
        self._server.Stop()

    def _serve(self) -> None:
        def start(port: int) -> Any:
            server = courier.Server(port=port)
            server.Start()
            return server

        # With no method bound, nothing is unpickled while the port is still open to all.
        self._server = self._node.network.serve(start, self._node.learner)[0]
        self._bind(self._members.hear, self._members.take_slot, self.leave)

    def _bind(self, *methods: Callable[..., Any]) -> None:
        for method in methods:
            self._server.Bind(method.__name__, functools.partial(_answer, method))

    def _open_table(self, plan: EnvPlan) -> ShardedTable:
        """Starts serving, and waits for every shard.

        The run directory is ours by now, so replay nodes may write beside our checkpoints.
        """
        self._serve()
        port = self._node.learner.rpartition(":")[2]
        self._node.say(f"The learner is at port {port}, for the run in {plan.directory.path}")
        while (addresses := self._members.shard_addresses()) is None:
            self._node.show_health()
            self._watch_members()
            self._check()
            time.sleep(0.05)
        self._addresses = addresses
        reached = [self._node.network.reach(address) for address in addresses]
        seed = derive_seed(plan.config.seed, "table")
        return ShardedTable(plan.task.layout, reached, plan.config.priority_exponent, seed)

    def _step_until_the_end(self, trainer: Trainer) -> None:
        """Steps in another thread, so that this one can give up on a call to a lost shard."""
        errors: list[Exception] = []
        stop = threading.Event()

        def work() -> None:
            try:
                while not (stop.is_set() or trainer.is_done):
                    trainer.step(POLL_SECONDS)
                    self._node.show_health()
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=work, name="trainer", daemon=True)
        thread.start()
        while thread.is_alive() and not self._should_stop():
            thread.join(POLL_SECONDS)
        stop.set()
        if errors and not (isinstance(errors[0], Disconnected) and self._should_stop()):
            raise errors[0]
        thread.join(SECONDS_TO_CLOSE)

    def _should_stop(self) -> bool:
        self._watch_members()
        return interrupts.is_pending() or self._members.has_new_shard or bool(self._lacking)

    def _check(self) -> None:
        interrupts.check()
        if self._lacking:
            raise RunError(
                f"The run has lacked {self._lacking} for {self._node.patience:g} s. See that "
                "node's output, or raise --patience. The same command resumes the run."
            )

    def _watch_members(self) -> None:
        for node in self._members.gone():
            self.leave(node)
        missing, now = self._members.missing_roles(), time.monotonic()
        if not missing:  # A node that is busy or leaving is no news.
            self._next_reminder = now + _SECONDS_BETWEEN_REMINDERS / 3
        elif now >= self._next_reminder:
            self._node.say(f"Waiting for {', '.join(missing)}.")
            self._next_reminder = now + _SECONDS_BETWEEN_REMINDERS
        # Until the end a run can do without its evaluator, and from then on without its actors.
        is_ending = self._trainer and self._trainer.coordinator.is_finished()
        needed = [role for role in missing if (role == "an evaluator") == bool(is_ending)]
        if not needed:
            self._last_able = now
        elif now - self._last_able > self._node.patience:
            self._lacking = ", ".join(needed)

    def leave(self, node: str) -> None:
        for slot in self._members.release(node):
            if self._trainer:
                self._trainer.coordinator.leave(slot)
