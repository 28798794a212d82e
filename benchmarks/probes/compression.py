"""Steps per second of a preset's actor, table and learner, with replay plain and compressed."""

import argparse
import json
from collections.abc import Callable

from benchmarks.probes.turns import steps_per_second
from qfleet.config.layers import new_config
from qfleet.launch.tables import open_table
from qfleet.learners.coordinator import Coordinator
from qfleet.learners.learner import Learner, ReplayBatches, make_limiter
from qfleet.runs.task import Task
from qfleet.system.backends import start_without_async_dispatch

SECONDS, BLOCKS_PER_TURN = 15, 3  # For each kind.


def turns_of(task: Task) -> Callable[[], int]:
    config, table = task.config, open_table(task.config, task.layout)
    limiter = make_limiter(config, task.layout, config.envs_per_actor)
    batches = ReplayBatches(table, task.layout, config.frame_stack)
    learner = Learner(task.algorithm, batches, config, limiter.samples_per_call)
    link = Coordinator(budget=10**9, actors=1, limiter=limiter, snapshot=learner.snapshot)
    actor = task.actor(0, table, link, remote=False)

    def turn() -> int:
        before = link.env_steps
        for _ in range(BLOCKS_PER_TURN):
            actor.step(timeout=0)
            while link.claim_call(timeout=0):
                learner.step(link.env_steps)
        learner.finish()
        return link.env_steps - before

    while not learner.snapshot.version:
        turn()
    return turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    start_without_async_dispatch()
    settings = {"seed": options.seed, "min_replay_size": 1000}
    turns = {
        kind: turns_of(Task.of(new_config(options.preset, settings | {"replay_compression": on})))
        for kind, on in (("plain", False), ("compressed", True))
    }
    print(json.dumps(steps_per_second(turns, SECONDS)))


if __name__ == "__main__":
    main()
