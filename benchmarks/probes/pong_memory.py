"""How a process's memory grows as random play of Pong fills its table."""

import argparse
import contextlib
import json

import numpy as np
import psutil

from qfleet.actors.adders import make_adder
from qfleet.config.layers import new_config
from qfleet.launch.tables import open_table
from qfleet.runs.task import Task

KINDS = {
    "plain": {"replay_compression": False},
    "compressed": {"replay_compression": True},
    "reverb": {"replay": "reverb"},
}
READINGS = range(2000, 102_001, 20_000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    task = Task.of(config := new_config("atari-rainbow", KINDS[options.kind]))
    count, random = config.envs_per_actor, np.random.default_rng(options.seed)
    envs = task.source.make_batched(task.spec, count, "auto", options.seed)
    blocks = make_adder(config, task.layout, 0, envs.reset(options.seed), config.discount)
    items, sizes = [], []
    with contextlib.closing(open_table(config, task.layout)) as table:
        for wanted in READINGS:
            while len(table) < wanted:
                for actions in random.integers(task.spec.actions.count, size=(8, count)):
                    blocks.add(actions, envs.step(actions))
                table.insert(blocks.build())
            items.append(len(table))
            sizes.append(psutil.Process().memory_info().rss)
    print(json.dumps({"items": items, "bytes": sizes}))


if __name__ == "__main__":
    main()
