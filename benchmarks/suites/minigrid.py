"""MiniGrid's tasks whose only reward is at the goal, with a novelty bonus and without."""

from functools import partial

from benchmarks import harness, tables
from benchmarks.suite import Contender, Figures, Results, Suite

EPISODES = 200
# Each task's budget of steps, and the score at which a run stops.
TASKS = {
    "DoorKey-8x8-v0": (600_000, 0.95),
    "KeyCorridorS3R1-v0": (100_000, 0.93),
    "MultiRoom-N4-S5-v1": (200_000, 0.6),
}
SHARED = "--discount 0.95 --n-step 5 --samples-per-insert 4"
SHARED += " --eval-every 20000 --eval-episodes 48 --eval-max-steps 80"
WAYS = {"novelty": "--novelty-bonus 1", "dqn": ""}


def measure(task: str, way: str, seed: int) -> Figures:
    (steps, goal), run_dir = TASKS[task], harness.RUNS / "minigrid" / f"{task}-{way}"
    arguments = f"--env minigrid:MiniGrid-{task} --steps {steps} --stop-at-return {goal}"
    summary = harness.train(
        harness.PYTHON, f"{arguments} {SHARED} {WAYS[way]} --seed {seed}", run_dir
    )
    return {
        "mean_return": harness.evaluate(harness.PYTHON, run_dir, EPISODES)["mean_return"],
        "steps": summary["env_steps"],
        "versions": harness.versions_in(harness.PYTHON),
    }


def table(results: Results) -> str:
    rows = [
        (
            task,
            f"`{flags or way}`",
            tables.each(results[f"{task}-{way}"]["mean_return"]),
            tables.spread(results[f"{task}-{way}"]["steps"]),
        )
        for task in TASKS
        for way, flags in WAYS.items()
    ]
    return tables.markdown(["Task", "With", "Each seed's score", "Steps"], rows)


SUITE = Suite(
    {
        f"{task}-{way}": Contender(partial(measure, task, way), way)
        for task in TASKS
        for way in WAYS
    },
    5,
    table,
)
