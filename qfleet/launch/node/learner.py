"""The learner node. It also tells the other nodes what the run is, and when it is over."""

import contextlib
import dataclasses
import json
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from qfleet import interrupts
from qfleet.errors import InputError, RunError, notify
from qfleet.launch.launchpad.serving import bind_trainer
from qfleet.launch.node.keeper import Keeper
from qfleet.launch.node.member import touch
from qfleet.launch.node.ports import require_free
from qfleet.launch.node.protocol import Briefing
from qfleet.launch.node.roster import Roster
from qfleet.launch.stepping import POLL_SECONDS, repeat
from qfleet.launchpad_extra import import_launchpad_module
from qfleet.messages import Disconnected
from qfleet.replay.reverb_items import is_streamed
from qfleet.replay.shards import ShardedTable
from qfleet.runs.plan import Plan
from qfleet.runs.progress import closing_lines, listening
from qfleet.runs.trainer import Trainer
from qfleet.seeds import derive_seed
from qfleet.settings.files import stored_form
from qfleet.version import VERSION
from qfleet.xla import start_without_async_dispatch

_SECONDS_BETWEEN_REMINDERS = 30
_LINGER_SECONDS = (3, 20)  # The least and the most: a node that is restarting must hear it too.


class Desk(NamedTuple):
    port: int
    shards: int
    patience: float
    health_file: Path | None


def learn(make_plan: Callable[[], Plan | None], desk: Desk, keeper: Keeper) -> None:
    """`make_plan` gives None for a run that has finished."""
    require_free(desk.port)
    with interrupts.allowed():
        plan = make_plan()
    node = _LearnerNode(plan, desk)
    try:
        if plan:
            keeper.set_max_restarts(plan.config.max_restarts)
            if is_streamed(plan.task.layout) and plan.config.actors % desk.shards:
                notify(
                    "With observations this large each actor writes to one shard, so shards fill "
                    "unevenly or stay empty. Make actors a multiple of shards."
                )
            node.train(plan)
    except (InputError, RunError) as error:
        node.announce_end(failure=str(error))
        raise
    node.announce_end()


class _LearnerNode:
    def __init__(self, plan: Plan | None, desk: Desk) -> None:
        self._desk = desk
        self._trainer: Trainer | None = None
        self._last_able = time.monotonic()
        self._lacking = ""  # The roles that the run has waited too long for.
        self._next_reminder = time.monotonic() + _SECONDS_BETWEEN_REMINDERS / 3
        self._roster = Roster(
            Briefing(
                VERSION,
                run_id=plan.run_id if plan else "",
                boot=secrets.token_hex(8),
                settings=json.dumps(plan and stored_form(plan.config)),
                spec=json.dumps(plan and dataclasses.asdict(plan.task.spec)),
                shards=desk.shards,
                addresses=[],
                is_over=plan is None,
            )
        )
        # Each actor may be waiting for a permit, fetching parameters and beating at once.
        threads = 3 * (plan.config.actors if plan else 0) + 64
        self._server = import_launchpad_module("courier").Server(
            port=desk.port, thread_pool_size=threads
        )
        self._server.Bind("hear", self._roster.hear)
        self._server.Bind("take_slot", self._roster.take_slot)
        self._server.Bind("leave", self._release)

    def train(self, plan: Plan) -> None:
        config, roster = plan.config, self._roster
        start_without_async_dispatch()
        with listening(config) as listener:
            trainer = self._trainer = Trainer(plan, lambda: self._open_table(plan), listener)
            with contextlib.closing(trainer):
                bind_trainer(self._server, trainer)
                roster.briefing = roster.briefing._replace(addresses=self._addresses)
                repeat(trainer.step, self._should_stop, lambda: trainer.is_done)
        if summary := plan.directory.read_summary():
            if config.progress:
                print(closing_lines(config, summary, plan.directory.path))
            return
        self._check()
        raise Disconnected("A replay node has restarted.")

    def announce_end(self, failure: str = "") -> None:
        roster = self._roster
        roster.briefing = roster.briefing._replace(is_over=True, failure=failure)
        if not self._server.has_started:
            if failure:
                return
            self._server.Start()
        least, most = (time.monotonic() + seconds for seconds in _LINGER_SECONDS)
        # With a run that was already over, there is no knowing which nodes are still to call.
        while time.monotonic() < (least if self._trainer and roster.has_told_everyone() else most):
            if interrupts.is_pending():
                return
            time.sleep(POLL_SECONDS)

    def _open_table(self, plan: Plan) -> ShardedTable:
        """The run directory is ours by now, so replay nodes may write beside our checkpoints."""
        self._server.Start()
        notify(f"The learner is at port {self._desk.port}, for the run in {plan.directory.path}")
        while (addresses := self._roster.shard_addresses()) is None:
            self._keep_house()
            self._check()
            time.sleep(POLL_SECONDS)
        self._addresses = addresses
        clients = [import_launchpad_module("reverb").Client(address) for address in addresses]
        seed = derive_seed(plan.config.seed, "table")
        return ShardedTable(plan.task.layout, clients, plan.config.priority_exponent, seed)

    def _should_stop(self) -> bool:
        self._keep_house()
        return interrupts.is_pending() or self._roster.has_new_shard or bool(self._lacking)

    def _check(self) -> None:
        interrupts.check()
        if self._lacking:
            raise RunError(
                f"The run has lacked {self._lacking} for {self._desk.patience:g} s. See that "
                "node's output, or raise --patience. The same command resumes the run."
            )

    def _keep_house(self) -> None:
        touch(self._desk.health_file)
        for node in self._roster.gone():
            self._release(node)
        missing, now = self._roster.missing_roles(), time.monotonic()
        if missing and now >= self._next_reminder:
            notify(f"Waiting for {', '.join(missing)}.")
            self._next_reminder = now + _SECONDS_BETWEEN_REMINDERS
        # Until the end a run can do without its evaluator, and from then on without its actors.
        is_ending = self._trainer and self._trainer.coordinator.is_finished()
        needed = [role for role in missing if (role == "an evaluator") == bool(is_ending)]
        if not needed:
            self._last_able = now
        elif now - self._last_able > self._desk.patience:
            self._lacking = ", ".join(needed)

    def _release(self, node: str) -> None:
        for slot in self._roster.release(node):
            if self._trainer:
                self._trainer.coordinator.leave(slot)
