"""Time to a score as Ape-X gets more actors, each with one slow environment."""

import statistics
import time
from functools import partial

from benchmarks import harness, plots, tables
from benchmarks.probes.solved import GOALS
from benchmarks.suite import Contender, Figures, Results, Suite

ACTORS = (1, 2, 4, 8, 16)
SETTINGS = f"""
    {harness.PLAIN}
    --env benchmarks.slow_env:SlowCatch --launch ray --exploration ladder --envs-per-actor 1
    --block-steps 25 --min-replay-size 500 --samples-per-insert 32 --target-update-period 25
    --steps 20000 --eval-every 250 --eval-episodes 50
"""


def measure(actors: int, seed: int) -> Figures:
    started = time.time()
    arguments = f"{SETTINGS} --actors {actors} --seed {seed}"
    outcome = harness.train_until_solved(arguments, "slow_catch")
    solved_at = outcome["solved_at"]
    return {
        "seconds": solved_at and solved_at - outcome["first_row_at"],
        "command_seconds": solved_at and solved_at - started,
        "steps": outcome["steps"],
        "versions": outcome["versions"],
    }


def table(results: Results) -> str:
    columns = ("seconds", "command_seconds", "steps")
    rows = [
        (actors, *(tables.spread(tables.or_never(figures[x])) for x in columns))
        for actors, figures in results.items()
    ]
    return tables.markdown(["Actors", "Seconds of acting", "From the command", "Steps"], rows)


def draw(results: Results) -> None:
    figure, [axes] = plots.panels(1, 5.5)
    times = {int(n): tables.or_never(x["seconds"]) for n, x in results.items()}
    medians = [statistics.median(each) for each in times.values()]
    axes.plot(list(times), medians, label="Median")
    for actors, each in times.items():
        axes.plot([actors] * len(each), each, ".", color="C0")
    linear = [medians[0] * min(times) / actors for actors in times]
    axes.plot(list(times), linear, ":", color="grey", label="Linear speed-up")
    axes.set(xscale="log", yscale="log", xlabel="Actors")
    axes.set(ylabel=f"Seconds of acting to a score of {GOALS['slow_catch']}")
    axes.set_xticks(list(times), map(str, times))
    axes.set_yticks(ticks := [2, 5, 10, 20, 50], map(str, ticks))
    axes.minorticks_off()
    axes.legend(frameon=False)
    plots.save(figure, "apex")


SUITE = Suite({str(n): Contender(partial(measure, n), str(n)) for n in ACTORS}, 3, table, draw)
