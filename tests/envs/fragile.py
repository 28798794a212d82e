"""An environment for workers, which fails when a file tells it to. It does not import JAX."""

import os
import signal
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np


class Fragile(gymnasium.Env):
    """Shows (episode, step), where the episode is a random number. Steps take `seconds`."""

    observation_space = gymnasium.spaces.Box(0, 2**24, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, folder, seconds=0.002):
        self.folder, self.seconds = Path(folder), seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.steps = self.np_random.integers(2**24), 0
        return np.array([self.episode, 0], np.float32), {}

    def step(self, action):
        (self.folder / f"pid-{os.getpid()}").write_text(str("jax" in sys.modules))
        time.sleep(self.seconds)
        for order in self.folder.glob("order-*"):
            self._obey(order)
        self.steps += 1
        shown = np.array([self.episode, self.steps], np.float32)
        return shown, 1.0, False, self.steps == 30, {}

    def _obey(self, order):
        try:
            if order.name != "order-always":
                order.unlink()
        except FileNotFoundError:  # Another worker has taken it.
            return
        if order.name == "order-hang":
            time.sleep(600)
        if order.name == "order-die":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ZeroDivisionError("the simulator broke")
