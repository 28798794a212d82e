"""Environments as people write them. In each, the best return is 10 unless it says otherwise."""

import fcntl
import os
import random
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Cue(gymnasium.Env):
    """Name the cue that is shown, ten times."""

    observation_space = spaces.Box(0, 1, (3,), np.float32)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.cue = self.draw()
        return self.show(), self.info()

    def step(self, action):
        reward = self.pay(action)
        self.time, self.cue = self.time + 1, self.draw()
        return self.show(), reward, self.time >= 10, False, self.info()

    def draw(self):
        return int(self.np_random.integers(3))

    def show(self):
        return np.eye(3, dtype=np.float32)[self.cue]

    def pay(self, action):
        return float(action == self.cue)

    def info(self):
        return {}


def name_the_cue(observation):
    return int(np.argmax(observation))


class InUnits(Cue):
    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)

    def __init__(self, reward=1.0, scale=1.0, offset=0.0):
        self.reward, self.scale, self.offset = reward, scale, offset

    def show(self):
        return np.eye(3)[self.cue] * self.scale + self.offset

    def pay(self, action):
        return super().pay(action) * self.reward


class Picture(Cue):
    def __init__(self, shape=(6, 6, 2), top=1.0):
        self.observation_space, self.top = spaces.Box(0, top, tuple(shape), np.float32), top

    def show(self):
        picture = np.zeros(self.observation_space.shape, np.float32)
        picture[2 * self.cue] = self.top
        return picture


class Facade(gymnasium.Env):
    """Each is a new object, but all drive one simulator."""

    observation_space, action_space = Cue.observation_space, Cue.action_space
    simulator = Cue()

    def reset(self, *, seed=None, options=None):
        return self.simulator.reset(seed=seed)

    def step(self, action):
        return self.simulator.step(action)


def same_object():
    return Facade.simulator


class Unseeded(Cue):
    """It never repeats, but for the time, which it shows."""

    observation_space = spaces.Box(0, 10, (4,), np.float32)

    def draw(self):
        return int(np.random.default_rng().integers(3))

    def show(self):
        return np.append(super().show(), np.float32(self.time))


class UnseededFacade(Facade):
    observation_space, simulator = Unseeded.observation_space, Unseeded()


class Alternating(Cue):
    """Its episodes are of two kinds, in turn."""

    episodes = 0

    def draw(self):
        self.episodes += not self.time
        return self.episodes % 2


class GlobalRandom(Cue):
    def __init__(self, log=os.devnull):
        self.log = log

    def draw(self):
        if self.time == 9:
            with open(self.log, "a") as file:
                print(np.random.random(), random.random(), file=file)
        return np.random.randint(3)


class Guarded(Cue):
    """One action is illegal, and `place` says where the mask is."""

    def __init__(self, place):
        self.kind, self.name = place.split("/")
        if self.kind == "method":
            setattr(self, self.name, self.legal)
        if self.kind == "observation":
            mask = spaces.Box(0, 1, (3,), bool)
            self.observation_space = spaces.Dict({"obs": Cue.observation_space, self.name: mask})

    def legal(self):
        assert self.kind != "method" or self.time < 10, "the episode is over"
        return np.arange(3) != (self.cue + 1) % 3

    def show(self):
        if self.kind == "attribute":
            setattr(self, self.name, self.legal())
        is_shown = self.kind == "observation"
        return {"obs": super().show(), self.name: self.legal()} if is_shown else super().show()

    def info(self):
        return {self.name: self.legal()} if self.kind == "info" else {}

    def pay(self, action):
        assert self.legal()[action], f"illegal action {action}"
        return super().pay(action)


class PaddedMask(Cue):
    def __init__(self, sizes=(2, 3)):
        self.action_space = spaces.MultiDiscrete(sizes)

    def info(self):
        rows = np.arange(max(self.action_space.nvec)) < self.action_space.nvec[:, None]
        rows[0, 0] = False
        return {"action_mask": rows}

    def pay(self, action):
        assert action[0], f"illegal action {action}"
        return float(action[1] == self.cue)


class StepsInJax(Cue):
    def pay(self, action):
        import jax.numpy as jnp

        world = jnp.ones((256, 256))
        return float((world @ world).mean() > 0) * super().pay(action)


class Stalls(Cue):
    """Its 30th step lasts until the file `until` says that it has been noticed."""

    steps = 0

    def __init__(self, until):
        self.until = Path(until)

    def pay(self, action):
        self.steps += 1
        deadline = time.monotonic() + 60  # So that a test in which nobody notices can fail.
        while self.steps == 30 and not self.until.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        return super().pay(action)


class Licensed(Cue):
    """No more than `licences` can be open at once, in all processes."""

    def __init__(self, folder, licences=1):
        for number in range(licences):
            self.held = open(Path(folder) / f"licence-{number}", "w")  # noqa: SIM115
            try:
                fcntl.flock(self.held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                self.held.close()
        (Path(folder) / "refused").touch()
        raise RuntimeError("every licence is in use")

    def close(self):
        self.held.close()


class Switches(Cue):
    action_space = spaces.MultiBinary(2)

    def pay(self, action):
        assert self.action_space.contains(action)
        return float(2 * action[0] + action[1] == self.cue)


class NestedActions(Cue):
    action_space = spaces.Dict(
        name=spaces.Discrete(3, start=5),
        more=spaces.Tuple([spaces.MultiBinary(1), spaces.Discrete(2)]),
    )

    def pay(self, action):
        assert self.action_space.contains(action), action
        return float(action["name"] == 5 + self.cue)


class WithText(Cue):
    observation_space = spaces.Dict(
        cue=Cue.observation_space, noise=spaces.Discrete(2), note=spaces.Text(8)
    )

    def show(self):
        return {"cue": super().show(), "noise": 0, "note": "go"}


class ManyKeys(Cue):
    def __init__(self, keys=1000):
        numbers = {f"x{n}": spaces.Box(0, 1, (1,)) for n in range(keys - 10)}
        self.observation_space = spaces.Dict(
            numbers | {f"d{n}": spaces.Discrete(2 + n % 2, start=n) for n in range(10)}
        )
        self.blank = dict.fromkeys(numbers, np.zeros(1, np.float32)) | {
            f"d{n}": n for n in range(10)
        }

    def show(self):
        return self.blank | {"x7": np.float32([self.cue == 1]), "d3": 3 + 2 * (self.cue == 2)}


def doubled(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)


def plus_one(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: reward + 1)


QUICK = {"steps": 1500, "min_replay_size": 100, "hidden_sizes": (16,), "discount": 0.5}
QUICK |= {"envs_per_actor": 4, "batch_size": 32, "learning_rate": 0.01, "target_update_period": 10}
QUICK |= {"eval_every": 500, "eval_episodes": 4, "progress": False}


def train_cue(run_dir, env="Cue", **settings):
    import qfleet

    env = f"{__name__}:{env}" if isinstance(env, str) else env
    given = QUICK | {"env": env, "run_dir": run_dir} | settings
    return qfleet.train(**{name: value for name, value in given.items() if value is not ...})


def planned(env, **settings):
    from qfleet.launch.planner import plan_new

    return plan_new(None, {"env": env} | settings)


def played(policy, env):
    (observation, info), total = env.reset(seed=1), 0
    for _ in range(10):
        observation, reward, _, _, info = env.step(policy(observation, info.get("action_mask")))
        total += reward
    return total
