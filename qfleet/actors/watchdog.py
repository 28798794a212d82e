"""Ends a process whose environments hang, so that its launcher can start it again."""

import faulthandler
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from qfleet.envs.batched import BatchedEnv, Step
from qfleet.envs.spec import Observation
from qfleet.errors import notify

T = TypeVar("T")

_LONGER_TO_START = 10
_SPARE_SECONDS = 10


class _Call(NamedTuple):
    thread: int
    deadline: float


class WatchedEnvs:
    """Only time inside the environments counts: waiting for the learner is no hang.

    `on_progress` is called whenever they have answered.
    """

    def __init__(
        self,
        make: Callable[[], BatchedEnv],
        timeout: float | None,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._timeout, self._on_progress = timeout or math.inf, on_progress
        self._call: _Call | None = None
        self._closed = threading.Event()
        self._arming = threading.Lock()
        self._has_started = False
        if timeout:
            threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        try:
            self._envs = self._timed(make)
        except BaseException:
            self._stop_watching()
            raise
        self.count = self._envs.count

    def reset(self, seed: int) -> Observation:
        observation = self._timed(self._envs.reset, seed)
        self._has_started = True
        return observation

    def step(self, actions: np.ndarray) -> Step:
        return self._timed(self._envs.step, actions)

    def close(self) -> None:
        try:
            self._timed(self._envs.close)
        finally:
            self._stop_watching()

    @property
    def _limit(self) -> float:
        return self._timeout * (1 if self._has_started else _LONGER_TO_START)

    def _timed(self, function: Callable[..., T], *arguments: Any) -> T:
        self._call = _Call(threading.get_ident(), time.monotonic() + self._limit)
        try:
            return function(*arguments)
        finally:
            self._call = None
            self._on_progress()

    def _watch(self) -> None:
        while self._put_off_backstop():
            if (call := self._call) and time.monotonic() > call.deadline:
                stack = "".join(traceback.format_stack(sys._current_frames()[call.thread], 8))
                notify(f"An environment hung for {self._limit:g} s (see step_timeout) in:", stack)
                os._exit(1)
            self._closed.wait(min(_SPARE_SECONDS, self._timeout) / 4)

    def _put_off_backstop(self) -> bool:
        """Native code that hangs with the GIL held stops this thread too, but not this timer."""
        with self._arming:
            if not self._closed.is_set():
                faulthandler.dump_traceback_later(self._limit + _SPARE_SECONDS, exit=True, file=2)
            return not self._closed.is_set()

    def _stop_watching(self) -> None:
        with self._arming:
            self._closed.set()
            faulthandler.cancel_dump_traceback_later()
