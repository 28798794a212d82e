"""Rainbow with each of its parts removed in turn."""

import statistics
from functools import partial

from benchmarks import harness, plots, tables
from benchmarks.suite import Contender, Figures, Results, Suite
from qfleet.runs.metrics import read_rows

EVAL_EVERY = 4000
# CartPole's are what its preset gives C51, which the variant without C51 must keep.
TASKS = {
    "CartPole-v1": "cartpole --steps 32000 --hidden-sizes 64 64 --learning-rate 2e-3"
    " --samples-per-insert 12 --target-update-period 25",
    "MountainCar-v0": "mountain-car --steps 60000 --samples-per-insert 8",
}
VARIANTS = {
    "Rainbow": "",
    "No double Q": "--double false",
    "No priorities": "--priority-exponent 0",
    "No dueling": "--dueling false",
    "No n-step": "--n-step 1",
    "No C51": "--distributional false",
    "No noise": "--noisy false",
}


def measure(task: str, variant: str, seed: int) -> Figures:
    run_dir = harness.RUNS / "ablation"
    arguments = f"{TASKS[task]} --agent rainbow {VARIANTS[variant]} --seed {seed}"
    harness.train(harness.PYTHON, f"{arguments} --eval-every {EVAL_EVERY}", run_dir)
    rows = list(read_rows(run_dir / "metrics.jsonl"))
    curve = [round(row["eval_return"]) for row in rows if "eval_return" in row]
    return {"curve": curve, "versions": harness.versions_in(harness.PYTHON)}


def table(results: Results) -> str:
    def cell(key: str) -> str:
        return tables.mean_and_interval([statistics.fmean(x) for x in results[key]["curve"]])

    rows = [(variant, *(cell(f"{task} {variant}") for task in TASKS)) for variant in VARIANTS]
    return tables.markdown(["Agent", *TASKS], rows)


def draw(results: Results) -> None:
    figure, row = plots.panels(len(TASKS), 10)
    for axes, task in zip(row, TASKS, strict=True):
        for variant in VARIANTS:
            curves = results[f"{task} {variant}"]["curve"]
            means = [statistics.fmean(point) for point in zip(*curves, strict=True)]
            style = {"linewidth": 1.3} if VARIANTS[variant] else {"color": "k", "linewidth": 2.5}
            steps = [EVAL_EVERY * (index + 1) / 1000 for index in range(len(means))]
            axes.plot(steps, means, label=variant, **style)
        axes.set(title=task, xlabel="Thousand steps", xlim=0)
    row[0].set(ylabel="Greedy return")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    plots.save(figure, "ablation")


CONTENDERS = {
    f"{task} {variant}": Contender(partial(measure, task, variant), variant)
    for task in TASKS
    for variant in VARIANTS
}
SUITE = Suite(CONTENDERS, 5, table, draw)
