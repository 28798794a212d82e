"""Tasks that need memory: beside RecurrentPPO, cell by cell, and by the length of the delay."""

import json
import math
import shutil
import statistics
import time
from functools import partial

from benchmarks import harness, tables
from benchmarks.suite import Contender, Figures, Results, Suite

TASKS = ("RepeatFirstEasy", "RepeatPreviousEasy", "PositionOnlyCartPoleEasy")
SCORES = (0.5, 0.9)
LIMIT = 45  # Seconds after which a score counts as not reached.
PEERS = {
    "zoo": {},
    "tuned": {"envs": 32, "batch_size": 1024, "n_epochs": 6, "learning_rate": 3e-3}
    | {"decay_steps": 10**6},
}
CELLS = {
    "`lru`": "",
    "`lru`, whole episodes": "--sequence-length 402 --burn-in 0 --batch-size 1",
    "`gru`": "--memory gru",
    "`lstm`": "--memory lstm",
}
DELAYS = (10, 30, 100)


def env_of(task: str) -> str:
    return f"popgym:popgym-{task}-v0"


def race(task: str, who: str, seed: int) -> Figures:
    run_dir = harness.RUNS / "popgym"
    shutil.rmtree(run_dir, ignore_errors=True)
    started = time.time()
    if who in PEERS:
        flags = f"--goal {max(SCORES)} --eval-every 4000 --episodes 32 --limit {LIMIT}"
        changes = json.dumps(PEERS[who]).replace(" ", "")
        figures = harness.peer(
            "baselines", f"recurrent_ppo {env_of(task)} {flags} --changes {changes}", seed
        )
        curve = figures.pop("curve")
    else:
        command = f"-m qfleet train popgym --env {env_of(task)} --seed {seed} --no-progress"
        command += " --on-metrics benchmarks.probes.solved:evaluations"
        output = harness.output_of([harness.PYTHON, *command.split(), "--run-dir", run_dir])
        curve = [json.loads(line) for line in output.splitlines() if line.startswith("[")]
        figures = harness.probe(
            harness.PYTHON, f"play {run_dir.relative_to(harness.ROOT)} {env_of(task)}", seed
        )
    in_time = [(at - started, score) for at, _, score in curve if at - started <= LIMIT]
    return figures | {
        f"seconds_to_{goal}": next((at for at, score in in_time if score >= goal), None)
        for goal in SCORES
    }


def shown(seconds: list[float]) -> str:
    return tables.spread(seconds).replace("never", f">{LIMIT}")


def race_table(results: Results) -> str:
    rows = []
    for task in TASKS:
        for goal in SCORES:
            times = [
                tables.or_never(results[f"{task} {who}"][f"seconds_to_{goal}"])
                for who in ("qfleet", *PEERS)
            ]
            ours, *theirs = map(statistics.median, times)
            shares = [f"{'<' * (x == math.inf)}{ours / min(x, LIMIT):.2f}" for x in theirs]
            kept = tables.spread(results[f"{task} qfleet"]["score"]) * (goal == max(SCORES))
            rows.append((f"{task}, {goal}", *map(shown, times), ", ".join(shares), kept))
    peers = [f"RecurrentPPO, {who}" for who in PEERS]
    return tables.markdown(
        ["Task and score", "qfleet", *peers, "Of their times", "Kept policy"], rows
    )


def solve(arguments: str, goal: str, seed: int) -> Figures:
    started = time.time()
    outcome = harness.train_until_solved(f"{arguments} --seed {seed}", goal)
    seconds = outcome["solved_at"] and outcome["solved_at"] - started
    return {"seconds": seconds, "steps": outcome["steps"], "versions": outcome["versions"]}


def cells_table(results: Results) -> str:
    rows = [
        (
            cell,
            *(tables.spread(tables.or_never(results[f"{task} {i}"]["seconds"])) for task in TASKS),
        )
        for i, cell in enumerate(CELLS)
    ]
    return tables.markdown(["`memory`", *TASKS], rows)


def delays_table(results: Results) -> str:
    rows = []
    for delay in DELAYS:
        steps, seconds = (tables.or_never(results[str(delay)][x]) for x in ("steps", "seconds"))
        rows.append(
            (str(delay), tables.each([x / (delay + 1) for x in steps]), tables.spread(seconds))
        )
    return tables.markdown(["Length", "Episodes, by seed", "Seconds"], rows)


_CHAIN = "--env bsuite.environments.memory_chain:MemoryChain --agent r2d2 --eval-episodes 64"
_CHAIN += f" --eval-every 10000 {harness.RAW_UNITS}"
RACE = Suite(
    {
        f"{task} {who}": Contender(partial(race, task, who), who)
        for task in TASKS
        for who in ("qfleet", *PEERS)
    },
    5,
    race_table,
)
BY_CELL = Suite(
    {
        f"{task} {i}": Contender(
            partial(solve, f"popgym --env {env_of(task)} {flags}", "popgym"), cell
        )
        for task in TASKS
        for i, (cell, flags) in enumerate(CELLS.items())
    },
    3,
    cells_table,
)
BY_DELAY = Suite(
    {
        str(n): Contender(
            partial(solve, f"{_CHAIN} --env-kwargs memory_length={n}", "memory_len"), str(n)
        )
        for n in DELAYS
    },
    3,
    delays_table,
)
