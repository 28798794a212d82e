"""Compiled `pqn` beside Rejax's, with the same network, environments and epochs."""

import statistics
from collections.abc import Callable
from functools import partial

from benchmarks import harness, tables
from benchmarks.suite import Contender, Figures, Results, Suite

STEPS = 2**20
OURS = f"""
    --env CartPole-v1 --agent pqn --launch compiled --envs-per-actor 128 --block-steps 32
    --samples-per-insert 2 --batch-size 256 --hidden-sizes 64 64 --no-dueling --eval-episodes 16
    --learning-rate-schedule constant --epsilon-decay-steps {STEPS // 10}
"""
THEIRS = f"total_timesteps={STEPS} num_minibatches=16"
# The learning rate and lambda of each, from 1e-3 or 3e-3 and 0.8 or 0.95, on seeds 100 and 101.
TUNED = {"qfleet": (3e-3, 0.95), "rejax": (3e-3, 0.95)}


def qfleet_to_goal(rate: float, decay: float, seed: int) -> Figures:
    tuned = f"--learning-rate {rate} --trace-decay {decay} --seed {seed}"
    return harness.train_until_solved(
        f"{OURS} --steps {STEPS} --eval-every 32768 {tuned}", "cartpole"
    )


def rejax_to_goal(rate: float, decay: float, seed: int) -> Figures:
    tuned = f"learning_rate={rate} td_lambda={decay}"
    normalized = "normalize_observations=true normalize_rewards=true"
    return harness.peer("rejax", f"pqn_rejax solve {THEIRS} {tuned} {normalized}", seed)


def measure(to_goal: Callable[[int], Figures], seed: int) -> Figures:
    return harness.cold_and_warm(partial(to_goal, seed))


def solve_table(results: Results) -> str:
    rows = []
    labels = {"cold": "Seconds, compiling", "warm": "Seconds, from the cache"}
    for key, label in labels.items():
        both = [tables.or_never(results[who][key]) for who in TUNED]
        ours, theirs = map(statistics.median, both)
        rows.append([label, *map(tables.spread, both), f"{ours / theirs:.2f}"])
    return tables.markdown(["To 475", "qfleet", "Rejax", "Of Rejax's"], rows)


_SPEEDS = {
    "qfleet": Contender(
        partial(harness.speed_of_qfleet, harness.PYTHON, f"{OURS} --steps {STEPS} --eval-every 0"),
        "qfleet",
        "Also normalises, clips gradients by their norm, and logs",
    ),
    "rejax": Contender(partial(harness.peer, "rejax", f"pqn_rejax speed {THEIRS}"), "Rejax"),
}
SPEED = Suite(_SPEEDS, 3, partial(tables.speeds, _SPEEDS, ours="qfleet"))
SOLVE = Suite(
    {
        who: Contender(partial(measure, partial(to_goal, *TUNED[who])), who)
        for who, to_goal in (("qfleet", qfleet_to_goal), ("rejax", rejax_to_goal))
    },
    3,
    solve_table,
)
