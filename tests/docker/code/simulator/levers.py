"""An environment that files in its container's /tmp can make hang or leak."""

import os
import time
from pathlib import Path

import gymnasium
import iniconfig  # Not in the image, unless QFLEET_PACKAGES names it.
import numpy as np

_RULES = iniconfig.IniConfig("rules", "[episode]\nsteps = 10")
_MEGABYTES_TO_LEAK = 3000


class Levers(gymnasium.Env):
    """Pull the lever that is lit. Random play scores 5 of 10."""

    observation_space = gymnasium.spaces.Discrete(2)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._lit, self._left = self.np_random.integers(2), int(_RULES["episode"]["steps"])
        return self._lit, {}

    def step(self, action):
        time.sleep(0.01)  # Leaves the cores to the containers that are starting.
        Path("/tmp/stepped").touch()
        while Path("/tmp/hang").exists():
            Path("/tmp/hanging").touch()
            time.sleep(0.1)
        _leak_if_told()
        reward, self._lit = float(action == self._lit), self.np_random.integers(2)
        self._left -= 1
        return self._lit, reward, self._left == 0, False, {}


def _leak_if_told():
    try:
        Path("/tmp/leak").rename(f"/tmp/leaking-{os.getpid()}")
    except FileNotFoundError:
        return
    leaked = [np.ones(2**20, np.uint8) for _ in range(_MEGABYTES_TO_LEAK)]
    Path("/tmp/survived").write_text(str(len(leaked)))
