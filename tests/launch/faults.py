"""An environment that fails on request, and an audit of what reached replay."""

import contextlib
import ctypes
import os
import secrets
import subprocess
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from qfleet.config.layers import new_config
from qfleet.envs.spaces import make_spec
from qfleet.launch.tables import open_table
from tests.support import TINY, layout_of, rows_of

N_STEP = 3


class Fragile(gymnasium.Env):
    """One endless episode that shows (life, step). A file named `order` makes it fail once."""

    observation_space = spaces.Box(0, 2**30, (2,), np.int32)
    action_space = spaces.Discrete(2)

    def __init__(self, folder):
        self.folder = Path(folder)

    def reset(self, *, seed=None, options=None):
        self.life, self.steps = secrets.randbelow(2**30), 0
        return np.array([self.life, 0], np.int32), {}

    def step(self, action):
        time.sleep(0.01)
        with contextlib.suppress(FileNotFoundError):
            taken = (self.folder / "order").rename(self.folder / f"order-for-{self.life}")
            _fail(taken.read_text())
        self.steps += 1
        return np.array([self.life, self.steps], np.int32), 1.0, False, False, {}


def _fail(how):
    match how:
        case "raise":
            raise ZeroDivisionError("the simulator broke")
        case "hang":
            time.sleep(600)
        case "hang with the GIL":
            ctypes.PyDLL(None).sleep(600)
        case "die":
            # A simulator that outlives its actor, until the test's own process ends.
            tests = os.environ.get("QFLEET_TESTS_PID", str(os.getpid()))
            subprocess.Popen(["tail", "--pid", tests, "-f", os.devnull])
            os.write(2, b"The simulator's last words.\n")
            os.kill(os.getpid(), 9)


def order(folder, how):
    (folder / "draft").write_text(how)
    (folder / "draft").rename(folder / "order")


def fragile_run(folder):
    """Settings for an endless run whose table keeps everything, and is sampled evenly."""
    return TINY | {
        "env": "tests.launch.faults:Fragile",
        "env_kwargs": {"folder": str(folder)},
        "steps": 10**9,
        "actors": 2,
        "envs_per_actor": 1,
        "n_step": N_STEP,
        "normalize_observations": True,
        "priority_exponent": 0,
        "eval_max_steps": 5,
        "checkpoint_every": 1,
    }


def last_row(run_dir):
    return (rows_of(run_dir) or [{"env_steps": 0, "actors": 0, "actor_restarts": 0}])[-1]


def goes_on(run_dir, steps=200):
    """A condition: the run has taken this many more steps than it has now."""
    goal = last_row(run_dir)["env_steps"] + steps
    return lambda: last_row(run_dir)["env_steps"] >= goal


def audit(saved, replay):
    """Checks that no transition is there twice or joins two lives. Returns how many there are."""
    config = new_config(None, {"env": "any", "replay": replay, "priority_exponent": 0})
    layout = layout_of(make_spec(Fragile.observation_space, Fragile.action_space, {}))
    items = {}
    with contextlib.closing(open_table(config, layout, saved)) as table:
        while len(items) < len(table):
            keys, _, data, *_ = table.sample(5000)
            s_tm1, s_t = (data[name]["observation"][:, 0] for name in ("s_tm1", "s_t"))
            assert (s_t - s_tm1 == [0, N_STEP]).all()
            items.update(zip(keys.tolist(), map(tuple, s_tm1.tolist()), strict=True))
    assert len(set(items.values())) == len(items) > 0
    return len(items)
