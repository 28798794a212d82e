"""Environments that sleep for 10 ms in each step, so that two cores can host many actors."""

import os
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import psutil


class Slow(gymnasium.Env):
    """Does nothing else, but name a file in `roll` after each process that steps it."""

    observation_space = gymnasium.spaces.Box(0, 1, (4,))
    action_space = gymnasium.spaces.Discrete(2)
    states = np.random.default_rng(0).random((201, 4), np.float32)

    def __init__(self, roll: str | None = None) -> None:
        self._roll = roll

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        self.steps = 0
        return self.states[0], {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        if self._roll:
            Path(self._roll, str(os.getpid())).touch()
            self._roll = None
        time.sleep(0.01)
        self.steps += 1
        return self.states[self.steps], action, self.steps == 200, False, {}


class SlowCatch(gymnasium.Env):
    """A ball falls down a random column, and a paddle earns 1 for catching it, or -1.

    No policy catches them all by luck, as one may balance CartPole, so the time to a score shows
    how fast experience comes. It sleeps only in Ray's actors, so that a score comes soon after the
    policy that earns it.
    """

    ROWS, COLUMNS = 10, 7
    observation_space = gymnasium.spaces.Box(0, 1, (ROWS * COLUMNS,))
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self) -> None:
        self._is_slow = psutil.Process().cmdline()[0].startswith("ray::Actor")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._row, self._column = 0, int(self.np_random.integers(self.COLUMNS))
        self._paddle = self.COLUMNS // 2
        return self._board(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        if self._is_slow:
            time.sleep(0.01)
        self._paddle = min(max(self._paddle + action - 1, 0), self.COLUMNS - 1)
        self._row += 1
        has_landed = self._row == self.ROWS - 1
        reward = has_landed * (1.0 if self._paddle == self._column else -1.0)
        return self._board(), reward, has_landed, False, {}

    def _board(self) -> np.ndarray:
        board = np.zeros((self.ROWS, self.COLUMNS), np.float32)
        board[self._row, self._column] = board[-1, self._paddle] = 1
        return board.ravel()
