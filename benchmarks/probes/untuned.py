"""qfleet with no setting but the budget, or random play, on one of benchmarks/tasks.py."""

import argparse
import functools
import json
import tempfile

import qfleet
from benchmarks import tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks.TASKS)
    parser.add_argument("steps", type=int, help="0 is random play.")
    parser.add_argument("--seed", type=int, required=True)
    options = parser.parse_args()
    make, episodes = functools.partial(tasks.make, options.task), tasks.TASKS[options.task].episodes
    if not options.steps:
        (space := make().action_space).seed(options.seed)
        score = tasks.score(make, lambda batch: [space.sample() for _ in batch], episodes)
        print(json.dumps({"score": score}))
        return
    with tempfile.TemporaryDirectory() as folder:
        settings = {"steps": options.steps, "seed": options.seed, "run_dir": folder}
        summary = qfleet.train(env=make, progress=False, **settings).summary
        kept, last = qfleet.load(folder), qfleet.load(folder, last=True)
    figures = {
        "score": tasks.score(make, kept, episodes),
        "last": tasks.score(make, last, episodes),
    }
    figures |= {name: summary[name] for name in ("wall_seconds", "env_steps", "diagnoses")}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
