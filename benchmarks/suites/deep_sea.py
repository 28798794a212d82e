"""Episodes until bsuite's deep_sea is solved, against its size."""

import statistics
from functools import partial

from benchmarks import harness, plots, tables
from benchmarks.suite import Contender, Figures, Results, Suite
from qfleet.agents.registry import AGENTS

ENV = "bsuite.environments.deep_sea:DeepSea"
SIZES = {"boot-dqn": (10, 20, 30, 50), "dqn": (10, 20)}
DQN_EPISODES = 5000


def measure(agent: str, size: int, seed: int) -> Figures:
    arguments = f"--env {ENV} --env-kwargs size={size} mapping_seed=42 --agent {agent}"
    arguments += f" --steps {DQN_EPISODES * size}" * (agent == "dqn")
    run_dir = harness.RUNS / "deep-sea" / f"{agent}-{size}"
    summary = harness.train(
        harness.PYTHON, f"{arguments} --stop-at-return 0.9 --seed {seed}", run_dir
    )
    episodes = summary["episodes"] if summary["eval_return"] >= 0.9 else None
    return {"episodes": episodes, "versions": harness.versions_in(harness.PYTHON)}


def _episodes(results: Results, agent: str, size: int) -> list[float]:
    return tables.or_never(results[f"{agent}-{size}"]["episodes"])


def table(results: Results) -> str:
    rows = [
        [str(size)]
        + [
            "; ".join(map(tables.rounded, _episodes(results, agent, size))) if size in sizes else ""
            for agent, sizes in SIZES.items()
        ]
        for size in SIZES["boot-dqn"]
    ]
    return tables.markdown(["Size", *(f"`{agent}`" for agent in SIZES)], rows)


def draw(results: Results) -> None:
    figure, [axes] = plots.panels(1, 6)
    for color, (agent, sizes) in zip(("C0", "C1"), SIZES.items(), strict=True):
        each = [_episodes(results, agent, size) for size in sizes]
        axes.plot(sizes, list(map(statistics.median, each)), color=color, label=agent)
        for size, episodes in zip(sizes, each, strict=True):
            axes.scatter([size] * len(episodes), episodes, color=color, s=12)
            if unsolved := episodes.count(float("inf")):
                budget = DQN_EPISODES if agent == "dqn" else AGENTS[agent].defaults["steps"] / size
                axes.scatter(size, budget, color=color, marker="x")
                axes.annotate(f"  {unsolved} unsolved", (size, budget), color=color, va="center")
    axes.set(xlabel="Size", ylabel="Episodes until solved", ylim=0)
    axes.legend(frameon=False)
    plots.save(figure, "deep-sea")


SUITE = Suite(
    {
        f"{agent}-{size}": Contender(partial(measure, agent, size), agent)
        for agent, sizes in SIZES.items()
        for size in sizes
    },
    5,
    table,
    draw,
)
