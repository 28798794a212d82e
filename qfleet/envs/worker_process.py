"""The program of a worker process, which steps its share of the environments into shared memory.

A run may start one for each environment, so this imports little, and no JAX.
"""

import faulthandler
import os
import pickle
import random
import signal
import socket
import statistics
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from qfleet.envs.arrays import SpecError
from qfleet.envs.batched import SyncEnvs
from qfleet.envs.ragged import is_ragged
from qfleet.envs.seeding import OwnGenerators
from qfleet.envs.spec import Observation, Spec
from qfleet.envs.timing import UNTIMED, Events
from qfleet.errors import InputError
from qfleet.seeds import derive_seed, seed_global_generators
from qfleet.system.output import outliving_readers
from qfleet.system.restarts import Crash

MakeEnv = Callable[[int], Any]  # Makes one copy from a seed.
_MOST_TRIAL_STEPS, _TRIAL_SECONDS = 20, 0.1


class SharedRows(NamedTuple):
    """Views of shared memory, with a row for each of some environments."""

    action: np.ndarray
    resting: np.ndarray
    reward: np.ndarray
    discount: np.ndarray
    duration: np.ndarray
    ended: np.ndarray
    taken: np.ndarray
    observation: Observation
    final_observation: Observation

    @classmethod
    def of(cls, records: np.ndarray) -> "SharedRows":
        views: list[Any] = []
        for field in cls._fields:
            view = records[field]
            names = view.dtype.names  # An observation is itself a record.
            views.append(view if names is None else {name: view[name] for name in names})
        return cls._make(views)


class Unshared(NamedTuple):
    """What a worker sends with its answer, since it has no fixed size."""

    group: int
    numbers: np.ndarray  # Of the worker's environments in that group.
    observation: Observation  # The ragged arrays.
    ended: np.ndarray  # The numbers of those that have a final observation.
    final_observation: Observation
    events: list[Events] | None = None
    amounts: np.ndarray | None = None


def shared_records(file: BinaryIO, spec: Spec, count: int) -> np.ndarray:
    """Maps the file as a record for each environment, with the fields of `SharedRows`."""
    observation = [(name, *x) for name, x in spec.arrays().items() if not is_ragged(x[1])]
    fields: list[Any] = [("action", "i8", spec.choices[:-1]), ("reward", "f8"), ("discount", "f8")]
    fields += [("observation", observation), ("final_observation", observation)]
    fields += [("duration", "f8"), ("ended", "?"), ("taken", "?"), ("resting", "?")]
    dtype = np.dtype(fields, align=True)
    file.truncate(count * dtype.itemsize)
    return np.asarray(np.memmap(file, dtype, "r+", shape=count))


def _exit_with_parent(parent: int) -> None:
    """Ends this process when the parent has gone, or a stuck simulator would outlive its run."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)  # With whatever its simulators started.
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class _WorkerCommands:
    """The commands that the parent can send, a method for each. A group goes by its first row."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._groups: dict[int, tuple[SharedRows, SyncEnvs]] = {}
        self._shares: dict[int, range] = {}

    def load(self, job: bytes) -> None:
        self._make: MakeEnv
        self._make, self._spec, count, self._seed, self._measured = pickle.loads(job)
        self._records = shared_records(self._file, self._spec, count)

    def time_steps(self) -> tuple[float, float, int]:
        """A step's seconds by the clock and on the CPU, and how many one further copy took."""
        seed_global_generators(derive_seed(self._seed, "trial"))
        rng = np.random.default_rng(self._seed)
        costs: list[tuple[float, float]] = []
        with closing(SyncEnvs([self._make(self._seed)], self._spec)) as envs:
            observation, end = envs.reset(self._seed), time.perf_counter() + _TRIAL_SECONDS
            while not costs or (len(costs) < _MOST_TRIAL_STEPS and time.perf_counter() < end):
                actions = self._spec.random_actions(observation, rng)
                clock, cpu = time.perf_counter(), time.process_time()
                observation = envs.step(actions).observation
                costs.append((time.perf_counter() - clock, time.process_time() - cpu))
        clock, cpu = map(statistics.median, zip(*costs, strict=True))
        return clock, cpu, len(costs)

    def trial_used_global_generators(self) -> bool:
        """Whether the copy that `time_steps` played drew from them."""
        following = np.random.random(), random.random()
        seed_global_generators(derive_seed(self._seed, "trial"))
        return following != (np.random.random(), random.random())

    def run_trial(self, trial: Callable[[MakeEnv, Spec], Any]) -> Any:
        return trial(self._make, self._spec)

    def open(self, shares: dict[int, range], own_generators: bool) -> None:
        seed_global_generators(derive_seed(self._seed, "worker", *(x[0] for x in shares.values())))
        self._shares = shares
        make: Any = partial(OwnGenerators, self._make) if own_generators else self._make
        for group, numbers in shares.items():
            envs = [make(derive_seed(self._seed, "make", number)) for number in numbers]
            rows = SharedRows.of(self._records[numbers.start : numbers.stop : numbers.step])
            batch = SyncEnvs(envs, self._spec, numbers=numbers, measured=self._measured)
            self._groups[group] = rows, batch

    def reset(self, group: int, seed: int) -> Unshared | None:
        rows, envs = self._groups[group]
        ragged = _share(envs.reset(seed), rows.observation, slice(None))
        numbers = np.array(self._shares[group])
        return Unshared(group, numbers, ragged, numbers[:0], {}) if ragged else None

    def step(self, group: int) -> Unshared | None:
        rows, envs = self._groups[group]
        envs.rest(rows.resting)
        step = envs.step(rows.action)
        rows.reward[:], rows.discount[:], rows.ended[:] = step.reward, step.discount, step.ended
        rows.taken[:] = step.taken
        rows.duration[:] = UNTIMED if step.duration is None else step.duration
        ragged = _share(step.observation, rows.observation, slice(None))
        final = _share(step.final_observation or {}, rows.final_observation, step.ended)
        if not (ragged or step.events or self._measured):
            return None
        numbers = np.array(self._shares[group])
        return Unshared(
            group, numbers, ragged, numbers[step.ended], final, step.events, step.amounts
        )

    def close(self) -> None:
        for _, envs in self._groups.values():
            envs.close()


def _share(observation: Observation, shared: Observation, rows: Any) -> Observation:
    """Copies the arrays that have a place in shared memory, and gives the others."""
    others = {}
    for name, array in observation.items():
        if name in shared:
            shared[name][rows] = array
        else:
            others[name] = array
    return others


@outliving_readers()
def serve(link: int, memory: int, parent: int) -> None:
    """Answers commands until the parent closes `link`. That and `memory` are file descriptors."""
    _exit_with_parent(parent)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=False)  # To show where it hangs.
    connection, worker = socket.socket(fileno=link), _WorkerCommands(os.fdopen(memory, "r+b"))
    commands = open(link, "rb", closefd=False)  # noqa: SIM115
    for descriptor in (link, memory):  # Or a simulator's own process would hide this one's death.
        os.set_inheritable(descriptor, False)
    with closing(worker), suppress(EOFError, ConnectionError):
        while True:
            command, *arguments = pickle.load(commands)
            try:
                answer = getattr(worker, command)(*arguments)
            except (InputError, SpecError) as error:
                answer = error
            except Exception:
                answer = Crash(traceback.format_exc().rstrip())
            sys.stdout.flush()
            connection.sendall(pickle.dumps(answer))
