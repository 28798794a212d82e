"""Environments that sleep for 10 ms in each step, so that two cores can host many actors."""

import time
from typing import Any

import gymnasium
import numpy as np
import psutil


class Slow(gymnasium.Env):
    """Does nothing else."""

    observation_space = gymnasium.spaces.Box(0, 1, (4,))
    action_space = gymnasium.spaces.Discrete(2)
    states = np.random.default_rng(0).random((201, 4), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        self.steps = 0
        return self.states[0], {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        time.sleep(0.01)
        self.steps += 1
        return self.states[self.steps], action, self.steps == 200, False, {}


class SlowCartPole(gymnasium.Wrapper):
    """It sleeps only in Ray's actors, so that a score comes soon after the policy that earns it."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1", disable_env_checker=True))
        self._seconds = 0.01 * psutil.Process().cmdline()[0].startswith("ray::Actor")

    def step(self, action: int) -> tuple[Any, ...]:
        if self._seconds:
            time.sleep(self._seconds)
        return self.env.step(action)
