"""Learning from logs, beside d3rlpy: the scores, and apart from those the seconds."""

import itertools
import json
import statistics
import time
from functools import partial
from pathlib import Path

from benchmarks import harness, logs, tables
from benchmarks.suite import Contender, Figures, Results, Suite
from qfleet.actors.scores import shown

AGENTS = ("cql", "bcq", "bc")
SIDES = ("qfleet", "d3rlpy")
# Its defaults, made for millions of updates, copy the target once in these 10,000.
TUNED = {"batch_size": 64, "learning_rate": 3e-4, "target_update_interval": 100}
# The default flattens the odds of two actions until BCQ rules out neither, and it diverges.
SHARPER_CLONING = {"beta": 0.01}


def log_of(problem: str, kind: str, seed: int) -> tuple[Path, float]:
    """The file, and its mean return. Both sides read the same."""
    path = harness.RUNS / "logs" / f"{problem}-{kind}-{seed}.csv"
    if not (note := path.with_suffix(".json")).exists():
        note.write_text(json.dumps(logs.write_play(path, problem, kind, seed)))
    return path, json.loads(note.read_text())


def measure(side: str, agent: str, problem: str, kind: str, seed: int) -> Figures:
    """The seconds run from the command's start until the policy is trained."""
    path, logged = log_of(problem, kind, seed)
    started = time.time()
    if side == "qfleet":
        figures = harness.probe(harness.PYTHON, f"offline {agent} {problem} {path}", seed)
    else:
        settings = {} if agent == "bc" else TUNED
        if (agent, problem) == ("bcq", "cartpole") and kind != "random":
            settings = TUNED | SHARPER_CLONING
        config = json.dumps(settings, separators=(",", ":"))
        script = f"offline_d3rlpy {agent} {problem} {path} --config {config}"
        figures = harness.peer("d3rlpy", script, seed)
    return figures | {"logged": logged, "seconds": figures.pop("trained_at") - started}


def score(*arguments: str | int) -> Figures:
    figures = measure(*arguments)  # type: ignore[arg-type]
    return {name: figures[name] for name in ("score", "logged", "versions")}


def seconds(side: str, agent: str, problem: str, seed: int) -> Figures:
    with harness.empty_compilation_cache():
        figures = measure(side, agent, problem, "mixed", seed)
    return {name: figures[name] for name in ("seconds", "versions")}


def scores_table(results: Results) -> str:
    rows = []
    for problem, kind in itertools.product(logs.PROBLEMS, logs.KINDS):
        runs = [results[f"{problem}/{kind}/{side}-{agent}"] for agent in AGENTS for side in SIDES]
        logged = shown(float(f"{statistics.fmean(runs[0]['logged']):.3g}"))
        label = f"{logs.PROBLEMS[problem].label}, {kind}"
        rows.append([label, logged, *(tables.mean_and_interval(run["score"]) for run in runs)])
    names = [name for agent in AGENTS for name in (f"`{agent}`", f"d3rlpy's {agent.upper()}")]
    return tables.markdown(["Log", "Logger", *names], rows)


def seconds_table(results: Results) -> str:
    rows = []
    for agent in AGENTS:
        ours, theirs = (
            [results[f"{problem}/{side}-{agent}"]["seconds"][0] for problem in logs.PROBLEMS]
            for side in SIDES
        )
        ratios = [f"{a / b:.2f}" for a, b in zip(ours, theirs, strict=True)]
        rows.append([f"`{agent}`", tables.each(ours), tables.each(theirs), ", ".join(ratios)])
    problems = ", ".join(problem.label for problem in logs.PROBLEMS.values())
    return tables.markdown([f"Seconds: {problems}", *SIDES, "Ratio"], rows)


def large_table(results: Results) -> str:
    names = {"file": "The file, in GB", "seconds": "Seconds until it is read", "gb": "Peak GB"}
    rows = [[f"{int(n):,}", *(tables.each(x[name]) for name in names)] for n, x in results.items()]
    return tables.markdown(["Rows", *names.values()], rows)


LARGE = Suite(
    {
        str(rows): Contender(partial(harness.probe, harness.PYTHON, f"large_log {rows}"), "")
        for rows in (10**6, 10**7)
    },
    1,
    large_table,
)
SCORES = Suite(
    {
        f"{problem}/{kind}/{side}-{agent}": Contender(
            partial(score, side, agent, problem, kind), side
        )
        for problem, kind, agent, side in itertools.product(
            logs.PROBLEMS, logs.KINDS, AGENTS, SIDES
        )
    },
    5,
    scores_table,
)
SECONDS = Suite(
    {
        f"{problem}/{side}-{agent}": Contender(partial(seconds, side, agent, problem), side)
        for problem, agent, side in itertools.product(logs.PROBLEMS, AGENTS, SIDES)
    },
    1,
    seconds_table,
)
