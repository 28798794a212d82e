"""Workload W1: qfleet and its peers in alternation. Prints medians and ratios."""

import argparse
import functools
import json
import statistics
from typing import Any

from benchmarks import harness
from benchmarks.peers import w1_common as w1

# Sixteen steps per block make 64 updates per call: the group that the peers get too.
SETTINGS = f"""
    --env {w1.ENV_ID} --vectorization sync --hidden-sizes {" ".join(map(str, w1.HIDDEN_SIZES))}
    --batch-size {w1.BATCH_SIZE} --n-step {w1.N_STEP} --samples-per-insert {w1.SAMPLES_PER_INSERT}
    --min-replay-size {w1.MIN_REPLAY_SIZE} --max-replay-size {w1.MAX_REPLAY_SIZE}
    --discount {w1.DISCOUNT} --learning-rate {w1.LEARNING_RATE} --epsilon {w1.EPSILON}
    --target-update-period {w1.TARGET_UPDATE_PERIOD} --max-gradient-norm none
    --eval-every 0 --eval-episodes 1
"""
LOCAL = f"{SETTINGS} --envs-per-actor {w1.NUM_ENVS} --block-steps 16 --steps 350000"
TWO_ACTORS = f"{SETTINGS} --actors 2 --envs-per-actor {w1.NUM_ENVS // 2} --block-steps 32"
LAUNCHPAD = f"{TWO_ACTORS} --launch launchpad --steps 80000"
RAY = f"{TWO_ACTORS} --launch ray --steps 200000"
RATIOS = [
    *(("qfleet", peer) for peer in ("sbx", "sb3", "acme")),
    ("qfleet-launchpad", "acme"),
    ("qfleet-ray", "rllib"),
    ("qfleet-ray", "qfleet"),
]


def time_peer(name: str, venv: str, seed: int) -> dict[str, Any]:
    python = harness.ROOT / ".venvs" / venv / "bin/python"
    output = harness.output_of([python, f"benchmarks/peers/w1_{name}.py", "--seed", str(seed)])
    return json.loads(output.splitlines()[-1])


def time_qfleet(python: Any, settings: str, seed: int) -> dict[str, Any]:
    summary = harness.train(python, f"{settings} --seed {seed}", harness.RUNS / "w1")
    return summary | {"versions": harness.versions_in(python)}


CONTENDERS = {
    "qfleet": functools.partial(time_qfleet, harness.PYTHON, LOCAL),
    "sbx": functools.partial(time_peer, "sbx", "baselines"),
    "sb3": functools.partial(time_peer, "sb3", "baselines"),
    "qfleet-launchpad": functools.partial(time_qfleet, harness.LAUNCHPAD_PYTHON, LAUNCHPAD),
    "acme": functools.partial(time_peer, "acme", "acme"),
    "qfleet-ray": functools.partial(time_qfleet, harness.PYTHON, RAY),
    "rllib": functools.partial(time_peer, "rllib", "rllib"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--store-as", default="w1", help="A name in benchmarks/results.")
    options = parser.parse_args()
    results: dict[str, dict[str, Any]] = {name: {} for name in options.only}
    for seed in range(options.rounds):
        for name in results:
            measured = CONTENDERS[name](seed)
            results[name]["versions"] = measured["versions"]
            for figure in ("steps_per_second", "samples_per_insert"):
                results[name].setdefault(figure, []).append(measured[figure])
            print(f"round {seed}: {name} {measured['steps_per_second']:,.0f} steps/s", flush=True)
    harness.store(options.store_as, results)

    speeds = {name: result["steps_per_second"] for name, result in results.items()}
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    for name, values in speeds.items():
        print(f"{name:18}{medians[name]:8,.0f} steps/s ({min(values):,.0f} to {max(values):,.0f})")
    for ours, peer in RATIOS:
        if ours in medians and peer in medians:
            print(f"{ours} / {peer}: {medians[ours] / medians[peer]:.2f}x")


if __name__ == "__main__":
    main()
