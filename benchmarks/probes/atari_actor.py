"""Steps per second on one core of an actor with the Nature CNN on Pong, and of a bare loop."""

import argparse
import json
import os
from collections.abc import Callable

import jax
from ale_py.vector_env import AtariVectorEnv

from benchmarks.probes.turns import steps_per_second
from qfleet.actors.forward import Forward
from qfleet.config.layers import new_config
from qfleet.launch.tables import open_table
from qfleet.learners.coordinator import Coordinator
from qfleet.messages import Snapshot
from qfleet.replay.limiter import RateLimiter
from qfleet.runs.task import Task
from qfleet.system.backends import start_on_one_cpu_thread

SECONDS = 6  # For each kind.


def blocks_of(kind: str, task: Task) -> Callable[[], int]:
    config = task.config
    size = config.envs_per_actor * config.block_steps
    params = jax.jit(task.algorithm.init)(jax.random.key(config.seed))
    if kind == "actor":
        limiter = RateLimiter(None, 1, 1, 0)
        link = Coordinator(budget=10**9, actors=1, limiter=limiter, snapshot=Snapshot(0, params))
        actor = task.actor(0, open_table(config, task.layout), link, remote=True)
        return lambda: size * actor.step(timeout=1)
    envs = AtariVectorEnv(
        "pong", config.envs_per_actor, num_threads=1, repeat_action_probability=0.25
    )
    forward, stacks = Forward(task.algorithm), envs.reset(seed=config.seed)[0]

    def bare_block() -> int:
        nonlocal stacks
        for _ in range(config.block_steps):
            stacks = envs.step(forward(params, {"observation": stacks}).scores.argmax(axis=-1))[0]
        return size

    return bare_block


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    start_on_one_cpu_thread()
    config = new_config("atari-apex", {"seed": options.seed, "epsilon": 0.05})
    blocks = {kind: blocks_of(kind, Task.of(config)) for kind in ("actor", "bare")}
    print(json.dumps(steps_per_second(blocks, SECONDS)))


if __name__ == "__main__":
    main()
