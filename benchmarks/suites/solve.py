"""Wall time from the command to the first greedy evaluation that reaches a goal."""

import json
import math
import random
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks import harness, plots, recipes, tables
from benchmarks.probes.solved import GOALS
from benchmarks.suite import Contender, Figures, Results, Suite


class Task(NamedTuple):
    env: str
    eval_every: int
    limit: int  # Seconds after which a run counts as unsolved.


TASKS = {
    "cartpole": Task("CartPole-v1", 2000, 30),
    "acrobot": Task("Acrobot-v1", 4000, 45),
    "lunar_lander": Task("LunarLander-v3", 10_000, 60),
}
LABELS = {
    "qfleet": "qfleet",
    "sbx dqn": "SBX's DQN",
    "sbx ppo": "SBX's PPO",
    "sb3 ppo": "Stable-Baselines3's PPO",
}
STARTS = ("cold", "warm")
CANDIDATES, TUNING_SEEDS = 8, (100, 101)


def race(name: str, who: str, recipe: recipes.Recipe, seed: int, limit: float) -> Figures:
    task = TASKS[name]
    if who == "qfleet":
        settings = f"--vectorization sync --eval-every {task.eval_every} --eval-episodes 16"
        arguments = f"{name.replace('_', '-')} {settings} {_flags(recipe)} --seed {seed}"
        return harness.train_until_solved(arguments, name)
    flags = f"--goal={GOALS[name]} --eval-every {task.eval_every} --limit {limit}"
    flags += f" --recipe {json.dumps(recipe, separators=(',', ':'))}"
    return harness.peer("baselines", f"solve_baselines {who} {task.env} {flags}", seed)


def search(name: str, who: str, _: int) -> Figures:
    """Hill climbing on the seconds of both seeds. A candidate ends once it cannot be the best."""
    starts, generator = recipes.starts(name, who), random.Random(name)
    best, least = starts[0], math.inf
    for number in range(CANDIDATES):
        recipe = starts[number] if number < len(starts) else recipes.varied(best, generator)
        total = 0.0
        with harness.empty_compilation_cache():
            for seed in TUNING_SEEDS:
                if (limit := min(TASKS[name].limit, least - total)) > 0:
                    run = partial(race, name, who, recipe, seed, limit)
                    outcome = harness.timed_to_goal(run, limit)
                    total += outcome["seconds"] or limit
        if total < least and not math.isclose(total, least):
            best, least = recipe, total
    return {"recipe": best, "seconds": least, "versions": outcome["versions"]}


def measure(name: str, who: str, seed: int) -> Figures:
    [recipe] = harness.stored("solve-search")[f"{name} {who}"]["recipe"]
    run = partial(race, name, who, recipe, seed, TASKS[name].limit)
    return harness.cold_and_warm(run, TASKS[name].limit, compiles=not who.startswith("sb3"))


def search_table(results: Results) -> str:
    rows = []
    for name, task in TASKS.items():
        for who, label in LABELS.items():
            found = results[f"{name} {who}"]
            shown = (f"{key}={_shown(x)}" for key, x in found["recipe"][0].items())
            rows.append((task.env, label, f"`{' '.join(shown)}`"))
    return tables.markdown(["Task", "Contender", "The recipe that it found"], rows)


def times_of(results: Results, name: str, start: str) -> list[list[float]]:
    return [tables.or_never(results[f"{name} {who}"][start]) for who in LABELS]


def table(results: Results) -> str:
    rows = []
    for name, task in TASKS.items():
        for start in STARTS:
            times = times_of(results, name, start)
            ours, *theirs = map(statistics.median, times)
            share = f"{'<' * (min(theirs) == math.inf)}{ours / min(*theirs, task.limit):.2f}"
            cells = [tables.spread(x).replace("never", f">{task.limit}") for x in times]
            rows.append((f"{task.env}, {GOALS[name]}", start.capitalize(), *cells, share))
    header = ["Task and goal", "Start", *LABELS.values(), "Of the fastest peer"]
    return tables.markdown(header, rows)


def draw(results: Results) -> None:
    figure, row = plots.panels(len(TASKS), 10, 2.6)
    for axes, (name, task) in zip(row, TASKS.items(), strict=True):
        for offset, start, color in zip((-0.2, 0.2), STARTS, ("silver", "C0"), strict=True):
            medians = [statistics.median(x) for x in times_of(results, name, start)]
            places = [index + offset for index in range(len(LABELS))]
            lengths = [min(x, task.limit) for x in medians]
            bars = axes.barh(places, lengths, 0.4, color=color, label=f"{start} start")
            texts = [f"{x:.1f}" if x < math.inf else f">{task.limit}" for x in medians]
            axes.bar_label(bars, texts, padding=3)
        axes.set(title=f"{task.env} to {GOALS[name]}", xlabel="Seconds", xmargin=0.2)
        axes.set_yticks(range(len(LABELS)), LABELS.values())
        axes.invert_yaxis()
        axes.tick_params(labelleft=axes is row[0], left=False)
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    plots.save(figure, "solve")


def _flags(recipe: recipes.Recipe) -> str:
    return " ".join(
        f"--{name.replace('_', '-')} {_shown(x).replace(',', ' ')}" for name, x in recipe.items()
    )


def _shown(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def _contenders(trial: Callable[[str, str, int], Figures]) -> dict[str, Contender]:
    return {f"{x} {who}": Contender(partial(trial, x, who), who) for x in TASKS for who in LABELS}


SEARCH = Suite(_contenders(search), 1, search_table)
SUITE = Suite(_contenders(measure), 3, table, draw)
