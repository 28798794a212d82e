"""d3rlpy's fitted Q evaluation of a policy whose actions lie beside a log. Prints JSON.

To estimate an undiscounted return, it sees the time too, and an episode's end is terminal.
"""

import argparse
import json
from pathlib import Path
from types import SimpleNamespace

import d3rlpy
import numpy as np
import torch
from offline_d3rlpy import QUIET, VERSIONS

UPDATES = 8000
# The default period would carry a reward back only 80 steps, with no time to settle.
TUNED = {"gamma": 1.0, "learning_rate": 3e-4, "target_update_interval": 50}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--seed", type=int, required=True)
    options = parser.parse_args()
    torch.set_num_threads(1)
    d3rlpy.seed(options.seed)
    table = np.loadtxt(options.log, delimiter=",", skiprows=1, dtype=np.float32)
    shown = (table[:, 1:-5] - table[:, 1:-5].mean(axis=0)) / table[:, 1:-5].std(axis=0)
    taken, rewards, terminated, truncated = table[:, -5:-1].T
    unit, chosen = np.sqrt(np.mean(rewards**2)), np.load(options.log.with_suffix(".npy"))
    by_row = dict(zip(map(bytes, shown), chosen.tolist(), strict=True))

    def best(batch: torch.Tensor) -> torch.Tensor:  # After an episode's end it is shown zeros.
        return torch.tensor([by_row.get(bytes(row), 0) for row in batch.numpy()])

    dataset = d3rlpy.dataset.MDPDataset(
        shown, taken.astype(int), rewards / unit, np.maximum(terminated, truncated)
    )
    policy = SimpleNamespace(impl=SimpleNamespace(predict_best_action=best))
    model = d3rlpy.ope.DiscreteFQE(policy, d3rlpy.ope.FQEConfig(**TUNED), "cpu:0")
    model.fit(dataset, UPDATES, UPDATES, **QUIET)
    first = table[:, 1] == 0
    estimate = unit * model.predict_value(shown[first], chosen[first]).mean()
    print(json.dumps({"estimate": float(estimate), "versions": VERSIONS}))


if __name__ == "__main__":
    main()
