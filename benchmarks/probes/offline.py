"""Trains on a log with the command and no setting but the agent, and scores the kept policy."""

import argparse
import json
import tempfile
import time
from typing import Any

from qfleet.cli import main as qfleet_command

EPISODES = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("agent", "problem", "log", "--seed"):
        parser.add_argument(name)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as run_dir:
        flags = ["--data", options.log, "--agent", options.agent, "--seed", options.seed]
        assert qfleet_command(["train", *flags, "--run-dir", run_dir]) == 0
        trained_at = time.time()
        print(json.dumps({"score": score(run_dir, options.problem), "trained_at": trained_at}))


def score(run_dir: str, problem: str) -> float:
    import numpy as np

    import qfleet
    from benchmarks import logs, tasks

    policy = qfleet.load(run_dir)

    def act(shown: list[Any]) -> Any:  # One size of batch is compiled once.
        return policy(np.resize(shown, (EPISODES, len(shown[0]))))[: len(shown)]

    return tasks.score(logs.PROBLEMS[problem].make, act, EPISODES)


if __name__ == "__main__":
    main()
