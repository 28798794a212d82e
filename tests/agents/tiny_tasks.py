"""Three tiny tasks that every agent must solve with its defaults.

Each is four steps long. `GOAL` is a mean return that only the best policy reaches, and
`best_action` is that policy.
"""

import gymnasium
import numpy as np
from gymnasium import spaces


class PayingLock(gymnasium.Env):
    """Each right digit of four pays 1, and a wrong one ends the episode."""

    CODE = (2, 0, 3, 1)
    GOAL = 4
    observation_space = spaces.Discrete(len(CODE) + 1)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return self.place, {}

    def step(self, action):
        is_right = bool(action == self.best_action())
        self.place += is_right
        return self.place, float(is_right), self.place == len(self.CODE) or not is_right, False, {}

    def best_action(self):
        return self.CODE[self.place]


class Patience(gymnasium.Env):
    """Four right actions pay 3, all at the end. A wrong one pays 1, and ends the episode."""

    GOAL = 3
    observation_space = spaces.Box(0, 4, (1,), np.float32)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        if action != self.best_action():
            return np.float32([self.time]), 1.0, True, False, {}
        self.time += 1
        is_over = self.time == 4
        return np.float32([self.time]), 3.0 * is_over, is_over, False, {}

    def best_action(self):
        return self.time % 3


class Prices(gymnasium.Env):
    """Shows four prices near a million, in any order. Naming one pays 5,000, give or take 2,500."""

    GOAL = 17_500  # The best policy's mean is 20,000, and one wrong answer makes that 15,000.
    observation_space = spaces.Box(0, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(4)

    def __init__(self, unit=1):
        self.unit = unit  # Multiplies the rewards.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.order, self.time = self.np_random.permutation(4), 0
        return self._observe(), {}

    def step(self, action):
        reward = self.unit * self.np_random.normal(5000 * (action == self.best_action()), 2500)
        self.time += 1
        return self._observe(), reward, self.time == 4, False, {}

    def best_action(self):
        return int(self.order[self.time % 4])

    def _observe(self):
        return np.float32([1e6 + 10 * self.best_action(), self.time / 1000])
