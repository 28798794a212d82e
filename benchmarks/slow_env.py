"""An environment that does nothing but sleep for 10 ms, so that two cores can host many actors."""

import time
from typing import Any

import gymnasium
import numpy as np


class Slow(gymnasium.Env):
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
