"""Tasks that tell the agents apart, each with an answer on paper."""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

LIT = np.ones(1, np.float32)


class Gamble(gymnasium.Env):
    """One step. Action 0 pays 0.5; action 1 pays evenly between -1 and 3."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return LIT, {}

    def step(self, action):
        return LIT, self.np_random.uniform(-1, 3) if action else 0.5, True, False, {}


class Steady(gymnasium.Env):
    """Pays the action's number at each step, and never terminates."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, pays=1):
        self.pays = pays

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return LIT, {}

    def step(self, action):
        self.steps += 1
        return LIT, self.pays * action, False, self.steps == 6, {}


class Guarded(gymnasium.Env):
    """Three steps. Each shows which of two allowed actions pays 1. The third is forbidden."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._next()

    def step(self, action):
        assert action != (self.cue + 1) % 3, "a masked action was taken"
        reward, self.steps = float(action == self.cue), self.steps + 1
        observation, info = self._next()
        return observation, reward, self.steps == 3, False, info

    def _next(self):
        self.cue = int(self.np_random.integers(3))
        return self.cue, {"action_mask": (np.arange(3) != (self.cue + 1) % 3) & (self.steps < 3)}


class Lock(gymnasium.Env):
    """Pays 1 only for the whole code. One wrong action of four ends the episode."""

    CODE = (2, 0, 3, 3, 1, 0, 2, 1, 1, 3, 0, 2)
    observation_space = spaces.Discrete(len(CODE) + 1)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        is_right = action == self.CODE[self.place]
        self.place += int(is_right)
        is_open = self.place == len(self.CODE)
        return self.place, float(is_open), is_open or not is_right, False, {}


class Dials(gymnasium.Env):
    """Shows a setting for each dial, and pays the share of them that the action matches."""

    def __init__(self, sizes=(5,) * 6, length=1, masked=False):
        self.observation_space = self.action_space = spaces.MultiDiscrete(sizes)
        self.sizes, self.length, self.masked = np.array(sizes), length, masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._next()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert not (self.masked and (action == self._forbidden()).any())
        reward, self.steps = np.mean(action == self.wanted), self.steps + 1
        observation, info = self._next()
        return observation, reward, self.steps == self.length, False, info

    def _forbidden(self):
        return (self.wanted + 1) % self.sizes

    def _next(self):
        self.wanted = self.np_random.integers(self.sizes)
        masks = tuple(np.arange(n) != x for n, x in zip(self.sizes, self._forbidden(), strict=True))
        return self.wanted, {"action_mask": masks} if self.masked else {}


class Pair(ParallelEnv):
    """Both see the same cue. The team gets 1 if left repeats it and right takes the next action.

    Right leaves after the first of two steps; on the second, left alone decides.
    """

    metadata = {"name": "pair"}
    possible_agents = ("left", "right")

    def __init__(self, sizes=(3, 3)):
        self.sizes = dict(zip(self.possible_agents, sizes, strict=True))

    def observation_space(self, agent):
        return spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(self.sizes[agent])

    def reset(self, seed=None, options=None):
        self.random = np.random.default_rng(seed) if seed is not None else self.random
        self.agents = list(self.possible_agents)
        return self._next()

    def step(self, actions):
        assert list(actions) == self.agents
        assert (self.cue + 2) % 3 not in actions.values(), "a masked action was taken"
        wanted = {"left": self.cue, "right": (self.cue + 1) % 3}
        rewards = dict.fromkeys(actions, float(all(actions[a] == wanted[a] for a in actions)))
        observations, infos = self._next()
        leaving = self.agents.pop()
        terminations = {agent: agent == leaving for agent in actions}
        return observations, rewards, terminations, dict.fromkeys(actions, False), infos

    def _next(self):
        self.cue = int(self.random.integers(3))
        info = {"action_mask": np.arange(3) != (self.cue + 2) % 3}
        return dict.fromkeys(self.agents, self.cue), dict.fromkeys(self.agents, info)


class Aim(gymnasium.Env):
    """One step, which costs the distance from the action to `best`."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Box(np.float32([-1, 1]), np.float32([1, 3]))

    def __init__(self, best):
        self.best = best

    def reset(self, *, seed=None, options=None):
        return LIT, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return LIT, -np.abs(action - self.best).sum(), True, False, {}
