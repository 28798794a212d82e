"""CartPole at 10 ms a step, so that two cores can host many actors."""

import time
from typing import Any

from gymnasium.envs.classic_control import CartPoleEnv


class SlowCartPole(CartPoleEnv):
    def step(self, action: Any) -> Any:
        time.sleep(0.01)
        return super().step(action)
