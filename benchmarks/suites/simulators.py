"""Choices among candidates and at uneven times, beside their rules, and what a decision costs."""

import json
import statistics
from functools import partial
from typing import NamedTuple

from benchmarks import harness, tables
from benchmarks.suite import Contender, Figures, Results, Suite


class Case(NamedTuple):
    simulator: str
    label: str
    steps: int
    rows: dict[str, str]  # What each of its figures is.
    flags: str = ""


_KNAPSACKS = {"usual": "Gap to the optimum, 50 items", "long": "The same, 200 items"}
_SHOPS = {"usual": "Cost above ATCS's", "long": "The same, with 50 jobs waiting"}
_JOB_SHOPS = {"taillard": "Gap to the optimum, ta01 to ta10", "usual": "Makespan above the rule's"}
_QUEUES = {"usual": "Gap to the best rate"}
CASES = {
    "knapsack": Case("knapsack", "Knapsack", 300_000, _KNAPSACKS),
    "shop": Case("shop", "Shop in SimPy", 600_000, _SHOPS),
    "shop-rule": Case("shop", "The same, with `rule`", 150_000, _SHOPS, "--rule"),
    "job-shop": Case("job-shop", "Job shop", 300_000, _JOB_SHOPS),
    "queue-days": Case("queue-days", "Queue, in days", 50_000, _QUEUES),
    "queue-seconds": Case("queue-seconds", "Queue, in seconds", 50_000, _QUEUES),
}
_RULES = {"knapsack": "Greedy", "job-shop": "Most work remaining"}
_SHOPS_AS = {
    "environment": "The shop as an environment",
    "simulation": "The shop as a `simulation`",
}
_ROWS = (10, 100, 1000)


def trained(case: Case, seed: int) -> Figures:
    settings = json.dumps({"steps": case.steps}, separators=(",", ":"))
    arguments = f"{case.simulator} --settings {settings} {case.flags}"
    return harness.probe(harness.PYTHON, f"simulators {arguments}", seed)


def rule(simulator: str, _: int) -> Figures:
    from benchmarks.probes.simulators import SIMULATORS

    chosen = SIMULATORS[simulator]
    assert chosen.rule
    return chosen.judge(chosen.rule, 0) | {"versions": harness.versions_in(harness.PYTHON)}


def table(results: Results) -> str:
    rows = []
    for key, case in CASES.items():
        ours, theirs = results[key], results.get(f"{key}/rule")
        run = [case.label, f"{case.steps:,}", tables.rounded(statistics.fmean(ours["cpu_seconds"]))]
        for figure, words in case.rows.items():
            values = ours[figure]
            cell = f"{statistics.fmean(values):.2f}% ({min(values):.2f} to {max(values):.2f})"
            rows.append([*run, words, cell, f"{theirs[figure][0]:.2f}%" if theirs else ""])
            run = [""] * len(run)
    return tables.markdown(["Run", "Steps", "CPU seconds", "Figure", "qfleet", "Rule"], rows)


def cost_table(results: Results) -> str:
    rows = [
        [
            contender.label,
            *(
                tables.spread(results[key][name]) if name in results[key] else ""
                for name in ("bare", "microseconds", "megabytes")
            ),
        ]
        for key, contender in COSTS.contenders.items()
    ]
    return tables.markdown(["", "Microseconds a step, alone", "In training", "Peak MB"], rows)


def _cost(case: str, label: str) -> Contender:
    return Contender(partial(harness.probe, harness.PYTHON, f"rows {case}"), label)


SUITE = Suite(
    {key: Contender(partial(trained, case), case.label) for key, case in CASES.items()}
    | {f"{key}/rule": Contender(partial(rule, key), x, seeds=1) for key, x in _RULES.items()},
    5,
    table,
)
COSTS = Suite(
    {key: _cost(key, label) for key, label in _SHOPS_AS.items()}
    | {str(rows): _cost(str(rows), f"{rows:,} rows") for rows in _ROWS},
    3,
    cost_table,
)
