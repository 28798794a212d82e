"""The `minatar` preset on all five games, beside published scores under the same protocol."""

import statistics
from functools import partial

from benchmarks import curves, harness, plots, tables
from benchmarks.suite import Contender, Figures, Results, Suite
from qfleet.config.presets import PRESETS

STEPS, SPAN = PRESETS["minatar"].settings["steps"], 100_000
# Read from their plots: DQN at 5M steps (Young and Tian, 2019), and Rainbow at 10M (Obando-Ceron
# and Castro, 2021).
PUBLISHED = {
    "Asterix": (16.5, 42),
    "Breakout": (10, 11.3),
    "Freeway": (50, 57),
    "Seaquest": (20, 10),
    "SpaceInvaders": (44, 92),
}


def measure(game: str, seed: int) -> Figures:
    run_dir = harness.RUNS / "minatar" / game / f"seed-{seed}"
    arguments = f"minatar --env MinAtar/{game}-v0 --seed {seed} --checkpoint-replay false"
    harness.train(harness.PYTHON, f"{arguments} --eval-every 0 --eval-episodes 1", run_dir)
    curve = curves.returns_by_span(run_dir, SPAN, STEPS)
    return {"score": curve[-1], "curve": curve, "versions": harness.versions_in(harness.PYTHON)}


def table(results: Results) -> str:
    rows = []
    for game, (dqn, rainbow) in PUBLISHED.items():
        if scores := results.get(game, {}).get("score"):
            mean = tables.mean_and_interval(scores)
            shown = f"**{mean}**" if statistics.fmean(scores) > rainbow else mean
            rows.append((game, tables.each(scores), shown, f"{dqn:g}", f"{rainbow:g}"))
    header = ["Game", "Each seed", f"Mean at {STEPS / 1e6:g}M", "DQN at 5M", "Rainbow at 10M"]
    return tables.markdown(header, rows)


def draw(results: Results) -> None:
    figure, row = plots.panels(len(PUBLISHED), 12, 2.7)
    millions = [end / 1e6 for end in range(SPAN, STEPS + 1, SPAN)]
    for axes, (game, (dqn, rainbow)) in zip(row, PUBLISHED.items(), strict=True):
        if game in results:
            plots.mean_and_range(axes, millions, results[game]["curve"], label="qfleet")
        axes.axhline(dqn, color="grey", linestyle=":", label="DQN at 5M")
        axes.axhline(rainbow, color="grey", linestyle="--", label="Rainbow at 10M")
        axes.set(title=game, xlabel="Million steps", xlim=0, ylim=0)
    row[0].set(ylabel="Training return")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    plots.save(figure, "minatar")


SUITE = Suite({game: Contender(partial(measure, game), game) for game in PUBLISHED}, 5, table, draw)
