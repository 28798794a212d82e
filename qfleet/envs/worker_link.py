"""One worker, as its parent sees it: commands, answers, time-outs and restarts."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from typing import Any, BinaryIO, NamedTuple

from qfleet.errors import RunError
from qfleet.system.restarts import Crash, RestartPolicy, cause_of_exit

_LONGER_TO_START = 10
_SECONDS_FOR_LAST_WORDS = 0.5
# A new interpreter, since a forked one would hang in JAX, and share the learner's device.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from qfleet.envs.worker import serve; serve(*map(int, sys.argv[1:4]))"
)
_VARIABLES = {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": "1"}


class EpisodesLost(RunError):
    """A worker has been replaced, so the environments must be reset."""


class Limits(NamedTuple):
    step_timeout: float | None
    max_restarts: int
    actors: int  # That step at once, and so share the cores.


class WorkerLink:
    """The worker answers each command, in order."""

    def __init__(
        self, index: int, job: bytes, file: BinaryIO, limits: Limits, policy: RestartPolicy
    ) -> None:
        self._index, self._job, self._file = index, job, file
        self._limits, self._policy = limits, policy
        self.shares: dict[int, range] = {}  # Its environments' numbers in each group.
        self._own_generators = False
        self._seeds: dict[int, int] = {}
        self._start()

    def ask(self, question: str) -> Any:
        self._send(question)
        while not (answers := self._await_all()):
            self._send(question)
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
        """It has until the deadline to close its environments."""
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
        shown = ", ".join(numbers if len(numbers) <= 4 else [*numbers[:2], "...", numbers[-1]])
        return f"worker {self._index}" + f" (environments {shown})" * bool(numbers)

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
        seconds = self._limits.step_timeout and self._limits.step_timeout * patience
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
        return answer
