"""`qfleet train pong` from the command to its end, with its curve and a clip."""

from benchmarks import curves, harness, plots, tables
from benchmarks.suite import Contender, Figures, Results, Suite

GOAL, EPISODES = 15, 30
CLIP_STEPS = 450


def measure(seed: int) -> Figures:
    run_dir = harness.RUNS / "pong" / f"seed-{seed}"
    summary = harness.train(harness.PYTHON, f"pong --seed {seed}", run_dir)
    curve = curves.rolling_returns(run_dir, EPISODES)
    score = harness.evaluate(harness.PYTHON, run_dir, EPISODES)["mean_return"]
    if seed == 0:
        clip = ["--video", "docs/pong.gif", "--eval-max-steps", str(CLIP_STEPS)]
        harness.evaluate(harness.PYTHON, run_dir, 1, *clip)
    return {
        "reached": next((point for point in curve if point[2] >= GOAL), None),
        "curve": curve[:: 1 + len(curve) // 60],
        "command_seconds": summary["command_seconds"],
        "mean_return": score,
        "versions": harness.versions_in(harness.PYTHON),
    }


def table(results: Results) -> str:
    columns = (results["pong"][name] for name in ("reached", "command_seconds", "mean_return"))
    rows = [
        (
            str(seed),
            f"{reached[1] / 60:.1f} minutes, {reached[0]:,} steps" if reached else "Never",
            f"{seconds / 60:.1f} minutes",
            f"{score:+.1f}",
        )
        for seed, (reached, seconds, score) in enumerate(zip(*columns, strict=True))
    ]
    header = ["Seed", f"Training reaches +{GOAL}", "The whole command", "Its policy's score"]
    return tables.markdown(header, rows)


def draw(results: Results) -> None:
    figure, [axes] = plots.panels(1, 6, 3.6)
    for curve in results["pong"]["curve"]:
        axes.plot([seconds / 60 for _, seconds, _ in curve], [score for *_, score in curve])
    axes.axhline(GOAL, color="grey", linestyle=":")
    axes.set(xlabel="Minutes on two cores", ylabel=f"Mean of the last {EPISODES} training games")
    axes.set(title="qfleet train pong", xlim=0, ylim=(-21, 21))
    plots.save(figure, "pong")


SUITE = Suite({"pong": Contender(measure, "pong")}, 1, table, draw)
