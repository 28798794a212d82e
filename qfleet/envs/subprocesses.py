"""Each copy of an environment in a process of its own."""

import contextlib
import functools
import multiprocessing
import os
import signal
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from qfleet.envs.arrays import MASK
from qfleet.envs.batched import GymnasiumVectorEnvs, Step, numbers
from qfleet.envs.dm import DISCOUNT
from qfleet.envs.spec import Observation, Spec
from qfleet.envs.worker import exit_with_parent

Maker = Callable[[], gymnasium.Env[Any, Any]]


class SubprocessEnvs(GymnasiumVectorEnvs):
    def __init__(self, makers: Sequence[Maker], spec: Spec) -> None:
        checked = [functools.partial(_Checked, make, spec, os.getpid()) for make in makers]
        with warnings.catch_warnings():
            # JAX warns of any fork, but these children only step environments.
            warnings.filterwarnings("ignore", message=".*fork.*")
            self._vector = AsyncVectorEnv(checked, autoreset_mode=AutoresetMode.NEXT_STEP)
        super().__init__(self._vector, spec)

    def reset(self, seed: int) -> Observation:
        with self._naming_deaths():
            return super().reset(seed)

    def step(self, actions: np.ndarray) -> Step:
        with self._naming_deaths():
            return super().step(actions)

    def close(self) -> None:
        try:
            super().close()
        except (EOFError, OSError):  # At a dead process, Gymnasium gives up on the others.
            self._vector.closed = True
            for process in self._vector.processes:
                process.kill()
                process.join()

    @contextlib.contextmanager
    def _naming_deaths(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            time.sleep(0.1)  # A pipe closes just before its process can be waited for.
            for index, process in enumerate(self._vector.processes):
                if process.exitcode:
                    raise ChildProcessError(
                        f"The process of environment {index} died with status {process.exitcode}."
                    ) from None
            raise


class _Checked(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Checks steps inside a subprocess, before shared memory hides which field was wrong."""

    def __init__(self, make: Maker, spec: Spec, run_pid: int) -> None:
        if os.getpid() != run_pid:  # Gymnasium also makes one in the parent, for its spaces.
            # Ctrl-C reaches the whole process group; the parent decides when this child ends.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            multiprocessing.current_process().daemon = False  # Or it could start no process.
            exit_with_parent(os.getppid())
        super().__init__(make())
        self._checks = spec

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        return observation, _needed(info)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._checks.stack([observation], [info])
        return observation, numbers([reward], "reward")[0], terminated, truncated, _needed(info)


def _needed(info: dict[str, Any]) -> dict[str, Any]:
    """Gymnasium batches every key by the first copy's type and shape, and fails on a misfit."""
    needed = {MASK: info[MASK]} if MASK in info else {}
    return needed | ({DISCOUNT: float(info[DISCOUNT])} if DISCOUNT in info else {})
