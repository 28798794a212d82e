"""Wall time from the command to the first greedy evaluation that reaches a goal."""

import math
import statistics
import time
from functools import partial
from typing import NamedTuple

from benchmarks import harness, tables
from benchmarks.probes.solved import GOALS
from benchmarks.suite import Contender, Figures, Results, Suite


class Task(NamedTuple):
    env: str
    eval_every: int
    limit: int  # Seconds after which a run counts as unsolved.


TASKS = {
    "cartpole": Task("CartPole-v1", 2000, 30),
    "acrobot": Task("Acrobot-v1", 4000, 45),
    "lunar_lander": Task("LunarLander-v3", 10_000, 75),
}
PEERS = {
    "sbx tuned": "SBX, tuned here",
    "sbx zoo": "SBX, the zoo's recipe",
    "sb3 zoo": "Stable-Baselines3, the zoo's recipe",
}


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


def table(results: Results) -> str:
    rows = []
    for name, task in TASKS.items():
        times = {
            who: tables.seconds_or_never(results[f"{name} {who}"]["seconds"])
            for who in ("qfleet", *PEERS)
        }
        ours, *theirs = map(statistics.median, times.values())
        share = f"{ours / min(*theirs, task.limit):.2f}"
        cells = [tables.spread(x).replace("never", f">{task.limit}") for x in times.values()]
        share = share if min(theirs) < math.inf else f"<{share}"
        rows.append((f"{task.env}, {GOALS[name]}", *cells, share))
    return tables.markdown(
        ["Task and goal", "qfleet", *PEERS.values(), "Of the fastest peer"], rows
    )


CONTENDERS = {
    f"{name} {who}": Contender(partial(measure, name, who), who)
    for name in TASKS
    for who in ("qfleet", *PEERS)
}
SUITE = Suite(CONTENDERS, 5, table)
