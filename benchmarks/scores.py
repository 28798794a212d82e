"""Trains presets from the command line, times them, and evaluates each on 100 new episodes."""

import argparse
import json

from benchmarks import harness
from qfleet.settings.agents import AGENTS as FAMILY

AGENTS = ("dqn", "rainbow")
RELATIVES = [agent for agent in FAMILY if agent not in AGENTS]
# Each task's Python, arguments and number of seeds. Presets were tuned on seeds from 100 up.
TASKS = {
    **{f"cartpole-{agent}": (harness.PYTHON, f"cartpole --agent {agent}", 10) for agent in AGENTS},
    **{f"cartpole-{a}": (harness.PYTHON, f"cartpole --agent {a}", 5) for a in RELATIVES},
    "pendulum-bdq": (harness.PYTHON, "pendulum", 3),
    **{
        f"launchpad-{agent}": (
            harness.LAUNCHPAD_PYTHON,
            f"cartpole --agent {agent} --launch launchpad --actors 4",
            2,
        )
        for agent in AGENTS
    },
    **{
        f"{preset}-{agent}": (harness.PYTHON, f"{preset} --agent {agent}", 1)
        for preset in ("acrobot", "mountain-car", "lunar-lander")
        for agent in AGENTS
    },
}
PICTURED = [f"cartpole-{agent}" for agent in AGENTS]
FIGURES = ("mean_return", "command_seconds", "checkpoint_seconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"Of {', '.join(TASKS)}.")
    parser.add_argument("--untimed", action="store_true", help="Stores no times: for a busy CPU.")
    options = parser.parse_args()
    names = options.tasks or list(TASKS)
    if unknown := set(names) - TASKS.keys():
        parser.error(f"no such task: {', '.join(unknown)}")
    for name in names:
        python, arguments, seeds = TASKS[name]
        runs = []
        for seed in range(seeds):
            run_dir = harness.RUNS / name / f"seed-{seed}"
            summary = harness.train(python, f"{arguments} --seed {seed}", run_dir)
            evaluate = [python, "-m", "qfleet", "eval", run_dir, "--json", "--episodes", "100"]
            runs.append(summary | json.loads(harness.output_of(evaluate)))
            print(name, f"seed {seed}:", *(f"{x} {runs[-1][x]:.4g}" for x in FIGURES), flush=True)
        kept = FIGURES[:1] if options.untimed else FIGURES
        figures = {figure: [run[figure] for run in runs] for figure in kept}
        harness.store("scores", {name: figures | {"versions": harness.versions_in(python)}})
    if set(PICTURED) <= set(names):
        folders = [harness.RUNS / name for name in PICTURED]
        plot = [harness.PYTHON, "-m", "qfleet", "plot", *folders, "--output", "docs/cartpole.png"]
        harness.output_of(plot)


if __name__ == "__main__":
    main()
