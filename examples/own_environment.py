"""From a simulator of your own to a policy that acts in it."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import qfleet


class Corridor(gymnasium.Env):
    """Walk to the goal, which lies at either end. Every step costs 1."""

    def __init__(self, length: int = 9) -> None:
        self.length = length
        self.observation_space = spaces.Dict(
            position=spaces.Discrete(length), goal=spaces.Discrete(2)
        )
        self.action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.position, self.goal, self.steps = self.length // 2, self.np_random.integers(2), 0
        return self._look()

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        self.position += action
        self.steps += 1
        observation, info = self._look()
        arrived = self.position == self.goal * (self.length - 1)
        return observation, -1.0, arrived, self.steps == 50, info

    def _look(self) -> tuple[Any, dict]:
        allowed = np.array([self.position > 0, True, self.position < self.length - 1])
        return {"position": self.position, "goal": self.goal}, {"action_mask": allowed}


if __name__ == "__main__":
    result = qfleet.train(env=Corridor, env_kwargs={"length": 7}, steps=10_000)
    policy, env = qfleet.load(result.run_dir), Corridor(length=7)
    observation, info = env.reset(seed=0)
    arrived = out_of_time = False
    while not (arrived or out_of_time):
        observation, _, arrived, out_of_time, info = env.step(policy(observation, **info))
    print(f"Arrived after {env.steps} steps." if arrived else "Did not arrive.")
