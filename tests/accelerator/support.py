"""Runs Python where JAX's default device is not the host's CPU."""

import os
from pathlib import Path

import gymnasium
import numpy as np

from tests.support import ROOT, Command

EAGER = """
import gymnasium, haiku, jax.numpy as jnp

SCALE = jnp.ones(4) / 2

def make():
    env = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformObservation(env, lambda x: x * SCALE, env.observation_space)

def torso(observation):
    return haiku.Linear(4)(observation * SCALE)
"""


def run_with_plugin(folder, *arguments, **variables):
    """The output, and the title of each process that opened the device."""
    (folder / "eager.py").write_text(EAGER)
    log = folder / "opened.txt"
    log.write_text("")
    path = os.pathsep.join([str(ROOT), str(Path(__file__).parent)])
    variables |= {"PYTHONPATH": path, "NOTING_LOG": str(log)}
    with Command(folder, *arguments, env=variables) as command:
        assert command.finish() == 0, command.output
    openers = [line.split(maxsplit=1) for line in log.read_text().splitlines()]
    own = str(command.process.pid)
    return command.output, ["caller" if pid == own else title for pid, title in openers]


class Screens(gymnasium.Env):
    """Random frames, whose first pixel shows the action that pays."""

    observation_space = gymnasium.spaces.Box(0, 255, (52, 52), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=25):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._next_frame(), {}

    def step(self, action):
        self.steps += 1
        reward = float(action == self.frame[0, 0] % 2)
        return self._next_frame(), reward, self.steps == self.length, False, {}

    def _next_frame(self):
        self.frame = self.np_random.integers(256, size=(52, 52), dtype=np.uint8)
        return self.frame
