"""Steps per second on one core of an actor with the Nature CNN on Pong, and of a bare loop."""

import argparse
import json
import os
import timeit
from collections.abc import Callable

import jax
from ale_py.vector_env import AtariVectorEnv

from qfleet.actors.acting import greedy_forward
from qfleet.agents.tables import open_table
from qfleet.learners.coordinator import Coordinator
from qfleet.messages import Snapshot
from qfleet.replay.limiter import RateLimiter
from qfleet.runs.task import Task
from qfleet.settings.layers import new_config
from qfleet.xla import start_on_one_cpu_thread

BLOCKS = 25


def blocks_of(kind: str, task: Task) -> Callable[[], object]:
    config = task.config
    params = jax.jit(task.algorithm.init)(jax.random.key(config.seed))
    if kind == "actor":
        limiter = RateLimiter(None, 1, 1, 0)
        link = Coordinator(budget=10**9, actors=1, limiter=limiter, snapshot=Snapshot(0, params))
        actor = task.actor(0, open_table(config, task.layout), link, remote=True)
        return lambda: actor.step(timeout=1)
    envs = AtariVectorEnv(
        "pong", config.envs_per_actor, num_threads=1, repeat_action_probability=0.25
    )
    forward, stacks = greedy_forward(task.algorithm), envs.reset(seed=config.seed)[0]

    def bare_block() -> None:
        nonlocal stacks
        for _ in range(config.block_steps):
            stacks = envs.step(forward(params, {"observation": stacks}).argmax(axis=-1))[0]

    return bare_block


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    start_on_one_cpu_thread()
    config = new_config("atari-apex", {"seed": options.seed, "epsilon": 0.05})
    blocks = {kind: blocks_of(kind, Task.of(config)) for kind in ("actor", "bare")}
    seconds: dict[str, list[float]] = {kind: [] for kind in blocks}
    for _ in range(1 + BLOCKS):  # In turn, since the machine's speed swings more than they differ.
        for kind, block in blocks.items():
            seconds[kind].append(timeit.timeit(block, "gc.enable()", number=1))
    steps = BLOCKS * config.envs_per_actor * config.block_steps
    print(json.dumps({kind: steps / sum(times[1:]) for kind, times in seconds.items()}))


if __name__ == "__main__":
    main()
