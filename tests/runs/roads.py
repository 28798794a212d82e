"""Tasks with measures, whose best policies under a limit can be worked out on paper."""

import gymnasium
import numpy as np
from gymnasium import spaces

import qfleet


class Road(gymnasium.Env):
    """Ten stretches. Speeding on one earns 1, and wears the car by its roughness, from 0 to 1.

    To speed below a roughness of r earns 10 r and wears 5 r ** 2. So a wear of 1.25 allows 5.
    """

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, unit=1.0, length=10, wear=None):
        self.unit, self.length, self.wear = unit, length, wear

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def step(self, action):
        self.time += 1
        info = {"stretches": 1, "wear": self.unit * action * self.roughness[0], "note": "text"}
        info |= {"fast": True} if action else {}
        info |= {} if self.wear is None else {"wear": self.wear}
        return self.show(), float(action), self.time == self.length, False, info

    def show(self):
        self.roughness = self.np_random.random(1, np.float32)
        return self.roughness


def cautious(observation):
    return int(observation[0] < 0.3)


def fast_share_and_wear(policy):
    """Of one stretch."""
    roughness = (np.arange(500, dtype=np.float32) + 0.5) / 500
    is_fast = policy(roughness[:, None]) == 1
    return is_fast.mean(), (is_fast * roughness).mean()


@qfleet.simulation
def tenders(agent, seed):
    """Ten times it takes one of a few tenders, each of which pays and pollutes."""
    random = np.random.default_rng(seed)
    for _ in range(10):
        rows = random.random((random.integers(3, 8), 2))
        pay, smoke = rows[agent.choose(rows)]
        agent.reward(pay)
        agent.measure(smoke=smoke)


class TwoOfTen(gymnasium.Env):
    """Pays for saying whether the fourth of ten numbers is above the eighth."""

    observation_space = spaces.Box(0, 1, (10,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.numbers = self.np_random.random(10, np.float32)
        return self.numbers, {}

    def step(self, action):
        is_right = action == (self.numbers[3] > self.numbers[7])
        return self.numbers, float(is_right), True, False, {'&lt;wrong $x^$ "': not is_right}


def by_the_fourth(observation):
    return int(observation[3] > 0.5)
