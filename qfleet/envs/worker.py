"""A worker's process, which steps its share of the environments into shared memory."""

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
from qfleet.envs.global_generators import OwnGenerators
from qfleet.envs.sharing import share_a_simulator
from qfleet.envs.spec import Observation, Spec
from qfleet.envs.trials import refusal_after_trials
from qfleet.errors import InputError
from qfleet.seeds import derive_seed, seed_global_generators
from qfleet.system.output import outliving_readers
from qfleet.system.restarts import Crash

_MOST_TRIAL_STEPS, _TRIAL_SECONDS = 20, 0.1
_STEPS_TO_IMPORT = 3


class Rows(NamedTuple):
    """Views of shared memory, with a row for each of some environments."""

    action: np.ndarray
    reward: np.ndarray
    discount: np.ndarray
    ended: np.ndarray
    taken: np.ndarray
    observation: Observation
    final_observation: Observation

    @classmethod
    def of(cls, records: np.ndarray) -> "Rows":
        parts = (records[field] for field in cls._fields)
        return cls._make({n: x[n] for n in x.dtype.names} if x.dtype.names else x for x in parts)


def shared_records(file: BinaryIO, spec: Spec, count: int) -> np.ndarray:
    """One for each environment, with the fields of `Rows`."""
    observation = [(name, *array) for name, array in spec.arrays().items()]
    fields: list[Any] = [("action", "i8", spec.choices[:-1]), ("reward", "f8"), ("discount", "f8")]
    fields += [("observation", observation), ("final_observation", observation)]
    fields += [("ended", "?"), ("taken", "?")]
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
        self._groups: dict[int, tuple[Rows, SyncEnvs]] = {}

    def load(self, job: bytes) -> None:
        self._make: Callable[[int], Any]
        self._make, self._spec, count, self._seed = pickle.loads(job)
        self._records = shared_records(self._file, self._spec, count)

    def time_steps(self, most: int = _MOST_TRIAL_STEPS) -> tuple[float, float]:
        """A step's seconds by the clock and on the CPU, from random play in one further copy."""
        seed_global_generators(derive_seed(self._seed, "trial"))
        rng = np.random.default_rng(self._seed)
        costs: list[tuple[float, float]] = []
        with closing(SyncEnvs([self._make(self._seed)], self._spec)) as envs:
            observation, end = envs.reset(self._seed), time.perf_counter() + _TRIAL_SECONDS
            while not costs or (len(costs) < most and time.perf_counter() < end):
                actions = self._spec.random_actions(observation, rng)
                clock, cpu = time.perf_counter(), time.process_time()
                observation = envs.step(actions).observation
                costs.append((time.perf_counter() - clock, time.process_time() - cpu))
        clock, cpu = map(statistics.median, zip(*costs, strict=True))
        return clock, cpu

    def trial_used_global_generators(self) -> bool:
        following = np.random.random(), random.random()
        seed_global_generators(derive_seed(self._seed, "trial"))
        return following != (np.random.random(), random.random())

    def imports_jax(self) -> bool:
        self.time_steps(_STEPS_TO_IMPORT)
        return "jax" in sys.modules

    def shares_a_simulator(self) -> bool:
        with closing(self._make(0)) as watched, closing(self._make(0)) as other:
            return share_a_simulator(watched, other, self._spec)

    def refusal_after_trials(self) -> str | None:
        return refusal_after_trials(partial(self._make, 0), self._spec)

    def open(self, shares: dict[int, range], own_generators: bool) -> None:
        seed_global_generators(derive_seed(self._seed, "worker", *(x[0] for x in shares.values())))
        make: Any = partial(OwnGenerators, self._make) if own_generators else self._make
        for group, numbers in shares.items():
            envs = [make(derive_seed(self._seed, "make", number)) for number in numbers]
            rows = Rows.of(self._records[numbers.start : numbers.stop : numbers.step])
            self._groups[group] = rows, SyncEnvs(envs, self._spec, numbers=numbers)

    def reset(self, group: int, seed: int) -> None:
        rows, envs = self._groups[group]
        for name, array in envs.reset(seed).items():
            rows.observation[name][:] = array

    def step(self, group: int) -> None:
        rows, envs = self._groups[group]
        step = envs.step(rows.action)
        rows.reward[:], rows.discount[:], rows.ended[:] = step.reward, step.discount, step.ended
        rows.taken[:] = step.taken
        for name, array in step.observation.items():
            rows.observation[name][:] = array
        for name, array in (step.final_observation or {}).items():
            rows.final_observation[name][step.ended] = array

    def close(self) -> None:
        for _, envs in self._groups.values():
            envs.close()


@outliving_readers()
def serve(link: int, memory: int, parent: int) -> None:
    """Takes two file descriptors. It ends when the parent closes the first."""
    exit_with_parent(parent)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=False)  # To show where it hangs.
    connection, worker = socket.socket(fileno=link), _Worker(os.fdopen(memory, "r+b"))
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
