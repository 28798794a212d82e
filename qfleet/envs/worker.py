"""A worker's process, which steps its share of the environments into shared memory."""

import faulthandler
import os
import pickle
import signal
import statistics
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any, BinaryIO

import numpy as np

from qfleet.envs.arrays import MASK, SpecError
from qfleet.envs.batched import SyncEnvs
from qfleet.envs.spec import Spec
from qfleet.errors import InputError
from qfleet.seeds import derive_seed
from qfleet.system.restarts import Crash

_MOST_TRIAL_STEPS, _TRIAL_SECONDS = 20, 0.1


def shared_rows(file: BinaryIO, spec: Spec, count: int) -> np.ndarray:
    """A record for each environment, with its action and the fields of a `Step`."""
    observation = [(name, *array) for name, array in spec.arrays().items()]
    fields: list[Any] = [("action", "i8", spec.choices[:-1]), ("reward", "f8"), ("discount", "f8")]
    fields += [("observation", observation), ("final_observation", observation), ("ended", "?")]
    dtype = np.dtype(fields, align=True)
    file.truncate(count * dtype.itemsize)
    return np.asarray(np.memmap(file, dtype, "r+", shape=count))


def exit_with_parent(parent: int) -> None:
    """A stuck simulator would otherwise outlive a killed run, and hold its directory's lock."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)  # With whatever its simulators started.
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class _Worker:
    """Each method is a command of the parent's. A group is named by its first row."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._groups: dict[int, tuple[list[int], SyncEnvs]] = {}

    def load(self, job: bytes) -> None:
        self._make: Callable[[int], Any]
        self._make, self._spec, count, self._seed = pickle.loads(job)
        self._rows = shared_rows(self._file, self._spec, count)

    def time_steps(self) -> tuple[float, float]:
        """A step's seconds by the clock and on the CPU, from random play in one further copy."""
        random = np.random.default_rng(self._seed)
        costs: list[tuple[float, float]] = []
        with closing(SyncEnvs([self._make(self._seed)], self._spec)) as envs:
            observation, end = envs.reset(self._seed), time.perf_counter() + _TRIAL_SECONDS
            while not costs or (len(costs) < _MOST_TRIAL_STEPS and time.perf_counter() < end):
                allowed = observation.get(MASK, self._spec.actions.exists)
                actions = (allowed + random.random((1, *self._spec.choices))).argmax(-1)
                clock, cpu = time.perf_counter(), time.process_time()
                observation = envs.step(actions).observation
                costs.append((time.perf_counter() - clock, time.process_time() - cpu))
        clock, cpu = map(statistics.median, zip(*costs, strict=True))
        return clock, cpu

    def open(self, shares: dict[int, list[int]]) -> None:
        for group, numbers in shares.items():
            envs = [self._make(derive_seed(self._seed, "make", number)) for number in numbers]
            self._groups[group] = numbers, SyncEnvs(envs, self._spec, numbers=numbers)

    def reset(self, group: int, seed: int) -> None:
        numbers, envs = self._groups[group]
        for name, array in envs.reset(seed).items():
            self._rows["observation"][name][numbers] = array

    def step(self, group: int) -> None:
        rows, (numbers, envs) = self._rows, self._groups[group]
        step = envs.step(rows["action"][numbers])
        for name in ("reward", "discount", "ended"):
            rows[name][numbers] = getattr(step, name)
        for name, array in step.observation.items():
            rows["observation"][name][numbers] = array
        for name, array in (step.final_observation or {}).items():
            rows["final_observation"][name][np.compress(step.ended, numbers)] = array

    def close(self) -> None:
        for _, envs in self._groups.values():
            envs.close()


def serve(link: int, memory: int, parent: int) -> None:
    """Takes two file descriptors. It ends when the parent closes the first."""
    exit_with_parent(parent)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=False)  # To show where it hangs.
    connection, worker = Connection(link), _Worker(os.fdopen(memory, "r+b"))
    for descriptor in (link, memory):  # Or a simulator's own process would hide this one's death.
        os.set_inheritable(descriptor, False)
    with closing(worker), suppress(EOFError, ConnectionError):
        while True:
            command, *arguments = connection.recv()
            try:
                answer = getattr(worker, command)(*arguments)
            except (InputError, SpecError) as error:
                answer = error
            except Exception:
                answer = Crash(traceback.format_exc().rstrip())
            sys.stdout.flush()
            connection.send(answer)
