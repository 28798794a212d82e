"""A simulator, and the rule that a policy has to beat.

qfleet train --env inventory:Inventory --run-dir runs/inventory
qfleet compare runs/inventory inventory:reorder random
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class Inventory(gymnasium.Env[np.ndarray, int]):
    """Order stock for 60 days. An order takes two days, and demand that is not met is lost."""

    observation_space = spaces.Box(0, 50_000, (4,), np.float32)
    action_space = spaces.Discrete(9)  # Order 0, 500, ... 4,000.

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.day, self.stock, self.on_order = 0, 2000.0, [1000.0, 1000.0]
        return self.observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        order = 500.0 * action
        self.stock += self.on_order.pop(0)
        self.on_order.append(order)
        demand = max(0.0, self.np_random.normal(self.forecast(), 250))
        sold = min(demand, self.stock)
        self.stock = min(self.stock - sold, 20_000.0)
        self.day += 1
        costs = 5 * order + 800 * (order > 0) + 0.5 * self.stock + 2 * (demand - sold)
        info = {"lost": demand - sold, "demand": demand, "orders": order > 0}
        return self.observe(), 10 * sold - costs, False, self.day >= 60, info

    def forecast(self) -> float:
        return 1000 + 400 * np.sin(2 * np.pi * self.day / 7)

    def observe(self) -> np.ndarray:
        return np.array([self.stock, *self.on_order, self.forecast()], np.float32)


def reorder(observation: np.ndarray) -> int:
    """When stock and orders come to less than 3,000, order up to 4,500."""
    position = observation[:3].sum()
    return min(8, round((4500 - position) / 500)) if position < 3000 else 0
