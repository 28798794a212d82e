"""A comparison: contenders that run in alternation, and what is published of them."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from benchmarks import harness

Figures = dict[str, Any]  # Of one trial, with the `versions` that made them.
Results = dict[str, Figures]  # For each contender, each figure as a list over the seeds.


class Contender(NamedTuple):
    measure: Callable[[int], Figures]  # Takes a seed.
    label: str
    work: str = ""  # What it does, where that differs from the others.
    seeds: int | None = None  # In place of the suite's.


class Suite(NamedTuple):
    contenders: Mapping[str, Contender]
    seeds: int
    table: Callable[[Results], str]
    draw: Callable[[Results], None] | None = None


def run(name: str, suite: Suite, only: list[str] | None) -> None:
    """Goes on from the last finished trial. Results are stored only once all are in."""
    trials = _finished(name)
    chosen = {key: x for key, x in suite.contenders.items() if not only or key in only}
    for key in chosen:
        trials[key] = trials.get(key, [])
    counts = {key: contender.seeds or suite.seeds for key, contender in chosen.items()}
    for seed in range(max(counts.values(), default=0)):
        for key, contender in chosen.items():
            if len(trials[key]) == seed < counts[key]:
                figures = contender.measure(seed)
                trials[key].append(figures | {"machine": harness.machine()})
                _keep(name, trials)
                numbers = (f"{k} {x:.5g}" for k, x in figures.items() if isinstance(x, int | float))
                print(f"{name}, {key}, seed {seed}:", ", ".join(numbers), flush=True)
    if chosen:
        harness.store(name, {key: _by_figure(trials[key]) for key in chosen})


def forget(name: str, only: list[str] | None) -> None:
    _keep(name, {key: x for key, x in _finished(name).items() if only and key not in only})


def _finished(name: str) -> dict[str, list[Figures]]:
    path = harness.RUNS / "progress" / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def _keep(name: str, trials: dict[str, list[Figures]]) -> None:
    partial = harness.RUNS / "progress" / f"{name}.partial"
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.write_text(json.dumps(trials))
    partial.replace(partial.with_suffix(".json"))


def _by_figure(trials: list[Figures]) -> Figures:
    figures = {name: [trial[name] for trial in trials] for name in trials[0]}
    return figures | {name: trials[-1][name] for name in ("versions", "machine")}
