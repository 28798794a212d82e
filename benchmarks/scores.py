"""Trains presets from the command line, times them, and evaluates each on 100 new episodes."""

import argparse

from benchmarks import harness

AGENTS = ("dqn", "rainbow")
# Each task's Python, arguments and number of seeds. Presets were tuned on seeds from 100 up.
TASKS = {
    **{f"cartpole-{agent}": (harness.PYTHON, f"cartpole --agent {agent}", 10) for agent in AGENTS},
    **{
        f"launchpad-{agent}": (
            harness.LAUNCHPAD_PYTHON,
            f"cartpole --agent {agent} --launch launchpad --actors 4",
            1,
        )
        for agent in AGENTS
    },
    **{
        f"{preset}-{agent}": (harness.PYTHON, f"{preset} --agent {agent}", 1)
        for preset in ("acrobot", "mountain-car", "lunar-lander")
        for agent in AGENTS
    },
}
FIGURES = ("mean_return", "command_seconds", "checkpoint_seconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"Of {', '.join(TASKS)}.")
    names = parser.parse_args().tasks or list(TASKS)
    if unknown := set(names) - TASKS.keys():
        parser.error(f"no such task: {', '.join(unknown)}")
    for name in names:
        python, arguments, seeds = TASKS[name]
        runs = []
        for seed in range(seeds):
            runs.append(harness.train(python, f"{arguments} --seed {seed}", eval_episodes=100))
            print(name, f"seed {seed}:", *(f"{x} {runs[-1][x]:.4g}" for x in FIGURES), flush=True)
        figures = {figure: [run[figure] for run in runs] for figure in FIGURES}
        harness.store("scores", {name: figures | {"versions": harness.versions_in(python)}})


if __name__ == "__main__":
    main()
