"""The control presets beside published scores, each saved policy on 100 new episodes."""

from functools import partial

from benchmarks import harness, tables
from benchmarks.suite import Contender, Figures, Results, Suite
from qfleet.config.presets import PRESETS

# RL Baselines3 Zoo's DQN: one run's greedy score, and its budget.
PUBLISHED = {
    "acrobot": "-76.6 at 100,000",
    "mountain-car": "-100.8 at 120,000",
    "lunar-lander": "154 at 100,000, on v2",
}


def measure(preset: str, seed: int) -> Figures:
    run_dir = harness.RUNS / "control" / preset / f"seed-{seed}"
    harness.train(harness.PYTHON, f"{preset} --seed {seed}", run_dir)
    score = harness.evaluate(harness.PYTHON, run_dir, 100)["mean_return"]
    return {"mean_return": score, "versions": harness.versions_in(harness.PYTHON)}


def table(results: Results) -> str:
    rows = [
        (
            f"`{preset}`",
            f"{PRESETS[preset].settings['steps']:,}",
            tables.each(results[preset]["mean_return"]),
            tables.mean_and_interval(results[preset]["mean_return"]),
            published,
        )
        for preset, published in PUBLISHED.items()
        if preset in results
    ]
    header = ["Preset", "Steps", "Each seed", "Mean", "The zoo's DQN, and its steps"]
    return tables.markdown(header, rows)


SUITE = Suite({name: Contender(partial(measure, name), name) for name in PUBLISHED}, 5, table)
