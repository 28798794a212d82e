"""What a decision costs: through `simulation`, as an environment, and by its rows. Prints JSON."""

import argparse
import json
import resource
import tempfile
import time
from typing import Any

import numpy as np

import qfleet
from benchmarks.simulators.shop_env import ShopEnv
from examples.shop import dispatching

_SHOPS = {"simulation": dispatching, "environment": ShopEnv}
_BARE_STEPS, _SHOP_STEPS, _ROW_STEPS = 50_000, 40_000, 6000


@qfleet.simulation
def offers(agent: Any, seed: int, rows: int) -> None:
    """Twenty choices among so many rows of four numbers."""
    random = np.random.default_rng(seed)
    for _ in range(20):
        options = random.random((rows, 4))
        agent.reward(options[agent.choose(options), 0])


def bare_microseconds(env: Any) -> float:
    env.reset(seed=0)
    started = time.perf_counter()
    for _ in range(_BARE_STEPS):
        if env.step(0)[2]:
            env.reset()
    return 1e6 * (time.perf_counter() - started) / _BARE_STEPS


def in_training(**settings: Any) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        summary = qfleet.train(run_dir=folder, progress=False, **settings).summary
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"microseconds": 1e6 / summary["steps_per_second"], "megabytes": megabytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", help=f"One of {', '.join(_SHOPS)}, or a number of rows.")
    parser.add_argument("--seed", type=int, required=True)
    options = parser.parse_args()
    if env := _SHOPS.get(options.case):
        figures = {"bare": bare_microseconds(env())}
        figures |= in_training(env=env, steps=_SHOP_STEPS, seed=options.seed)
    else:
        keywords = {"rows": int(options.case)}
        figures = in_training(
            env=offers,
            env_kwargs=keywords,
            steps=_ROW_STEPS,
            samples_per_insert=4,
            seed=options.seed,
        )
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
