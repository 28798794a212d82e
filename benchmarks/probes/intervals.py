"""Estimates a policy's return from a noisy log, and finds the true one by play."""

import argparse
import contextlib
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.wrappers import TimeLimit

import qfleet
from benchmarks import harness, logs, tasks
from examples.inventory import Inventory
from qfleet.cli import main as qfleet_command

EPISODES, EPISODES_FOR_THE_TRUTH, BATCH = 400, 1000, 50
# Each environment, and a logger's rule: order late, or admit everyone.
PROBLEMS: dict[str, tuple[Callable[[], Any], logs.Rule]] = {
    "inventory": (Inventory, logs.reorder_late),
    "admission": (tasks.Admission, lambda observation: 1),
}
FOLDER = harness.RUNS / "intervals"


def length_for(seed: int) -> int:
    """From 10 to 60, in an order in which any few seeds are spread out."""
    return 10 + 2 * (seed * 11 % 26)


def trained_policy(problem: str) -> Path:
    """Learned once, from a log of its own."""
    if not (run_dir := FOLDER / problem).exists():
        make, rule = PROBLEMS[problem]
        logs.write_log(path := FOLDER / f"{problem}.csv", make(), [rule, None], 30_000, seed=100)
        qfleet.train(data=path, run_dir=run_dir, progress=False)
    return run_dir


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=PROBLEMS)
    parser.add_argument("--seed", type=int, required=True)
    options = parser.parse_args()
    (make, rule), length = PROBLEMS[options.problem], length_for(options.seed)
    run_dir, path = (
        trained_policy(options.problem),
        FOLDER / f"{options.problem}-{options.seed}.csv",
    )
    logs.write_log(path, TimeLimit(make(), length), [rule], EPISODES * length, options.seed, 0.5)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert qfleet_command(["eval", str(run_dir), "--data", str(path), "--json"]) == 0
    worth, policy = json.loads(output.getvalue()), qfleet.load(run_dir)
    shown = np.loadtxt(path, np.float32, delimiter=",", skiprows=1)[:, 2:-5]
    np.save(path.with_suffix(".npy"), policy(shown))  # For a peer.

    def act(shown: list[Any]) -> Any:
        return policy(np.resize(shown, (BATCH, len(shown[0]))))[: len(shown)]

    true = tasks.score(lambda: TimeLimit(make(), length), act, EPISODES_FOR_THE_TRUTH)
    names = ("estimate", "interval", "logged_return", "logged_interval")
    print(json.dumps({"true": true, **{name: worth[name] for name in names}}))


if __name__ == "__main__":
    main()
