"""How costly a step must be before more processes are faster than one."""

import statistics
from functools import partial

from benchmarks import tables
from benchmarks.harness import PYTHON, speed_of_qfleet
from benchmarks.suite import Contender, Results, Suite
from benchmarks.suites import w1

STEPS = {10: 150_000, 50: 80_000, 200: 30_000, 1000: 10_000}  # By the microseconds of one.
WAYS = {
    "sync": ("One process", w1.LOCAL),
    "workers": ("`workers`", f"{w1.LOCAL} --vectorization workers"),
    "ray": ("Two actors on Ray", w1.RAY),
}


def _contender(way: str, cost: int) -> Contender:
    label, settings = WAYS[way]
    env = f"--env benchmarks.peers.burning:Burning --env-kwargs microseconds={cost}"
    arguments = f"{settings} {env} --steps {STEPS[cost]}"
    return Contender(partial(speed_of_qfleet, PYTHON, arguments), label)


def table(results: Results) -> str:
    rows = []
    for cost in STEPS:
        speeds = [results[f"{way}-{cost}"]["steps_per_second"] for way in WAYS]
        alone, *others = map(statistics.median, speeds)
        ratios = ", ".join(f"{speed / alone:.2f}" for speed in others)
        rows.append([f"{cost:,}", *map(tables.spread, speeds), ratios])
    labels = [label for label, _ in WAYS.values()]
    return tables.markdown(["Microseconds a step", *labels, "Of one process"], rows)


SUITE = Suite({f"{way}-{cost}": _contender(way, cost) for cost in STEPS for way in WAYS}, 3, table)
