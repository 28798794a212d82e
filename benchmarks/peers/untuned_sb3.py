"""Stable-Baselines3 with its default settings, on one of benchmarks/tasks.py. Prints JSON."""

import argparse
import functools
import json
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces, wrappers
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

sys.path.append(str(Path(__file__).parents[2]))
from benchmarks import tasks

ROLLOUT = 2048  # PPO's.


def flat(task: str) -> Any:
    """The glue that its users write: no text, and one vector."""
    env = tasks.make(task)
    if isinstance(env.observation_space, spaces.Dict):
        env = wrappers.FilterObservation(env, ["image", "direction"])
    return wrappers.FlattenObservation(env)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agent", choices=["ppo", "dqn", "ppo-normalized"])
    parser.add_argument("task", choices=tasks.TASKS)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--time", action="store_true", help="Only times a part of the run.")
    options = parser.parse_args()
    torch.set_num_threads(1)  # Its fastest, with networks this small.
    task, make = tasks.TASKS[options.task], functools.partial(flat, options.task)
    env: Any = DummyVecEnv([make])
    env = VecNormalize(env) if options.agent == "ppo-normalized" else env
    model = (DQN if options.agent == "dqn" else PPO)("MlpPolicy", env, seed=options.seed)
    model.learn(ROLLOUT if options.time else task.steps)

    def act(observations: list[Any], deterministic: bool) -> Any:
        normalized = getattr(env, "normalize_obs", np.asarray)(np.array(observations))
        return model.predict(normalized, deterministic=deterministic)[0]

    if options.time:
        started = time.perf_counter()
        model.learn(ROLLOUT)
        figures = {"seconds": (time.perf_counter() - started) * task.steps / ROLLOUT}
    else:  # A greedy PPO can get stuck, so it gets the better of its two modes.
        modes = [True] if options.agent == "dqn" else [True, False]
        players = (functools.partial(act, deterministic=mode) for mode in modes)
        figures = {"score": max(tasks.score(make, each, task.episodes) for each in players)}
    versions = {name: version(name) for name in ("stable-baselines3", "torch", "gymnasium")}
    print(json.dumps(figures | {"versions": versions}))


if __name__ == "__main__":
    main()
