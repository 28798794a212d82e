"""Throughput and memory as actors are added, each with one slow environment."""

import argparse
import contextlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks import harness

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


def measure(engine: str, actors: int) -> dict[str, float]:
    run_dir = harness.RUNS / "scaling" / f"{engine}-{time.time_ns()}"
    arguments = (
        f"{SETTINGS} --launch {engine} --actors {actors} --min-replay-size {WARM_UP_STEPS * actors}"
        f" --steps {(WARM_UP_STEPS + TIMED_STEPS) * actors}"
    )
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(harness.train, ENGINES[engine][0], arguments, run_dir)
        metrics = run_dir / "metrics.jsonl"
        while not (run.done() or (metrics.exists() and '"loss"' in metrics.read_text())):
            time.sleep(0.5)
        sizes = actor_megabytes()
        speed = run.result()["steps_per_second"]
    assert len(sizes) == actors
    return {"steps_per_second": speed, "actor_megabytes": statistics.median(sizes)}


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ENGINES, default=list(ENGINES))
    for engine in parser.parse_args().only:
        python, counts = ENGINES[engine]
        results = {}
        for actors in counts:
            result = results[actors] = measure(engine, actors)
            linear = actors * results[1]["steps_per_second"]
            print(
                f"{engine}, {actors} actors: {result['steps_per_second']:,.0f} steps/s, "
                f"{result['steps_per_second'] / linear:.0%} of linear, "
                f"{result['actor_megabytes']:.0f} MB each",
                flush=True,
            )
        harness.store("scaling", {engine: results | {"versions": harness.versions_in(python)}})


if __name__ == "__main__":
    main()
