"""One small task for each kind of observation, in any size, for timing."""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import pyarrow.csv
from gymnasium import spaces

_STEPS, _ACTIONS = 50, 11


class _Guess(gymnasium.Env[Any, int]):
    """Each step draws a new observation, and pays for an action that fits it."""

    action_space = spaces.Discrete(_ACTIONS)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        self.steps, self.shown = 0, self.draw()
        return self.shown, {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, Any]:
        reward = float(self.pay(action))
        self.steps, self.shown = self.steps + 1, self.draw()
        return self.shown, reward, False, self.steps == _STEPS, {}

    def draw(self) -> Any:
        return self.np_random.random(self.observation_space.shape, np.float32)

    def pay(self, action: int) -> float:
        return -abs(self.shown.flat[0] - action / _ACTIONS)


class Vector(_Guess):
    def __init__(self, size: int) -> None:
        self.observation_space = spaces.Box(0, 1, (size,))


class Image(_Guess):
    def __init__(self, size: int) -> None:
        side = round((size / 4) ** 0.5)
        self.observation_space = spaces.Box(0, 1, (side, side, 4))


class States(_Guess):
    """A few states are common and most are rare. Each has a best action of its own."""

    def __init__(self, size: int) -> None:
        self.observation_space = spaces.Discrete(size)
        random = np.random.default_rng(0)
        self.order, self.best = random.permutation(size), random.integers(_ACTIONS, size=size)

    def draw(self) -> Any:
        return self.order[int(len(self.order) ** self.np_random.random())]

    def pay(self, action: int) -> float:
        return action == self.best[self.shown]


class Candidates(_Guess):
    def __init__(self, size: int) -> None:
        self.observation_space = spaces.Sequence(spaces.Box(0, 1, (4,)), stack=True)
        self.action_space = spaces.Discrete(size)

    def draw(self) -> Any:
        return self.np_random.random((self.action_space.n, 4), np.float32)

    def pay(self, action: int) -> float:
        return self.shown[action, 0]


def write_log(path: Path, rows: int) -> None:
    """Random play of `Vector` with eight numbers."""
    random = np.random.default_rng(0)
    numbers, actions = random.random((8, rows)).round(4), random.integers(_ACTIONS, size=rows)
    episodes, steps = np.divmod(np.arange(rows), _STEPS)
    columns = {f"x{index}": column for index, column in enumerate(numbers)}
    columns |= {"episode": episodes, "step": steps, "truncated": steps == _STEPS - 1}
    columns |= {"action": actions, "reward": -abs(numbers[0] - actions / _ACTIONS).round(4)}
    pyarrow.csv.write_csv(pyarrow.table(columns), path)
