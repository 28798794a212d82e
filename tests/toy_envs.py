"""Environments whose right answers can be worked out on paper."""

import os
import time
from pathlib import Path

import dm_env
import gymnasium
import numpy as np
from dm_env import specs
from gymnasium import spaces


class Fork(gymnasium.Env):
    """One choice, after which actions do not matter, so n-step returns are unbiased.

    Action 0 leads through rewards 1, 2, 3 to termination. Action 1 leads to a state that pays 1
    for ever, which only a time limit cuts: its value is right only if truncation bootstraps.
    """

    observation_space = spaces.Discrete(5)
    action_space = spaces.Discrete(2)
    DISCOUNT = 0.8
    VALUES = ((3.616, 4.0), (4.52, 4.52), (4.4, 4.4), (3.0, 3.0), (5.0, 5.0))

    def reset(self, *, seed=None, options=None):
        self.state = self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        reward, terminated = (0, 1, 2, 3, 1)[self.state], self.state == 3
        self.state = (4 if action else 1, 2, 3, 3, 4)[self.state]
        return self.state, reward, terminated, self.steps == 5, {}


class Chain(gymnasium.Env):
    """Action 1 moves right and the third move pays 1; action 0 stays. Needs the max in targets."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)
    DISCOUNT = 0.5
    VALUES = ((0.125, 0.25), (0.25, 0.5), (0.5, 1.0))

    def reset(self, *, seed=None, options=None):
        self.state = self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        terminated = self.state + action == 3
        self.state = min(2, self.state + int(action))
        return self.state, float(terminated), terminated, self.steps == 8, {}


class Counting(gymnasium.Env):
    """Shows (name, episode, step), always in the same array. Each step pays 1."""

    observation_space = spaces.Box(0, 30_000, (3,), np.int16)
    action_space = spaces.Discrete(2)

    def __init__(self, name=0, length=3, terminates=True, reuses_array=True):
        self.length, self.terminates, self.reuses_array = length, terminates, reuses_array
        self.frame = np.array([name, -1, 0], np.int16)

    def reset(self, *, seed=None, options=None):
        self.frame[1:] = self.frame[1] + 1, 0
        return self._shown(), {}

    def step(self, action):
        self.frame[2] += 1
        ended = bool(self.frame[2] == self.length)
        return self._shown(), 1, ended and self.terminates, ended and not self.terminates, {}

    def _shown(self):
        return self.frame if self.reuses_array else self.frame.copy()


class Bandit(gymnasium.Env):
    """Episodes of one step, in which only `best` pays."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, sizes=3, start=0, best=0, pays=1.0):
        kind = spaces.MultiDiscrete if np.ndim(sizes) else spaces.Discrete
        self.action_space = kind(sizes, start=start)
        self.best, self.pays = best, pays

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return (
            np.ones(1, np.float32),
            self.pays * np.array_equal(action, self.best),
            True,
            False,
            {},
        )


class Masked(gymnasium.Env):
    """Two steps. Action 0 is forbidden, action 1 pays 1, and nothing is allowed at the end."""

    action_space = spaces.Discrete(3)

    def __init__(self, source="info"):
        self.source = source
        self.observation_space = spaces.Discrete(3)
        if source == "observation":
            parts = {"step": spaces.Discrete(3), "action_mask": spaces.MultiBinary(3)}
            self.observation_space = spaces.Dict(parts)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self._shown()

    def step(self, action):
        assert action != 0, "a masked action was taken"
        self.steps += 1
        observation, info = self._shown()
        return observation, (-1.0 if action == 1 else -2.0), self.steps == 2, False, info

    def _shown(self):
        mask = {"action_mask": np.array([0, 1, 1], np.int8) * (self.steps < 2)}
        return (self.steps, mask) if self.source == "info" else ({"step": self.steps} | mask, {})


class Mixed(gymnasium.Env):
    """Every kind of field. The action that pays is shown in the field named by `cue` alone."""

    action_space = spaces.Discrete(2)

    def __init__(self, cue="kind"):
        self.cue = cue
        self.observation_space = spaces.Dict(
            position=spaces.Box(-1, 1, (2,), np.float64),
            kind=spaces.Discrete(2, start=5),
            image=spaces.Box(0, 255, (6, 6, 3), np.uint8),
            parts=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])]),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(2))
        return self.show(self.answer), {}

    def step(self, action):
        return self.show(0), (1 if action == self.answer else 0.0), True, False, {}

    def show(self, answer):
        bit = {name: answer * (name == self.cue) for name in self.observation_space}
        return {
            "position": np.full(2, bit["position"], np.float64),
            "kind": 5 + bit["kind"],
            "image": np.full((6, 6, 3), 255 * bit["image"], np.uint8),
            "parts": (np.zeros(2, np.int8), np.array([0, 2 * bit["parts"]])),
        }


class Memory(gymnasium.Env):
    """The cue is shown a step before the action that it rewards."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer, self.steps = int(self.np_random.integers(2)), 0
        return np.array([2 * self.answer - 1], np.float32), {}

    def step(self, action):
        self.steps += 1
        ended = self.steps == 2
        return np.zeros(1, np.float32), float(ended and action == self.answer), ended, False, {}


class Faulty(gymnasium.Env):
    """Goes wrong at its tenth step. A hang leaves the file `marker` as it begins."""

    observation_space = spaces.Dict(speed=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(3))
    action_space = spaces.Discrete(2)

    def __init__(self, fault, marker=None):
        self.fault, self.marker, self.steps = fault, marker, 0

    def reset(self, *, seed=None, options=None):
        return {"speed": np.zeros(2, np.float32), "gear": 0}, {}

    def step(self, action):
        self.steps += 1
        observation, reward = self.reset()[0], 0.0
        match self.fault if self.steps == 10 else None:
            case "reward":
                reward = float("nan")
            case "shape":
                observation["speed"] = np.zeros(3, np.float32)
            case "nan":
                observation["speed"][0] = np.nan
            case "range":
                observation["gear"] = 3
            case "missing":
                del observation["gear"]
            case "raise":
                raise ZeroDivisionError("the simulator broke")
            case "exit":
                os._exit(7)
            case "hang":
                Path(self.marker).touch()
                time.sleep(600)
        return observation, reward, False, self.steps % 4 == 0, {}


class Fading(dm_env.Environment):
    """A dm-env that pays 1 and discounts by a half at each step, so its value is 2 at gamma 1."""

    def reset(self):
        self.steps = 0
        return dm_env.restart({"x": np.ones(1, np.float32)})

    def step(self, action):
        assert action.dtype == np.int32
        self.steps += 1
        make = dm_env.truncation if self.steps == 4 else dm_env.transition
        return make(1.0, {"x": np.ones(1, np.float32)}, discount=0.5)

    def observation_spec(self):
        return {"x": specs.Array((1,), np.float32)}

    def action_spec(self):
        return specs.DiscreteArray(2)


def forks(mode):
    return gymnasium.vector.SyncVectorEnv([Fork] * 3, autoreset_mode=mode)


def own_torso(observation):
    import haiku as hk  # Late, so that a worker for these environments starts without JAX.
    import jax

    return jax.nn.tanh(hk.Linear(7, name="mine")(observation))
