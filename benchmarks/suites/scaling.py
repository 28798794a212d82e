"""Throughput and memory as actors are added, each with one slow environment."""

import contextlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from benchmarks import harness, tables
from benchmarks.suite import Contender, Figures, Results, Suite

ENGINES = {
    "ray": (harness.PYTHON, (1, 16, 32)),
    "launchpad": (harness.LAUNCHPAD_PYTHON, (1, 16)),
}
SETTINGS = """
    --env benchmarks.slow_env:Slow --envs-per-actor 1 --samples-per-insert 1
    --hidden-sizes 64 64 --batch-size 128 --block-steps 100
    --eval-every 0 --eval-episodes 1 --eval-max-steps 10
"""
WARM_UP_STEPS, TIMED_STEPS = 400, 2000  # For each actor.


def measure(engine: str, actors: int, seed: int) -> Figures:
    python = ENGINES[engine][0]
    run_dir = harness.RUNS / "scaling" / f"{engine}-{time.time_ns()}"
    arguments = (
        f"{SETTINGS} --launch {engine} --actors {actors} --min-replay-size {WARM_UP_STEPS * actors}"
        f" --steps {(WARM_UP_STEPS + TIMED_STEPS) * actors} --seed {seed}"
    )
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(harness.train, python, arguments, run_dir)
        metrics = run_dir / "metrics.jsonl"
        while not (run.done() or (metrics.exists() and '"loss"' in metrics.read_text())):
            time.sleep(0.5)
        sizes = actor_megabytes()
        speed = run.result()["steps_per_second"]
    assert len(sizes) == actors
    figures = {"steps_per_second": speed, "actor_megabytes": statistics.median(sizes)}
    return figures | {"versions": harness.versions_in(python)}


def actor_megabytes() -> list[float]:
    """Proportional set sizes, in which a shared page is split among those who share it."""
    sizes = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            in_actor_node = any(word.startswith("actor/") for word in process.parent().cmdline())
            name = "".join(process.cmdline()[:1])
            if name.startswith("ray::Actor") or (in_actor_node and "python" in name):
                sizes.append(process.memory_full_info().pss / 1e6)
    return sizes


def table(results: Results) -> str:
    rows = []
    for key, figures in results.items():
        engine, actors = key.split("-")
        speeds, sizes = figures["steps_per_second"], figures["actor_megabytes"]
        linear = int(actors) * statistics.median(results[f"{engine}-1"]["steps_per_second"])
        share = f"{statistics.median(speeds) / linear:.0%}"
        rows.append((engine.title(), actors, tables.spread(speeds), share, tables.spread(sizes)))
    return tables.markdown(["Engine", "Actors", "Steps/s", "Of linear", "MB per actor"], rows)


CONTENDERS = {
    f"{engine}-{actors}": Contender(partial(measure, engine, actors), engine)
    for engine, (_, counts) in ENGINES.items()
    for actors in counts
}
SUITE = Suite(CONTENDERS, 1, table)
