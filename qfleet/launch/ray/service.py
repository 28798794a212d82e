"""The learner on Ray: a trainer, and the table beside it."""

import collections
import contextlib
import dataclasses
import pickle
import socket
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import ray

from qfleet.errors import InputError, RunError, concealed, concealing_errors
from qfleet.launch.supervisor import POLL_SECONDS
from qfleet.launch.tables import check_table_memory, find_saved_table, open_learner_table
from qfleet.launch.trainer import Trainer
from qfleet.learners.devices import opened
from qfleet.learners.variable_server import VariableServer
from qfleet.messages import (
    ActorId,
    BlockReport,
    Disconnected,
    EvaluationJob,
    EvaluationReport,
    Params,
    Permit,
    Row,
    Snapshot,
)
from qfleet.replay.table import Block
from qfleet.runs.plans import EnvPlan
from qfleet.system.restarts import Crash
from qfleet.system.xla import on_host

_MOST_UNREAD_ROWS = 1000
_MOST_INLINE_BYTES = 96_000  # Ray puts a reply of over 100 KiB in the object store by itself.
_SECONDS_TO_OUTWAIT_A_LOCK = 120  # A learner on a node that Ray gave up on lives a little longer.


def pack(params: Params) -> "bytes | ray.ObjectRef[Params]":
    """Parameters as they go to actors: bytes if they are small, and otherwise a reference.

    Small ones ride in the reply, since lending out a reference takes Ray several more calls.
    """
    is_small = sum(leaf.nbytes for leaf in jax.tree.leaves(params)) <= _MOST_INLINE_BYTES
    return pickle.dumps(params) if is_small else ray.put(params)


class LearnerService:
    """Trains on a thread of its own, and answers the calls of actors and the evaluator."""

    def __init__(
        self, plan: EnvPlan, probe: Path | None, is_restart: bool, stop: threading.Event
    ) -> None:
        if probe and not probe.exists():
            raise InputError(
                f"The learner went to {socket.gethostname()} for its accelerator, and "
                f"{probe.parent} is another folder there. Put run_dir on storage that they share."
            )
        self._rows: collections.deque[Row] = collections.deque(maxlen=_MOST_UNREAD_ROWS)
        self._is_restart, self._is_on_cluster, self._stop = is_restart, probe is not None, stop
        self._variables: VariableServer
        self._trainer: Trainer
        self._table: Any
        self._error: Exception | None = None
        self._is_serving, self._has_ended = threading.Event(), threading.Event()
        threading.Thread(target=self._train, args=[plan], name="trainer", daemon=True).start()

    def news(self) -> tuple[list[Row], bool, Exception | None]:
        """The new rows, whether training has ended, and if so with what error."""
        has_ended = self._has_ended.wait(POLL_SECONDS)
        rows = []
        with contextlib.suppress(IndexError):
            while True:
                rows.append(self._rows.popleft())
        return rows, has_ended, self._error if has_ended else None

    def wait(self) -> None:
        """Returns once training has ended, and its last checkpoint is taken."""
        self._has_ended.wait()

    def serve(self, method: str, *arguments: Any) -> Any:
        if self._has_ended.is_set() or self._stop.is_set():
            raise Disconnected("The run has ended.")
        self._is_serving.wait()
        return getattr(self, method)(*arguments)

    def join(self, slot: int) -> tuple[ActorId, Snapshot | None]:
        actor_id = self._trainer.coordinator.join(slot)
        self._table.forget(slot)
        return actor_id, self._fetch(held=-1)

    def exchange(
        self,
        actor_id: ActorId,
        delivery: tuple[Block, BlockReport] | None,
        held: int,
        timeout: float,
    ) -> tuple[Permit | None, Snapshot | None]:
        """Takes a block and gives the next permit, so that a block costs one call."""
        coordinator = self._trainer.coordinator
        if delivery:
            block, report = delivery
            coordinator.report_block(actor_id, report, lambda: self._table.insert(block))
        permit = coordinator.request_permit(actor_id, timeout)
        return permit, self._fetch(held) if permit else None

    def take_job(self, timeout: float) -> EvaluationJob | None:
        return on_host(self._trainer.selection.queue.take_job(timeout))

    def report_returns(self, name: str, report: EvaluationReport) -> None:
        self._trainer.selection.queue.report_returns(name, report)

    def _fetch(self, held: int) -> Snapshot | None:
        """Any newer parameters. Actors that leave their forward pass to this process need none."""
        return None if self._trainer.acting_device else self._variables.fetch(held)

    def _train(self, plan: EnvPlan) -> None:
        try:
            with concealing_errors(), opened(plan.config), self._started(plan) as trainer:
                while not (self._stop.is_set() or trainer.is_done):
                    trainer.step(POLL_SECONDS)
        except (InputError, RunError) as error:
            self._error = error
        except Exception:
            self._error = Crash(concealed(traceback.format_exc()).rstrip())
        self._has_ended.set()

    @contextlib.contextmanager
    def _started(self, plan: EnvPlan) -> Iterator[Trainer]:
        if self._is_restart:
            deadline = time.monotonic() + _SECONDS_TO_OUTWAIT_A_LOCK
            while plan.directory.is_locked() and time.monotonic() < deadline:
                if self._stop.wait(POLL_SECONDS):
                    break
            plan = plan.after_crash()
            if plan.may_have_saved_replay:
                saved = find_saved_table(plan.directory.checkpoints, plan.config, plan.run_id)
                plan = dataclasses.replace(plan, saved_replay=saved)
        if self._is_on_cluster:  # The caller's machine may be another.
            check_table_memory(plan.config, plan.task.layout)
        self._table = _LockedTable(open_learner_table(plan))
        self._trainer = Trainer(plan, lambda: self._table, self._rows.append)
        with contextlib.closing(self._trainer):
            self._variables = VariableServer(self._trainer.coordinator, pack)
            if self._trainer.acting_device:
                self.choose = self._trainer.inference_server().choose
            self._is_serving.set()
            yield self._trainer


class _LockedTable:
    """A table that lets in one thread at a time: blocks arrive while the trainer samples."""

    def __init__(self, table: Any) -> None:
        self._table = table
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._table)

    def __getattr__(self, method: str) -> Any:
        def call(*arguments: Any) -> Any:
            with self._lock:
                return getattr(self._table, method)(*arguments)

        return call
