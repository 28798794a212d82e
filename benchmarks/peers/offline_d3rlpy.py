"""d3rlpy's discrete CQL, BCQ or cloning, on a log of benchmarks/logs.py. Prints JSON."""

import argparse
import json
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import d3rlpy
import numpy as np
import torch
from d3rlpy import algos, preprocessing

sys.path.append(str(Path(__file__).parents[2]))
from benchmarks import logs, tasks

QUIET = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
VERSIONS = {name: version(name) for name in ("d3rlpy", "torch", "gymnasium")}


def dataset_in(path: str, actions: int) -> Any:
    table = np.loadtxt(path, delimiter=",", skiprows=1, dtype=np.float32)
    taken, rewards, terminated, truncated = table[:, -5:-1].T
    timeouts = truncated * (1 - terminated)
    return d3rlpy.dataset.MDPDataset(
        table[:, 2:-5], taken.astype(int), rewards, terminated, timeouts, action_size=actions
    )


def scalers(dataset: Any) -> dict[str, Any]:
    """Rewards are not centred, since that would change what ending an episode is worth."""
    rewards = np.concatenate([episode.rewards for episode in dataset.episodes])
    multiplier = float(1 / np.sqrt(np.mean(rewards**2)))
    return {
        "observation_scaler": preprocessing.StandardObservationScaler(),
        "reward_scaler": preprocessing.MultiplyRewardScaler(multiplier),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agent", choices=["cql", "bcq", "bc"])
    parser.add_argument("problem", choices=logs.PROBLEMS)
    parser.add_argument("log")
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--config", type=json.loads, default={}, help="Over its defaults, as JSON.")
    options = parser.parse_args()
    torch.set_num_threads(1)  # Its fastest, with networks this small.
    d3rlpy.seed(options.seed)
    make = logs.PROBLEMS[options.problem].make
    dataset = dataset_in(options.log, int(make().action_space.n))
    kinds = {"cql": algos.DiscreteCQLConfig, "bcq": algos.DiscreteBCQConfig}
    config = scalers(dataset) | options.config
    if options.agent == "bc":
        del config["reward_scaler"]
    model = kinds.get(options.agent, algos.DiscreteBCConfig)(**config).create("cpu:0")
    model.fit(dataset, options.steps, options.steps, **QUIET)
    trained_at = time.time()
    score = tasks.score(make, lambda shown: model.predict(np.array(shown)), 50)
    print(json.dumps({"score": score, "trained_at": trained_at, "versions": VERSIONS}))


if __name__ == "__main__":
    main()
