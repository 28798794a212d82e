"""A run with limits, judged exactly on one of benchmarks/operations/limited.py. Prints JSON."""

import argparse
import json
import tempfile
import time
from typing import Any

import qfleet
import qfleet.training  # Now, so that the first run is not timed with its imports.
from benchmarks.operations.limited import LIMITED, limited_model_of
from benchmarks.operations.problem import Problem
from qfleet.cli.compilation_cache import keep_compilations


def measure(name: str, seed: int, **settings: Any) -> dict[str, Any]:
    problem = LIMITED[name]
    with tempfile.TemporaryDirectory() as folder:
        own = {"seed": seed, "run_dir": folder, "progress": False, "limits": problem.limits}
        steps, started = Problem.steps_taken, time.process_time()
        result = qfleet.train(env=f"{problem.__module__}:{problem.__name__}", **own | settings)
        steps, seconds = Problem.steps_taken - steps, time.process_time() - started
        policy, model = qfleet.load(folder), limited_model_of(problem)
    choices = model.choices_of(policy)
    return {
        "gap": model.gap(choices),
        "measures": model.measures(choices),
        "is_kept": bool(model.keeps_limits(choices)),
        "claims_kept": result.summary["keeps_limits"],
        "simulator_steps": steps,
        "cpu_seconds": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="+", choices=LIMITED)
    parser.add_argument("--seed", type=int, nargs="+", required=True)
    parser.add_argument("--settings", type=json.loads, default={}, help="As a JSON object.")
    options = parser.parse_args()
    keep_compilations()  # As the command does.
    for name in options.problems:
        for seed in options.seed:
            figures = measure(name, seed, **options.settings)
            print(json.dumps({"problem": name, "seed": seed} | figures), flush=True)


if __name__ == "__main__":
    main()
