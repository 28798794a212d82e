"""The `lp.Program` of a run. A role's module is imported only where that role runs."""

import functools
import os
import secrets
from collections.abc import Callable
from typing import Any

import psutil

from qfleet.errors import InputError, RunError, notify
from qfleet.launch.launchpad.extra import import_launchpad_module
from qfleet.launch.launchpad.job import Job
from qfleet.launch.launchpad.network import OneHost
from qfleet.launch.launchpad.protocol import Node
from qfleet.launch.launchpad.unix import SCHEME
from qfleet.launch.supervisor import supervise
from qfleet.launch.workers import Parent, Process, Thread
from qfleet.system import interrupts

lp = import_launchpad_module("launchpad")


def build_program(job: Job, folder: str, replay_kind: type, listener: Any = None) -> Any:
    """Its servers listen on Unix sockets in `folder`. `replay_kind` is a class of Launchpad's."""
    program, learner = lp.Program("qfleet"), f"{SCHEME}{folder}/learner"

    def add(kind: type, name: str, role: Callable[..., None], address: str, *given: Any) -> None:
        node = Node(secrets.token_hex(8), learner, OneHost(folder), is_quiet=True)
        module = f"{__package__}.{'replay' if role is _replay else 'acting'}"
        worker = name, functools.partial(role, node, *given), module, job.max_restarts
        made = type(kind.__name__, (_Supervised, kind), {})((*worker, role is not _play), address)
        program.add_node(made, label=name.split()[0])

    for index in range(job.shards):
        name = f"replay shard {index}" if job.shards > 1 else "replay node"
        address = f"{SCHEME}{folder}/replay-{index}"
        add(replay_kind, name, _replay, address, index, address, job.run_dir)
    add(lp.CourierNode, "learner", _learn, learner, job, listener)
    add(lp.CourierNode, "evaluator", _play, "", job.task, "evaluator", None)
    for slot in range(job.actors):
        add(lp.CourierNode, f"actor {slot}", _play, "", job.task, "actor", slot)
    return program


class _Supervised:
    """A worker as a Launchpad node. qfleet's own launcher takes `worker`, and others `run`."""

    addresses: list[Any]

    def __init__(self, worker: tuple[Any, ...], address: str) -> None:
        super().__init__(self.run)  # type: ignore[call-arg]
        self.worker, self._socket, self._launcher = worker, address, os.getpid()

    def bind_addresses(self, **_: Any) -> None:
        """Launchpad's hook. Handles to this node get its socket, in place of a port."""
        for address in self.addresses:
            address.bind(self)

    def build(self) -> str:
        return self._socket

    def run(self) -> None:
        """Does as a node command would, and then stops the program."""
        worker = (Thread if os.getpid() == self._launcher else Process)(*self.worker)
        launcher, stop = psutil.Process(self._launcher), lp.stop_event()

        def should_stop() -> bool:
            is_orphan = not launcher.is_running() or launcher.status() == psutil.STATUS_ZOMBIE
            return is_orphan or stop.is_set() or interrupts.is_pending()

        try:
            with interrupts.held():
                supervise([worker], should_stop)
            if not worker.name.startswith("replay"):  # That one ends last, once it has saved.
                return
        except KeyboardInterrupt:
            pass
        except (InputError, RunError) as error:
            notify(f"error: {error}")
        if not should_stop():
            lp.stop()


def _replay(node: Node, index: int, address: str, run_dir: str, parent: Parent) -> None:
    from qfleet.launch.launchpad.replay import serve

    serve(parent, node, index, address, run_dir)


def _learn(node: Node, job: Job, listener: Any, parent: Parent) -> None:
    from qfleet.launch.launchpad.learner import learn

    def make_plan() -> Any:
        return job.plan.get().after_crash() if parent.is_restart else job.plan.get()

    learn(parent, node, make_plan, job.shards, listener)


def _play(node: Node, task: Any, role: str, slot: int | None, parent: Parent) -> None:
    from qfleet.launch.launchpad.acting import play

    play(parent, node, role, lambda _: task.get(), slot)
