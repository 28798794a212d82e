"""The `lp.Program` of a run, and the job that it is built from.

A role's module is imported only where that role runs, so that a replay node does without JAX.
"""

import functools
import os
import pickle
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle
import psutil

from qfleet.errors import InputError, RunError, notify
from qfleet.launch.forking import ForkedWorker, Parent, ThreadWorker
from qfleet.launch.launchpad.extra import import_launchpad_module
from qfleet.launch.launchpad.membership import Node
from qfleet.launch.launchpad.transport import UNIX, OneHost
from qfleet.launch.supervisor import supervise
from qfleet.messages import Listener
from qfleet.system import interrupts

if TYPE_CHECKING:
    from qfleet.runs.plans import EnvPlan


class Deferred:
    """A value that stays pickled until a worker asks: the user's modules may not survive a fork."""

    def __init__(self, value: Any, pickled: bytes | None = None) -> None:
        self._value, self._pickled = value, pickled

    def get(self) -> Any:
        return pickle.loads(self._pickled) if self._pickled else self._value

    def __reduce__(self) -> Any:
        return Deferred, (None, self._pickled or cloudpickle.dumps(self._value))


class ProgramJob(NamedTuple):
    """What a program is built from."""

    plan: Deferred
    task: Deferred
    run_dir: str
    actors: int
    shards: int
    max_restarts: int


class _WorkerArguments(NamedTuple):
    """What a `ForkedWorker` or a `ThreadWorker` is made of."""

    name: str
    role: Callable[[Parent], None]
    module: str
    max_restarts: int
    saves: bool


def build_program(
    job: ProgramJob, folder: str, replay_kind: type, listener: Listener | None = None
) -> Any:
    """A program whose servers listen on Unix sockets in `folder`.

    `replay_kind` is the class of Launchpad's that replay nodes derive from.
    """
    lp = import_launchpad_module("launchpad")
    program, learner = lp.Program("qfleet"), f"{UNIX}{folder}/learner"

    def add(kind: type, name: str, role: Callable[..., None], address: str, *given: Any) -> None:
        node = Node(secrets.token_hex(8), learner, OneHost(folder), is_quiet=True)
        module = "replay_node" if role is _replay else "actor_node"
        worker = _WorkerArguments(
            name,
            functools.partial(role, node, *given),
            f"{__package__}.{module}",
            job.max_restarts,
            saves=role is not _play,
        )
        supervised_kind = type(kind.__name__, (_Supervised, kind), {})
        program.add_node(supervised_kind(worker, address), label=name.split()[0])

    for index in range(job.shards):
        name = f"replay shard {index}" if job.shards > 1 else "replay node"
        address = f"{UNIX}{folder}/replay-{index}"
        add(replay_kind, name, _replay, address, index, address, job.run_dir)
    add(lp.CourierNode, "learner", _learn, learner, job, listener)
    add(lp.CourierNode, "evaluator", _play, "", job.task, "evaluator", None)
    for slot in range(job.actors):
        add(lp.CourierNode, f"actor {slot}", _play, "", job.task, "actor", slot)
    return program


class _Supervised:
    """A worker as a Launchpad node. qfleet's own launcher takes `worker`, and others `run`."""

    addresses: list[Any]

    def __init__(self, worker: _WorkerArguments, address: str) -> None:
        super().__init__(self.run)  # type: ignore[call-arg]
        self.worker, self._socket, self._launcher = worker, address, os.getpid()

    def bind_addresses(self, **_: Any) -> None:
        """Launchpad's hook. Handles to this node get its socket, in place of a port."""
        for address in self.addresses:
            address.bind(self)

    def build(self) -> str:
        return self._socket

    def run(self) -> None:
        """Supervises the node's worker, as a node command would, and then stops the program."""
        lp = import_launchpad_module("launchpad")
        kind = ThreadWorker if os.getpid() == self._launcher else ForkedWorker
        worker = kind(*self.worker)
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
    from qfleet.launch.launchpad.replay_node import serve

    serve(parent, node, index, address, run_dir)


def _learn(node: Node, job: ProgramJob, listener: Listener | None, parent: Parent) -> None:
    from qfleet.launch.launchpad.learner_node import learn

    def make_plan() -> "EnvPlan":
        return job.plan.get().after_crash() if parent.is_restart else job.plan.get()

    learn(parent, node, make_plan, job.shards, listener)


def _play(node: Node, task: Deferred, role: str, slot: int | None, parent: Parent) -> None:
    from qfleet.launch.launchpad.actor_node import play

    play(parent, node, role, lambda _: task.get(), slot)
