"""Steps 16 environments that each burn 1 ms of CPU a step, with random actions and no learning."""

import argparse
import functools
import json
import time
from importlib import metadata
from typing import Any

import gymnasium
import numpy as np

COUNT, SECONDS = 16, 4


class Burning(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (8,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, microseconds: int = 1000) -> None:
        self.seconds = microseconds / 1e6

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        self.steps = 0
        return np.zeros(8, np.float32), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        end = time.thread_time() + self.seconds
        while time.thread_time() < end:
            sum(range(200))
        self.steps += 1
        return np.full(8, self.steps / 200, np.float32), 1.0, self.steps == 200, False, {}


def make_stepper(kind: str, seed: int) -> tuple[Any, str]:
    """Something with `step` and `close`, and the package that it is from."""
    if kind == "qfleet":
        from qfleet.config.layers import new_config
        from qfleet.runs.task import Task

        task = Task.of(new_config(None, {"env": Burning}))
        envs = task.source.make_batched(task.spec, COUNT, "workers", seed)
        envs.reset(seed)
        return envs, kind
    if kind == "sb3":
        from stable_baselines3.common.vec_env import SubprocVecEnv

        envs, package = SubprocVecEnv([Burning] * COUNT, "fork"), "stable-baselines3"
    else:
        vector = {"sync": gymnasium.vector.SyncVectorEnv, "async": gymnasium.vector.AsyncVectorEnv}
        # Resetting in the same step, every step that is counted is also burnt.
        options = {"copy": False, "autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
        envs, package = vector[kind]([Burning] * COUNT, **options), "gymnasium"
    envs.reset()
    return envs, package


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["sync", "async", "sb3", "qfleet"])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    envs, package = make_stepper(options.kind, options.seed)
    actions = functools.partial(np.random.default_rng(options.seed).integers, 2, size=COUNT)
    for _ in range(20):
        envs.step(actions())
    started, steps = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < SECONDS:
        envs.step(actions())
        steps += COUNT
    envs.close()
    versions = {package: metadata.version(package)}
    print(json.dumps({"steps_per_second": steps / seconds, "versions": versions}))


if __name__ == "__main__":
    main()
