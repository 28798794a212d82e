"""Tasks that need memory."""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Cue(gymnasium.Env):
    """Shows -1 or 1, and asks for it `delay` steps later. A right answer pays 1."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, delay=3, render_mode=None):
        self.delay, self.render_mode = delay, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer, self.steps, self.reward = int(self.np_random.integers(2)), 0, 0.0
        return np.float32([2 * self.answer - 1, 0]), {}

    def step(self, action):
        self.steps += 1
        ended = self.steps > self.delay
        self.reward = float(ended and action == self.answer)
        return np.float32([0, self.steps == self.delay]), self.reward, ended, False, {}

    def render(self):
        return np.full((8, 8, 3), 255 if self.reward else 10 * self.steps, np.uint8)


class GuardedCue(Cue):
    """The cue is in a nest, and a third action is forbidden. At the end, every action is."""

    observation_space = spaces.Dict(cue=spaces.Discrete(3, start=-1), asks=spaces.MultiBinary(1))
    action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        return self._nested(super().reset(seed=seed)[0])

    def step(self, action):
        assert action != -1, "a masked action was taken"
        observation, *outcome, _ = super().step(action)
        nest, info = self._nested(observation)
        return nest, *outcome, info

    def _nested(self, observation):
        nest = {"cue": int(observation[0]), "asks": np.int8(observation[1:])}
        return nest, {"action_mask": np.array([0, 1, 1]) * (self.steps <= self.delay)}


class HiddenArm(gymnasium.Env):
    """Five pulls. Only the last action and reward can tell which arm pays."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer, self.steps = self.np_random.integers(2), 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.ones(1, np.float32), float(action == self.answer), self.steps == 5, False, {}


class TwoCues(ParallelEnv):
    """Each agent has a `Cue` of its own."""

    metadata = {"name": "two_cues"}
    possible_agents = ("left", "right")

    def __init__(self):
        self.envs = {agent: Cue(delay=2) for agent in self.possible_agents}

    def observation_space(self, agent):
        return Cue.observation_space

    def action_space(self, agent):
        return Cue.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        seeds = [None, None] if seed is None else [2 * seed, 2 * seed + 1]
        pairs = zip(self.agents, seeds, strict=True)
        return {agent: self.envs[agent].reset(seed=seed)[0] for agent, seed in pairs}, {}

    def step(self, actions):
        results = {agent: self.envs[agent].step(action) for agent, action in actions.items()}
        return tuple({agent: x[part] for agent, x in results.items()} for part in range(5))
