"""A comparison: contenders that run in alternation, and what is published of them."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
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
    summary: Callable[[Results], str] | None = None  # For the README's marker NAME-summary.


def run(name: str, suite: Suite, only: list[str] | None) -> None:
    """Goes on from the last finished trial. Results are stored only once all are in."""
    chosen = {key: x for key, x in suite.contenders.items() if not only or key in only}
    trials = {key: _finished(name, key) for key in chosen}
    counts = {key: contender.seeds or suite.seeds for key, contender in chosen.items()}
    for seed in range(max(counts.values(), default=0)):
        for key, contender in chosen.items():
            if len(trials[key]) == seed < counts[key]:
                figures = contender.measure(seed)
                trials[key].append(figures | {"machine": harness.machine()})
                _keep(name, key, trials[key])
                numbers = (f"{k} {x:.5g}" for k, x in figures.items() if isinstance(x, int | float))
                print(f"{name}, {key}, seed {seed}:", ", ".join(numbers), flush=True)
    if chosen:
        with harness.alone():
            harness.store(name, {key: _by_figure(trials[key]) for key in chosen})


def trial_of(name: str, key: str, seed: int) -> Figures:
    """For a contender that depends on another: from this round, or else from the stored results."""
    if seed < len(trials := _finished(name, key)):
        return trials[seed]
    if key not in (results := harness.stored(name)):
        raise SystemExit(f"Measure {key} first.")
    return {k: x[seed] if isinstance(x, list) else x for k, x in results[key].items()}


def forget(name: str, suite: Suite, only: list[str] | None) -> None:
    for key in only or suite.contenders:
        _progress(name, key).unlink(missing_ok=True)


def _progress(name: str, key: str) -> Path:
    return harness.RUNS / "progress" / name / f"{key}.json"


def _finished(name: str, key: str) -> list[Figures]:
    path = _progress(name, key)
    return json.loads(path.read_text()) if path.exists() else []


def _keep(name: str, key: str, trials: list[Figures]) -> None:
    partial = _progress(name, key).with_suffix(".partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.write_text(json.dumps(trials))
    partial.replace(_progress(name, key))


def _by_figure(trials: list[Figures]) -> Figures:
    figures = {name: [trial[name] for trial in trials] for name in trials[0]}
    return figures | {name: trials[-1][name] for name in ("versions", "machine")}
