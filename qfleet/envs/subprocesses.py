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
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from qfleet.envs.batched import GymnasiumVectorEnvs, Step, SyncEnvs
from qfleet.envs.dm import DISCOUNT, NO_TURN
from qfleet.envs.spec import Observation, Spec
from qfleet.envs.stalls import reporting_stalls
from qfleet.envs.worker import exit_with_parent
from qfleet.seeds import seed_global_generators

Maker = Callable[[int], gymnasium.Env[Any, Any]]
_FORKED = " Its process is a fork, in which libraries with threads hang. Try vectorization=workers."


class SubprocessEnvs(GymnasiumVectorEnvs):
    def __init__(
        self, make: Maker, seeds: Sequence[int], spec: Spec, timeout: float | None
    ) -> None:
        flat = [functools.partial(_Flat, make, seed, spec, os.getpid(), timeout) for seed in seeds]
        with warnings.catch_warnings():
            # JAX warns of any fork, but these children only step environments.
            warnings.filterwarnings("ignore", message=".*fork.*")
            self._vector = AsyncVectorEnv(flat, autoreset_mode=AutoresetMode.NEXT_STEP)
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

    def _own(self, actions: np.ndarray) -> Any:
        return actions

    def _flatten(self, nest: Any, info: Any) -> Observation:
        return dict(nest)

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


class _Flat(gymnasium.Env[Any, Any]):
    """Takes indices and shows checked arrays, so that Gymnasium has nothing odd to batch."""

    def __init__(
        self, make: Maker, seed: int, spec: Spec, run_pid: int, timeout: float | None
    ) -> None:
        arrays = spec.arrays().items()
        self.observation_space = spaces.Dict(
            {name: spaces.Box(0, 1, shape, np.dtype(kind).type) for name, (kind, shape) in arrays}
        )
        self.action_space = spaces.Box(0, 1, spec.choices[:-1], np.int64)
        self._resources = contextlib.ExitStack()
        self._env: Any = None
        if os.getpid() == run_pid:  # Gymnasium also makes one in the parent, for its spaces.
            return
        # These may reach the whole process group; the parent decides when this child ends.
        for kind in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
            signal.signal(kind, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        multiprocessing.current_process().daemon = False  # Or it could start no process.
        exit_with_parent(os.getppid())
        seed_global_generators(seed)
        self._resources.enter_context(reporting_stalls(timeout, _FORKED))
        self._make, self._spec = functools.partial(make, seed), spec

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if self._env is None:  # Only now, since Gymnasium passes on no error of a constructor.
            self._env = self._resources.enter_context(contextlib.closing(self._make()))
            self._one = SyncEnvs([self._env], self._spec, resets=False)
        return _only_row(self._one.stack_resets([self._env.reset(seed=seed)])), {}

    def step(self, action: Any) -> Any:
        step = self._one.step(np.asarray(action)[None])
        info = {DISCOUNT: step.discount[0]}
        if not step.taken[0]:
            info[NO_TURN] = True
        return _only_row(step.observation), step.reward[0], False, step.ended[0], info

    def close(self) -> None:
        self._resources.close()


def _only_row(observation: Observation) -> Observation:
    return {name: x[0] for name, x in observation.items()}
