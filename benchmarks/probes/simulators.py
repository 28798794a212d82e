"""A run on a simulator with candidates or durations, judged on fresh instances. Prints JSON."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import qfleet
import qfleet.training  # Now, so that the first run is not timed with its imports.
from benchmarks.simulators import job_shop, knapsack, timed_queue
from examples import shop
from qfleet.cli.compilation_cache import keep_compilations

Player = Callable[[Any], int]
_SECONDS_IN_A_DAY = 86_400.0
_FIRST_TUNING_SEED, _FIRST_TUNING_INSTANCE = 100, 10_000


class Simulator(NamedTuple):
    """What a run is given, and the percentages by which a player is judged. Lower is better."""

    settings: dict[str, Any]
    rule: Player | None
    judge: Callable[[Player, int], dict[str, float]]  # It also takes the first instance's seed.


def _on_knapsacks(player: Player, first: int) -> dict[str, float]:
    return {
        "usual": knapsack.gap(player, 50, range(first, first + 500)),
        "long": knapsack.gap(player, 200, range(first, first + 100)),
    }


def _in_the_shop(player: Player, first: int) -> dict[str, float]:
    def excess(instances: int, **keywords: int) -> float:
        seeds = range(first, first + instances)
        ours, rules = (
            sum(shop.dispatching(x, seed=seed, **keywords) for seed in seeds)
            for x in (player, shop.atcs)
        )
        return 100 * (ours / rules - 1)

    return {"usual": excess(500), "long": excess(50, jobs=120, backlog=50)}


def _in_job_shops(player: Player, first: int) -> dict[str, float]:
    """Taillard's instances are played only by the seeds that are reported."""
    ours, rules = (
        sum(job_shop.job_shop(x, seed=seed) for seed in range(first, first + 50))
        for x in (player, job_shop.most_work_remaining)
    )
    figures = {"usual": 100 * (ours / rules - 1)}
    return figures if first else figures | {"taillard": job_shop.taillard_gap(player)}


def _at_the_queue(player: Player, _: int) -> dict[str, float]:
    return {"usual": 100 * (1 - timed_queue.rate_of(player) / timed_queue.best_rate())}


_IN_SECONDS = {"env": timed_queue.timed_queue, "env_kwargs": {"day": _SECONDS_IN_A_DAY}}
SIMULATORS = {
    "knapsack": Simulator({"env": knapsack.Knapsack}, knapsack.greedy, _on_knapsacks),
    "shop": Simulator({"env": shop.dispatching}, shop.atcs, _in_the_shop),
    "job-shop": Simulator({"env": job_shop.job_shop}, job_shop.most_work_remaining, _in_job_shops),
    "queue-days": Simulator({"env": timed_queue.timed_queue}, None, _at_the_queue),
    "queue-seconds": Simulator(_IN_SECONDS, None, _at_the_queue),
}


def measure(name: str, seed: int, with_rule: bool = False, **settings: Any) -> dict[str, Any]:
    simulator = SIMULATORS[name]
    settings |= simulator.settings | ({"rule": simulator.rule} if with_rule else {})
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        result = qfleet.train(seed=seed, run_dir=folder, progress=False, **settings)
        seconds, policy = time.process_time() - started, result.policy
    first = _FIRST_TUNING_INSTANCE if seed >= _FIRST_TUNING_SEED else 0
    return simulator.judge(policy, first) | {"cpu_seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("simulator", choices=SIMULATORS)
    parser.add_argument("--seed", type=int, required=True, help="From 100 on, for tuning.")
    parser.add_argument("--settings", type=json.loads, default={}, help="As a JSON object.")
    parser.add_argument("--rule", action="store_true", help="Gives the run the simulator's rule.")
    options = parser.parse_args()
    keep_compilations()  # As the command does.
    print(json.dumps(measure(options.simulator, options.seed, options.rule, **options.settings)))


if __name__ == "__main__":
    main()
