"""Wall time from the command to the first greedy evaluation that reaches a goal."""

import math
import statistics
import time
from functools import partial
from typing import NamedTuple

from benchmarks import harness, plots, tables
from benchmarks.probes.solved import GOALS
from benchmarks.suite import Contender, Figures, Results, Suite


class Task(NamedTuple):
    env: str
    eval_every: int
    limit: int  # Seconds after which a run counts as unsolved.


TASKS = {
    "cartpole": Task("CartPole-v1", 2000, 30),
    "acrobot": Task("Acrobot-v1", 4000, 45),
    "lunar_lander": Task("LunarLander-v3", 10_000, 60),
}
PEERS = {
    "sbx preset": "SBX, our recipe",
    "sbx zoo": "SBX, the zoo's recipe",
    "sb3 zoo": "Stable-Baselines3, the zoo's recipe",
}
LABELS = {"qfleet": "qfleet"} | PEERS


def measure(name: str, who: str, seed: int) -> Figures:
    task, started = TASKS[name], time.time()
    if who == "qfleet":
        preset, evaluation = name.replace("_", "-"), f"--eval-every {task.eval_every}"
        arguments = f"{preset} {evaluation} --eval-episodes 16 --seed {seed}"
        outcome = harness.train_until_solved(arguments, name)
    else:
        flags = f"--goal={GOALS[name]} --eval-every {task.eval_every} --limit {task.limit}"
        outcome = harness.peer("baselines", f"solve_baselines {who} {task.env} {flags}", seed)
    seconds = (outcome["solved_at"] or math.inf) - started
    return {
        "seconds": seconds if seconds <= task.limit else None,
        "steps": outcome["steps"],
        "versions": outcome["versions"],
    }


def times_of(results: Results, name: str) -> dict[str, list[float]]:
    return {who: tables.seconds_or_never(results[f"{name} {who}"]["seconds"]) for who in LABELS}


def table(results: Results) -> str:
    rows = []
    for name, task in TASKS.items():
        times = times_of(results, name).values()
        ours, *theirs = map(statistics.median, times)
        share = f"{'<' * (min(theirs) == math.inf)}{ours / min(*theirs, task.limit):.2f}"
        cells = [tables.spread(x).replace("never", f">{task.limit}") for x in times]
        rows.append((f"{task.env}, {GOALS[name]}", *cells, share))
    return tables.markdown(["Task and goal", *LABELS.values(), "Of the fastest peer"], rows)


def draw(results: Results) -> None:
    figure, row = plots.panels(len(TASKS), 10, 2.2)
    for axes, (name, task) in zip(row, TASKS.items(), strict=True):
        medians = [statistics.median(x) for x in times_of(results, name).values()]
        lengths = [min(x, task.limit) for x in medians]
        bars = axes.barh(list(LABELS.values()), lengths, color=["C0"] + ["silver"] * len(PEERS))
        texts = [f"{x:.1f}" if x < math.inf else f">{task.limit}" for x in medians]
        axes.bar_label(bars, texts, padding=3)
        axes.set(title=f"{task.env} to {GOALS[name]}", xlabel="Seconds", xmargin=0.2)
        axes.invert_yaxis()
        axes.tick_params(labelleft=axes is row[0], left=False)
    plots.save(figure, "solve")


CONTENDERS = {
    f"{name} {who}": Contender(partial(measure, name, who), who) for name in TASKS for who in LABELS
}
SUITE = Suite(CONTENDERS, 5, table, draw)
