"""The 0/1 knapsack, with new items in each episode."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class Knapsack(gymnasium.Env[dict[str, np.ndarray], int]):
    """Weights and values from 1 to 100, and room for about half. A step packs an item that fits."""

    def __init__(self, items: int = 50) -> None:
        self.items, self.action_space = items, spaces.Discrete(items)
        self.observation_space = spaces.Dict(
            items=spaces.Box(0, 100, (items, 3)),
            room=spaces.Box(0, 25 * items, (1,)),
            action_mask=spaces.MultiBinary(items),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        self.weights, self.values = self.np_random.integers(1, 101, (2, self.items))
        self.room, self.left = 25 * self.items, np.ones(self.items, bool)
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, Any]:
        self.room -= self.weights[action]
        self.left[action] = False
        self.left &= self.weights <= self.room
        return self._observe(), float(self.values[action]), not self.left.any(), False, {}

    def optimum(self) -> float:
        """Of an episode that has just begun, by dynamic programming."""
        best = np.zeros(self.room + 1)
        for weight, value in zip(self.weights, self.values, strict=True):
            best[weight:] = np.maximum(best[weight:], best[:-weight] + value)
        return float(best[-1])

    def _observe(self) -> dict[str, np.ndarray]:
        return {
            "items": np.stack([self.weights, self.values, self.left], 1).astype(np.float32),
            "room": np.array([self.room], np.float32),
            "action_mask": self.left.astype(np.int8),
        }


def greedy(observation: dict[str, np.ndarray]) -> int:
    """The most value for its weight."""
    weights, values, left = observation["items"].T
    return int(np.argmax(left * values / weights))


def gap(policy: Callable[[Any], int], items: int, seeds: range) -> float:
    """The mean shortfall from the optimum, in percent."""
    env, gaps = Knapsack(items), []
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        best, total, has_ended = env.optimum(), 0.0, False
        while not has_ended:
            observation, reward, has_ended, _, _ = env.step(policy(observation))
            total += reward
        gaps.append(100 * (1 - total / best))
    return float(np.mean(gaps))
