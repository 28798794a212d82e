"""Twelve unlike tasks, for judging default settings. Peers import this too, so qfleet is not."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from examples.inventory import Inventory

FIRST_SCORING_SEED = 10_000


class Admission(gymnasium.Env[np.ndarray, int]):
    """Admit or refuse customers of four fares to ten servers (Sutton and Barto, example 10.2)."""

    observation_space = spaces.Box(0, 80_000, (2,), np.float32)  # Free servers; the fare in cents.
    action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._free, self._time = 10, 0
        return self._next_customer(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        admitted = bool(action and self._free)
        reward = self._fare * admitted
        self._free -= admitted
        self._free += self.np_random.binomial(10 - self._free, 0.06)
        self._time += 1
        return self._next_customer(), reward, False, self._time >= 200, {}

    def _next_customer(self) -> np.ndarray:
        self._fare = 10_000.0 * 2 ** self.np_random.integers(4)
        return np.array([self._free, self._fare], np.float32)


class NoisyCatch(gymnasium.Env[np.ndarray, int]):
    """bsuite's catch_noise, whose noise has a deviation of 1. Only a new one can be seeded."""

    observation_space = spaces.Box(0, 1, (10, 5), np.float32)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        if seed is not None or not hasattr(self, "_env"):
            catch = importlib.import_module("bsuite.experiments.catch_noise.catch_noise")
            self._env = catch.load(noise_scale=1.0, seed=seed)
        return self._env.reset().observation, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        step = self._env.step(int(action))
        return step.observation, step.reward, step.last(), False, {}


class WithoutMask(gymnasium.Wrapper):
    """The peers cannot use a mask, so nobody gets one."""

    def reset(self, **options: Any) -> tuple[Any, dict]:
        return self.env.reset(**options)[0], {}

    def step(self, action: int) -> tuple[Any, ...]:
        return *self.env.step(action)[:4], {}


def rescaled(env: Any, rewards: float = 1, observations: float = 1, offset: float = 0) -> Any:
    """The same problem in other units."""
    space = spaces.Box(-np.inf, np.inf, env.observation_space.shape, np.float64)
    env = wrappers.TransformObservation(env, lambda x: np.float64(x) * observations + offset, space)
    return wrappers.TransformReward(env, lambda reward: reward * rewards)


class Task(NamedTuple):
    label: str
    make: Callable[[], Any]
    is_for_tuning: bool
    steps: int = 49_152  # A whole number of PPO's rollouts.
    episodes: int = 100  # Of the scoring.


def _id(name: str) -> Callable[[], Any]:
    return lambda: gymnasium.make(name, disable_env_checker=True)


TASKS = {
    "inventory": Task("Inventory", Inventory, True),
    "cartpole": Task(
        "CartPole, rewards x 1e6, observations x 1e-8",
        lambda: rescaled(_id("CartPole-v1")(), rewards=1e6, observations=1e-8),
        True,
    ),
    "acrobot": Task("Acrobot", _id("Acrobot-v1"), True, episodes=50),
    "taxi": Task("Taxi", lambda: WithoutMask(_id("Taxi-v4")()), True),
    "frozen-lake": Task("FrozenLake", _id("FrozenLake-v1"), True, episodes=500),
    "door-key": Task(
        "MiniGrid DoorKey-5x5", _id("minigrid:MiniGrid-DoorKey-5x5-v0"), True, episodes=50
    ),
    "admission": Task("Admission to a queue", Admission, False),
    "lunar-lander": Task("LunarLander", _id("LunarLander-v3"), False, episodes=50),
    "blackjack": Task("Blackjack", _id("Blackjack-v1"), False, episodes=5000),
    "catch": Task(
        "bsuite catch_noise, rewards x 1e-6, observations + 1e4",
        lambda: rescaled(NoisyCatch(), rewards=1e-6, offset=1e4),
        False,
        episodes=1000,
    ),
    "lava-gap": Task(
        "MiniGrid LavaGapS5", _id("minigrid:MiniGrid-LavaGapS5-v0"), False, episodes=50
    ),
    "highway": Task("highway-fast", _id("highway_env:highway-fast-v0"), False, 4096, 20),
}


def make(task: str) -> Any:
    return TASKS[task].make()


def score(make_env: Callable[[], Any], act: Callable[[list[Any]], Any], episodes: int) -> float:
    """The mean return on the scoring seeds. `act` takes a list of observations."""
    envs, total = [make_env() for _ in range(min(episodes, 50))], 0.0
    for first in range(0, episodes, len(envs)):
        seeds = range(FIRST_SCORING_SEED + first, FIRST_SCORING_SEED + episodes)
        playing = {env: env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=False)}
        while playing:
            for env, action in zip(list(playing), act(list(playing.values())), strict=True):
                playing[env], reward, terminated, truncated, _ = env.step(int(action))
                total += reward
                if terminated or truncated:
                    del playing[env]
    return float(total / episodes)
