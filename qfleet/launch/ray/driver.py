"""Ray's driver, which chooses where the roles go, and supervises them as workers."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import cloudpickle
import ray
from ray._private.state import available_resources_per_node  # The public one needs a dashboard.
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from qfleet.config.settings import Config
from qfleet.errors import InputError, RunError, notify
from qfleet.launch.hosting import Mailbox, supervise_for_caller
from qfleet.launch.ray.engine import RayJob
from qfleet.launch.ray.processes import ActorProcess, EvaluatorProcess, LearnerProcess, News
from qfleet.system.restarts import KILLED, Crash

Resources = dict[str, float]

_SECONDS_TO_PLACE = 20
_APPLE = re.compile(r"accelerator_type:M\d(-|$)")  # Ray counts its GPU, which JAX cannot use.
_SECONDS_BETWEEN_REMINDERS = 60


def drive(job: RayJob, mailbox: Mailbox) -> None:
    """Places every role, and supervises them until the run ends."""
    config = job.plan.config
    placement = Placement(config, is_cluster=bool(job.address))
    plan = ray.put(cloudpickle.dumps(job.plan))
    task = ray.put(cloudpickle.dumps(job.plan.task))

    def place(worker: type, **options: Any) -> Any:
        remote: Any = ray.remote(**{"num_cpus": 0, "max_restarts": -1, **options})(worker)
        return remote.remote(None if job.address else mailbox)

    def worker(name: str, handle: Any, arguments: Callable[[bool], tuple[Any, ...]]) -> _RayWorker:
        return _RayWorker(name, handle, arguments, learner, placement, mailbox, config.max_restarts)

    def player(name: str, handle: Any, slot: int | None) -> _RayWorker:
        return worker(name, handle, lambda _: (task, learner, slot))

    with _probe(job) as probe:
        threads = config.actors + 4  # Each actor may be waiting for a permit.
        learner = place(LearnerProcess, max_concurrency=threads, **placement.options)
        if placement.takes_cpu:  # Or the actors might take that CPU first.
            ray.wait([learner.ready.remote()], timeout=_SECONDS_TO_PLACE)
        cpus = config.cpus_per_actor if job.address else 0
        roles = [worker("learner", learner, lambda is_restart: (plan, probe, is_restart))]
        if job.plan.task.evaluation_copies:
            roles.append(player("evaluator", place(EvaluatorProcess), None))
        for slot in range(config.actors):
            roles.append(player(f"actor {slot}", place(ActorProcess, num_cpus=cpus), slot))
        supervise_for_caller(roles, mailbox)


class _RayWorker:
    """A Ray actor, as the supervisor's worker.

    Ray itself starts a dead process again. This waits for the new one, and sets it to work.
    """

    def __init__(
        self,
        name: str,
        handle: Any,
        arguments: Callable[[bool], tuple[Any, ...]],
        learner: Any,
        placement: "Placement",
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
            news = self._call.result() or News()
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
        """Stops the learner. The others stop when it turns them away."""
        self._is_stopping = True
        self._learner.stop.remote()

    def kill(self) -> None:
        """Does nothing, since Ray ends its actors with their driver."""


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


class Placement:
    """What the learner reserves, and where. It says so while the learner cannot have that.

    The learner takes an accelerator if the cluster has one, and otherwise stays on this node, which
    has the run directory.
    """

    def __init__(self, config: Config, is_cluster: bool) -> None:
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        self._needs = accelerators_for(config, list(nodes.values()))
        self._node = None if self._needs else ray.get_runtime_context().get_node_id()
        # It takes a CPU only where that keeps out no actor, and never waits for one at the start.
        spare = ray.available_resources().get("CPU", 0) - config.actors * config.cpus_per_actor
        self.takes_cpu = is_cluster and spare >= 1 and self._has_room(self._needs | {"CPU": 1})
        if self.takes_cpu:
            self._needs["CPU"] = 1
        self._next_reminder = time.monotonic()
        if self._has_room(self._needs):
            self.mark_placed()

    @property
    def options(self) -> dict[str, Any]:
        """The learner's options for `ray.remote`."""
        needs = dict(self._needs)
        options = {"num_cpus": needs.pop("CPU", 0), "num_gpus": needs.pop("GPU", 0)}
        strategy = self._node and NodeAffinitySchedulingStrategy(self._node, soft=False)
        return options | {"resources": needs, "scheduling_strategy": strategy}

    def mark_placed(self) -> None:
        self._next_reminder = time.monotonic() + _SECONDS_BETWEEN_REMINDERS

    def explain_wait(self) -> None:
        if time.monotonic() < self._next_reminder:
            return
        self.mark_placed()
        if not self._has_room(self._needs):
            needs = " and ".join(f"{count:g} {name}" for name, count in self._needs.items())
            notify(
                f"The learner is waiting for {needs} on one node, and none has that free. See "
                "`ray status`. With learner_device=cpu it needs no accelerator."
            )

    def _has_room(self, needs: Resources) -> bool:
        return any(
            all(free.get(name, 0) >= count for name, count in needs.items())
            for node, free in available_resources_per_node().items()
            if self._node in (None, node)
        )


def accelerators_for(config: Config, nodes: list[Resources]) -> Resources:
    """The accelerators that the learner should ask of these nodes."""
    wanted = config.learner_device
    usable = [node for node in nodes if not any(map(_APPLE.match, node))]
    gpus = max((node.get("GPU", 0) for node in usable), default=0)
    chips = max((node.get("TPU", 0) for node in usable), default=0)
    if gpus and wanted in ("auto", "gpu"):
        return {"GPU": min(gpus, config.learner_devices)}  # If those are too few, it says so.
    if chips and wanted in ("auto", "tpu"):
        return {"TPU": chips}  # One process takes all the chips of a host.
    if wanted in ("gpu", "tpu"):
        raise InputError(
            f"learner_device is {wanted}, but no node of Ray has one that JAX can use. "
            "Add such a node first, or set learner_device=cpu."
        )
    return {}
