"""Simulators that seed themselves. Workers import this, so it is apart from their tests."""

import functools
import random

import dm_env
import gymnasium
import numpy as np
from gymnasium import spaces

IN_THE_MODULE = np.random.default_rng(42)


class Draws(gymnasium.Env):
    """Each episode shows one draw, beside a map that was drawn when the copy was made."""

    observation_space = spaces.Box(0, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)
    map = 0

    def reset(self, *, seed=None, options=None):
        return self.show(), {}

    def step(self, action):
        return self.show(), 0, True, False, {}

    def show(self):
        return np.float32([self.draw(), self.map])


class InNpRandom(Draws):
    def __init__(self):
        self.np_random = np.random.default_rng(42)
        self.map = self.draw()

    def draw(self):
        return self.np_random.random()


class InAMethod(Draws):
    def __init__(self):
        self.draw = random.Random(42).random
        self.map = self.draw()


class InAMember(Draws):
    def __init__(self):
        import scipy.stats  # Late, since it is slow to import in each worker.

        demand = scipy.stats.uniform()
        demand.random_state = 42
        self.stores = {"north": [demand]}
        self.map = self.draw()

    def draw(self):
        return self.stores["north"][0].rvs()


class InAProcess(Draws):
    def __init__(self):
        def arrivals(generator):
            while True:
                yield generator.random()

        self.draw = functools.partial(next, arrivals(np.random.RandomState(42)))


class InTheModule(Draws):
    def draw(self):
        return IN_THE_MODULE.random()


class InTheGlobals(Draws):
    def __init__(self):
        np.random.seed(42)
        random.seed(42)
        self.map = self.draw()

    def draw(self):
        return np.random.random() * random.random()


class AtTheFirstReset(Draws):
    """It heeds the seed for a generator that it never uses, as mobile-env does."""

    generator = None

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        if self.generator is None:
            self.generator = np.random.default_rng(42)
            self.map = self.draw()
        return super().reset()

    def draw(self):
        return self.generator.random()


class Heeds(Draws):
    """It shows how often it was reset, and holds a second generator that only drew its map."""

    def __init__(self):
        self.surveyor, self.resets = np.random.default_rng(42), 0
        self.first_map = self.surveyor.random()

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.resets += 1
        self.map = self.first_map / self.resets
        return super().reset()

    def draw(self):
        return self.np_random.random()


class ByDefault(Heeds):
    def reset(self, seed=42, options=None):
        super().reset(seed=seed)
        self.map = 0
        return self.show(), {}


class OfDmEnv(dm_env.Environment):
    def __init__(self, seed=42):
        self.generator = np.random.RandomState(seed)

    def reset(self):
        return dm_env.restart(np.float32([self.generator.rand(), 0]))

    def step(self, action):
        return dm_env.termination(0, self.reset().observation)

    def observation_spec(self):
        return dm_env.specs.Array((2,), np.float32)

    def action_spec(self):
        return dm_env.specs.DiscreteArray(2)


def constant_dm_env():
    return OfDmEnv()


def in_a_vector():
    return gymnasium.vector.SyncVectorEnv([InNpRandom] * 3)
