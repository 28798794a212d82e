"""Throughput, CPU time and memory as actors are added, each with one slow environment."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from benchmarks import harness, tables
from benchmarks.suite import Contender, Figures, Results, Suite
from qfleet.runs.metrics import Row, read_rows

ENGINES = {"ray": harness.PYTHON, "launchpad": harness.LAUNCHPAD_PYTHON}
ACTORS = (1, 16, 32)
SETTINGS = f"""
    {harness.PLAIN}
    --env benchmarks.slow_env:Slow --envs-per-actor 1 --samples-per-insert 1
    --hidden-sizes 64 64 --batch-size 128 --block-steps 100
    --eval-every 0 --eval-episodes 1 --eval-max-steps 10
"""
WARM_UP_STEPS, TIMED_STEPS = 400, 2000  # For each actor.


def measure(engine: str, actors: int, seed: int) -> Figures:
    python, steps = ENGINES[engine], (WARM_UP_STEPS + TIMED_STEPS) * actors
    run_dir = harness.RUNS / "scaling" / f"{engine}-{time.time_ns()}"
    with tempfile.TemporaryDirectory() as roll, ThreadPoolExecutor(1) as pool:
        arguments = (
            f"{SETTINGS} --launch {engine} --actors {actors} --steps {steps} --seed {seed}"
            f" --min-replay-size {WARM_UP_STEPS * actors} --env-kwargs roll={roll}"
        )
        run = pool.submit(harness.train, python, arguments, run_dir)

        def await_row(is_awaited: Callable[[Row], bool]) -> None:
            metrics = run_dir / "metrics.jsonl"
            while not (metrics.exists() and any(map(is_awaited, read_rows(metrics)))):
                if run.done():
                    run.result()
                    raise SystemExit(f"The run in {run_dir} ended before it could be measured.")
                time.sleep(0.5)

        await_row(lambda row: "loss" in row)
        family = psutil.Process().children(recursive=True)
        started, spent = time.monotonic(), cpu_seconds(family)
        await_row(lambda row: row["env_steps"] > 0.85 * steps)
        cores = (cpu_seconds(family) - spent) / (time.monotonic() - started)
        pids = [int(name) for name in os.listdir(roll)]  # The evaluator steps only at the end.
        # A proportional set size splits a shared page among those who share it.
        sizes = [psutil.Process(pid).memory_full_info().pss / 1e6 for pid in pids]
        speed = run.result()["steps_per_second"]
    assert len(sizes) == actors
    return {
        "steps_per_second": speed,
        "cpu_milliseconds": 1000 * cores / speed,
        "actor_megabytes": statistics.median(sizes),
        "versions": harness.versions_in(python),
    }


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def table(results: Results) -> str:
    rows = []
    for key, figures in results.items():
        engine, actors = key.split("-")
        speeds, sizes = figures["steps_per_second"], figures["actor_megabytes"]
        linear = int(actors) * statistics.median(results[f"{engine}-1"]["steps_per_second"])
        share = f"{statistics.median(speeds) / linear:.0%}"
        costs = map(tables.spread, (figures["cpu_milliseconds"], sizes))
        rows.append((engine.title(), actors, tables.spread(speeds), share, *costs))
    header = ["Engine", "Actors", "Steps/s", "Of linear", "CPU ms per step", "MB per actor"]
    return tables.markdown(header, rows)


CONTENDERS = {
    f"{engine}-{actors}": Contender(partial(measure, engine, actors), engine)
    for engine in ENGINES
    for actors in ACTORS
}
SUITE = Suite(CONTENDERS, 1, table)
