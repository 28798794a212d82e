"""Trains presets from the command line, times them, and evaluates each on 100 new episodes."""

from functools import partial

from benchmarks import harness, tables
from benchmarks.suite import Contender, Figures, Results, Suite
from qfleet.agents.registry import AGENTS as FAMILY
from qfleet.agents.registry import OFFLINE

AGENTS = ("dqn", "rainbow")
RELATIVES = [agent for agent in FAMILY if agent not in (*AGENTS, *OFFLINE)]
# Each task's arguments and number of seeds. Presets were tuned on seeds from 100 up.
TASKS = {
    **{f"cartpole-{agent}": (f"cartpole --agent {agent}", 10) for agent in AGENTS},
    **{f"cartpole-{agent}": (f"cartpole --agent {agent}", 5) for agent in RELATIVES},
    **{
        f"launchpad-{a}": (f"cartpole --agent {a} --launch launchpad --actors 4", 2) for a in AGENTS
    },
    "compiled-cartpole": ("cartpole --launch compiled", 5),
    "compiled-minatar": ("minatar --launch compiled --steps 300000", 2),
    "pendulum-bdq": ("pendulum", 3),
}


def measure(name: str, seed: int) -> Figures:
    python = harness.LAUNCHPAD_PYTHON if name.startswith("launchpad") else harness.PYTHON
    run_dir = harness.RUNS / name / f"seed-{seed}"
    summary = harness.train(python, f"{TASKS[name][0]} --seed {seed}", run_dir)
    return {
        "mean_return": harness.evaluate(python, run_dir, 100)["mean_return"],
        "command_seconds": summary["command_seconds"],
        "checkpoint_seconds": summary["checkpoint_seconds"],
        "versions": harness.versions_in(python),
    }


def table(results: Results) -> str:
    rows = [
        (
            f"`{arguments}`",
            tables.each(results[name]["mean_return"]),
            tables.mean_and_interval(results[name]["mean_return"]),
            tables.spread(seconds) if (seconds := results[name].get("command_seconds")) else "",
        )
        for name, (arguments, _) in TASKS.items()
        if name in results
    ]
    return tables.markdown(["`qfleet train`", "Each seed", "Mean", "Seconds"], rows)


CONTENDERS = {
    name: Contender(partial(measure, name), name, seeds=seeds) for name, (_, seeds) in TASKS.items()
}
SUITE = Suite(CONTENDERS, 1, table)
