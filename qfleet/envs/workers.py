"""Environments in worker processes, as the process that acts sees them.

It is the one pool behind `vectorization=workers`, where each worker steps many copies, and
`vectorization=subprocess`, where each steps one. `worker_process.py` is the other end.
"""

import contextlib
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from qfleet.envs.batched import Step, joined
from qfleet.envs.metering import StepMeter
from qfleet.envs.spec import Observation, Spec
from qfleet.envs.timing import UNTIMED
from qfleet.envs.worker_process import MakeEnv, SharedRows, Unshared, shared_records
from qfleet.errors import InputError, RunError
from qfleet.system.hardware import usable_cores
from qfleet.system.pickling import pickled
from qfleet.system.restarts import Crash, RestartPolicy, cause_of_exit

T = TypeVar("T")

_SECONDS_PER_WORKER = 1e-4  # What each costs the parent in a step.
_MOST_PER_CORE = 8
_SECONDS_TO_CLOSE = 2
_LONGER_TO_START = 10
_SECONDS_FOR_LAST_WORDS = 0.5
# A new interpreter, since a forked one would hang in JAX, and share the learner's device.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from qfleet.envs.worker_process import serve; serve(*map(int, sys.argv[1:4]))"
)
_VARIABLES = {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": "1"}


class EpisodesLost(RunError):
    """A worker has been replaced, so the environments must be reset."""


class WorkerLimits(NamedTuple):
    """The settings that bound a pool's patience and its share of the machine."""

    step_timeout: float | None
    max_restarts: int
    actors: int  # How many step at once, and so share the cores.
    may_time_steps: bool = True  # That takes steps, at each start of a pool.


def worker_count(envs: int, cores: float, seconds: float, cpu_seconds: float) -> int:
    """How many workers to start, given one step's seconds by the clock and on the CPU.

    Steps that mostly wait leave room for several workers on a core.
    """
    per_core = min(_MOST_PER_CORE, max(1, int(seconds / max(cpu_seconds, 1e-9))))
    # A step of all takes envs * seconds / workers + workers * _SECONDS_PER_WORKER.
    quickest = math.sqrt(envs * seconds / _SECONDS_PER_WORKER)
    most = max(1, min(envs, round(quickest), int(cores * per_core)))
    return math.ceil(envs / math.ceil(envs / most))  # No more than shorten the longest share.


class WorkerEnvs:
    """A batch of environments that worker processes step into shared memory.

    Its two `groups` can be stepped apart, so that one steps while the other gets its actions. No
    result depends on the number of workers. With `one_each`, every copy has a worker to itself.
    """

    can_rest = True

    def __init__(
        self,
        make: MakeEnv,
        spec: Spec,
        count: int,
        seed: int,
        limits: WorkerLimits,
        one_each: bool = False,
        measured: Sequence[str] = (),
    ) -> None:
        self.count = count
        self.meter = StepMeter()
        job = pickled_job(make, spec, count, seed, measured)
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile())
            records, policy = shared_records(file, spec, count), RestartPolicy()
            self._workers: list[_WorkerLink] = []
            stack.callback(self._close_workers)
            first = _WorkerLink(0, job, file, limits, policy)
            self._workers.append(first)
            workers, own_generators = count, False
            if not one_each:
                workers, own_generators = self._fit_pool(first, limits)
            for index in range(1, workers):
                self._workers.append(_WorkerLink(index, job, file, limits, policy))
            halves = [x for x in (range(count // 2), range(count // 2, count)) if x]
            for index, worker in enumerate(self._workers):
                worker.open(_shares_of(index, workers, halves), own_generators)
            self.groups = [
                WorkerGroup(slice(x.start, x.stop), records, self._workers, self.meter)
                for x in halves
            ]
            self._resources = stack.pop_all()

    def reset(self, seed: int) -> Observation:
        return joined([group.reset(seed) for group in self.groups])

    def step(self, actions: np.ndarray) -> Step:
        for group in self.groups:
            group.send(actions[group.rows])
        return joined([group.step(actions[group.rows]) for group in self.groups])

    def rest(self, resting: np.ndarray) -> None:
        for group in self.groups:
            group.rest(resting[group.rows])

    def close(self) -> None:
        self._resources.close()

    def _fit_pool(self, first: "_WorkerLink", limits: WorkerLimits) -> tuple[int, bool]:
        """How many workers to start, and whether each copy needs global generators of its own.

        Without its own, what a copy draws would depend on which others share its worker.
        """
        cores = usable_cores() / limits.actors
        if not limits.may_time_steps:
            return max(1, min(self.count, int(cores))), True
        seconds, cpu_seconds, steps = first.ask("time_steps")
        self.meter.add(steps)
        workers = worker_count(self.count, cores, seconds, cpu_seconds)
        return workers, first.ask("trial_used_global_generators")

    def _close_workers(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for worker in self._workers:
            worker.stop()
        for worker in self._workers:
            worker.end(deadline)


def run_in_a_worker(
    trial: Callable[[MakeEnv, Spec], T], make: MakeEnv, spec: Spec, limits: WorkerLimits
) -> T | None:
    """Calls `trial` in a process of its own, which a step may crash. None if it fails there."""
    with contextlib.suppress(InputError, RunError), tempfile.TemporaryFile() as file:
        job, limits = pickled_job(make, spec, 1, 0), limits._replace(max_restarts=0)
        worker = _WorkerLink(0, job, file, limits, RestartPolicy())
        try:
            return worker.ask("run_trial", trial)
        finally:
            worker.end(time.monotonic() + _SECONDS_TO_CLOSE)
    return None


class WorkerGroup:
    """Some `rows` of the environments. `send` starts a step, and `step` waits for it."""

    can_rest = True

    def __init__(
        self, rows: slice, records: np.ndarray, workers: list["_WorkerLink"], meter: StepMeter
    ) -> None:
        self.meter = meter
        self.rows = rows
        self.count = rows.stop - rows.start
        self._shared = SharedRows.of(records[rows])
        self._workers = [worker for worker in workers if rows.start in worker.shares]
        self._is_stepping = False

    def reset(self, seed: int) -> Observation:
        self._shared.resting[:], self._is_stepping = False, False
        for worker in self._workers:
            worker.reset(self.rows.start, seed)
        for worker in self._workers:
            worker.await_reset()
        return self._observation(self._unshared())

    def rest(self, resting: np.ndarray) -> None:
        self._shared.resting[:] = resting

    def send(self, actions: np.ndarray) -> None:
        self.meter.add(self.count - int(np.count_nonzero(self._shared.resting)))
        self._shared.action[:], self._is_stepping = actions, True
        for worker in self._workers:
            worker.step(self.rows.start)

    def step(self, actions: np.ndarray) -> Step:
        if not self._is_stepping:
            self.send(actions)
        self._is_stepping = False
        for worker in self._workers:
            worker.await_step()
        shared, ended, final = self._shared, self._shared.ended.copy(), None
        sent, events, amounts = self._unshared(), None, None
        if ended.any():
            final = {name: x[ended] for name, x in shared.final_observation.items()}
            final |= _in_order([(x.ended, x.final_observation) for x in sent if len(x.ended)])
        if sent and sent[0].events:
            by_number = {n: x for y in sent for n, x in zip(y.numbers, y.events or (), strict=True)}
            events = [by_number[number] for number in sorted(by_number)]
        if sent and sent[0].amounts is not None:
            amounts = _in_order([(x.numbers, x.amounts) for x in sent])
        duration = None if (shared.duration == UNTIMED).all() else shared.duration.copy()
        taken, reward, discount = shared.taken.copy(), shared.reward.copy(), shared.discount.copy()
        observation = self._observation(sent)
        return Step(
            observation, ended, taken, reward, discount, ended, final, duration, events, amounts
        )

    def close(self) -> None:
        """Does nothing, since the workers belong to the whole batch."""

    def _unshared(self) -> list[Unshared]:
        group = self.rows.start
        return [worker.unshared.pop(group) for worker in self._workers if group in worker.unshared]

    def _observation(self, sent: list[Unshared]) -> Observation:
        shared = {name: x.copy() for name, x in self._shared.observation.items()}
        return shared | _in_order([(x.numbers, x.observation) for x in sent])


def _in_order(parts: list[tuple[np.ndarray, Any]]) -> Any:
    """Several workers' observations or arrays as one, by the numbers of their environments."""
    if not parts:
        return {}
    numbers, sent = zip(*parts, strict=True)
    order, whole = np.concatenate(numbers).argsort(), joined(sent)
    return (
        {name: x[order] for name, x in whole.items()} if isinstance(whole, dict) else whole[order]
    )


def pickled_job(
    make: MakeEnv, spec: Spec, count: int, seed: int, measured: Sequence[str] = ()
) -> bytes:
    """What a worker is sent first. Refuses an environment that cannot be pickled."""
    remedy = "use vectorization=sync, with max_copies=1 if a process can hold only one copy"
    return pickled((make, spec, count, seed, measured), "env, env_kwargs or rule", remedy)


def _shares_of(worker: int, workers: int, groups: list[range]) -> dict[int, range]:
    """A worker's environments in each group where it has any. They are dealt out in turn."""
    shares = {}
    for group in groups:
        share = group[(worker - group.start) % workers :: workers]
        if share:
            shares[group.start] = share
    return shares


class _WorkerLink:
    """One worker process: its commands, which it answers in order, its time-outs and restarts."""

    def __init__(
        self, index: int, job: bytes, file: BinaryIO, limits: WorkerLimits, policy: RestartPolicy
    ) -> None:
        self._index, self._job, self._file = index, job, file
        self._limits, self._policy = limits, policy
        self.shares: dict[int, range] = {}  # Its environments' numbers in each group.
        self.unshared: dict[int, Unshared] = {}  # The latest, for each group.
        self._own_generators = False
        self._seeds: dict[int, int] = {}
        self._start()

    def ask(self, *command: Any) -> Any:
        """The answer to a command, which is sent again if the worker had to be restarted."""
        while True:
            self._send(*command)
            if answers := self._await_all():
                return answers[-1]

    def open(self, shares: dict[int, range], own_generators: bool) -> None:
        self.shares, self._own_generators = shares, own_generators
        self._send("open", shares, own_generators)

    def reset(self, group: int, seed: int) -> None:
        self._seeds[group] = seed
        self._send("reset", group, seed)

    def await_reset(self) -> None:
        while not self._await_all():
            pass

    def step(self, group: int) -> None:
        self._send("step", group)

    def await_step(self) -> None:
        try:
            self._answer(1)
        except Crash as crash:
            self._restart(crash)
            raise EpisodesLost(f"The {self._name} failed in the middle of an episode.") from None

    def stop(self) -> None:
        self._answers.close()
        self._link.close()

    def end(self, deadline: float) -> None:
        """Gives the worker until the deadline to close its environments, and then kills it."""
        self.stop()
        if self._process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(max(0, deadline - time.monotonic()))
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # With what its simulators started.
            self._process.wait()

    @property
    def _name(self) -> str:
        numbers = [str(number) for share in self.shares.values() for number in share]
        if not numbers:
            return f"worker {self._index}"
        if len(numbers) > 4:
            numbers = [*numbers[:2], "...", numbers[-1]]
        return f"worker {self._index} (environments {', '.join(numbers)})"

    def _start(self) -> None:
        self._link, far_end = socket.socketpair()
        self._answers = self._link.makefile("rb")
        with far_end:
            handed = far_end.fileno(), self._file.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, [*handed, os.getpid(), *sys.path])],
                stdin=subprocess.DEVNULL,
                env={"OMP_NUM_THREADS": "1", **os.environ, **_VARIABLES},
                pass_fds=handed,
                start_new_session=True,  # Ctrl-C is for the parent, which decides when it ends.
            )
        self._owed = 0
        self._send("load", self._job)

    def _restart(self, crash: Crash) -> None:
        self.end(time.monotonic() + _SECONDS_FOR_LAST_WORDS)
        cause = str(crash) or cause_of_exit(self._process.returncode)
        self._policy.allow(self._name, self._limits.max_restarts, Crash(cause))
        self._start()
        self.open(self.shares, self._own_generators)
        for group, seed in self._seeds.items():  # The parent may have reset one group already.
            self.reset(group, seed)

    def _send(self, *command: Any) -> None:
        self._owed += 1
        with contextlib.suppress(OSError):  # Its death shows when its answer is awaited.
            self._link.sendall(pickle.dumps(command))

    def _await_all(self) -> list[Any]:
        """The answers that it owes, or none if it had to be restarted."""
        try:
            return [self._answer(_LONGER_TO_START) for _ in range(self._owed)]
        except Crash as crash:
            self._restart(crash)
            return []

    def _answer(self, patience: float) -> Any:
        """The next answer, within `patience` times the time-out of a step."""
        timeout = self._limits.step_timeout
        seconds = None if timeout is None else timeout * patience
        if seconds != self._link.gettimeout():
            self._link.settimeout(seconds)
        try:
            answer = pickle.load(self._answers)
        except TimeoutError:
            os.kill(self._process.pid, signal.SIGUSR1)
            cause = f"It hung for {seconds:g} s (see step_timeout), at the place above."
            raise Crash(cause) from None
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            raise Crash from None
        self._owed -= 1
        if isinstance(answer, Exception):
            raise answer
        if isinstance(answer, Unshared):
            self.unshared[answer.group] = answer
        return answer
