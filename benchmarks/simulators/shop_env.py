"""The shop of examples/shop.py, turned inside out by hand into a Gymnasium environment."""

from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
import simpy
from gymnasium import spaces

from examples.shop import SETUP, Shop

_JOBS, _BACKLOG = 60, 8


class _PausingShop(Shop):
    asking: tuple[simpy.Event, int] | None = None  # A free machine's event, and its family.

    def machine(self) -> Iterator[simpy.Event]:
        family = 0
        while True:
            yield self.waiting.get(1)
            if len(self.queue) > 1:
                self.asking = self.sim.event(), family
                job = yield self.asking[0]
            else:
                self.running.append(job := self.queue.pop())
            yield self.sim.timeout(job.work + SETUP * (job.family != family))
            self.running.remove(job)
            family = job.family
            self.cost += job.weight * max(0.0, self.sim.now - job.due)


class ShopEnv(gymnasium.Env[dict[str, np.ndarray], int]):
    """It has the same observations, rewards and durations."""

    observation_space = spaces.Dict(
        options=spaces.Sequence(spaces.Box(-np.inf, np.inf, (4,), np.float64), stack=True)
    )
    action_space = spaces.Discrete(_JOBS)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**31)) if seed is None else seed
        self.shop, self.paid = _PausingShop(int, seed, _JOBS, _BACKLOG), 0.0
        return self._run_to_a_decision(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, Any]:
        shop, before = self.shop, self.shop.sim.now
        assert shop.asking
        shop.running.append(job := shop.queue.pop(action))
        shop.asking[0].succeed(job)
        observation, now = self._run_to_a_decision(), shop.sim.now
        late = sum(job.weight * max(0, now - job.due) for job in shop.queue + shop.running)
        reward, self.paid = self.paid - shop.cost - late, shop.cost + late
        return observation, reward, shop.asking is None, False, {"duration": now - before}

    def _run_to_a_decision(self) -> dict[str, np.ndarray]:
        shop, sim = self.shop, self.shop.sim
        shop.asking = None
        while shop.asking is None and sim.peek() < simpy.core.Infinity:
            sim.step()
        family, now = shop.asking[1] if shop.asking else 0, sim.now
        rows = [(x.work, x.due - x.work - now, x.weight, x.family != family) for x in shop.queue]
        return {"options": np.array(rows, np.float64).reshape(-1, 4)}
