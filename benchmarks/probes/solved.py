"""`on_metrics` callbacks that end a run at its first evaluation to reach a goal, and say when."""

import json
import time
from collections.abc import Callable


def reaching(goal: float) -> Callable[[dict[str, float]], None]:
    def report(row: dict[str, float]) -> None:
        if row.get("eval_return", goal - 1) >= goal:
            print(json.dumps({"solved_at": time.time(), "steps": row["env_steps"]}), flush=True)
            raise SystemExit(0)

    return report


GOALS = {"cartpole": 475, "acrobot": -90, "lunar_lander": 200, "popgym": 0.9, "memory_len": 1}


def evaluations(row: dict[str, float]) -> None:
    """Ends nothing, and prints the time, step and score of each."""
    if "eval_return" in row:
        print(json.dumps([time.time(), row["env_steps"], row["eval_return"]]), flush=True)


def __getattr__(task: str) -> Callable[[dict[str, float]], None]:
    if task not in GOALS:
        raise AttributeError(task)
    return reaching(GOALS[task])
