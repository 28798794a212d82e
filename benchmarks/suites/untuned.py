"""Default settings on twelve tasks, beside those of Stable-Baselines3."""

import statistics
from functools import partial

import numpy as np
from scipy import stats

from benchmarks import harness, tables
from benchmarks.suite import Contender, Figures, Results, Suite
from benchmarks.tasks import TASKS
from qfleet.actors.scores import shown
from qfleet.config.settings import Config

PEERS = {"ppo": "PPO", "ppo-normalized": "PPO, `VecNormalize`", "dqn": "DQN"}
COLUMNS = {"steps": "qfleet", "time": "qfleet, equal time", **PEERS}
AT_THE_DEFAULT_BUDGET = ("inventory", "door-key")
FIRST_SEED = 100  # Those below are for tuning.


def qfleet_for(task: str, steps: int, seed: int) -> Figures:
    return harness.probe(harness.PYTHON, f"untuned {task} {steps}", FIRST_SEED + seed)


def at_equal_time(task: str, seed: int) -> Figures:
    """With the steps that qfleet makes while the quickest peer makes the task's budget."""
    [ours], *theirs = (harness.stored("untuned-seconds")[task][x] for x in ("qfleet", *PEERS))
    return qfleet_for(task, int(TASKS[task].steps * min(theirs)[0] / ours), seed)


def peer(agent: str, task: str, seed: int) -> Figures:
    return harness.peer("baselines", f"untuned_sb3 {agent} {task}", FIRST_SEED + seed)


def seconds(task: str, seed: int) -> Figures:
    """For the task's budget. Ours holds compiling and evaluating; the peers' holds neither."""
    figures = {x: peer(x, f"{task} --time", seed)["seconds"] for x in PEERS}
    ours = qfleet_for(task, TASKS[task].steps, seed)
    return figures | {"qfleet": ours["wall_seconds"], "versions": ours["versions"]}


def interquartile_mean(scores: np.ndarray) -> str:
    """Of [tasks, seeds], with a 95% bootstrap over each task's seeds (Agarwal et al., 2021)."""
    picks = np.random.default_rng(0).integers(scores.shape[1], size=(10_000, *scores.shape))
    drawn = np.take_along_axis(scores[None], picks, axis=2).reshape(len(picks), -1)
    low, high = np.percentile(stats.trim_mean(drawn, 0.25, axis=1), [2.5, 97.5])
    return f"{stats.trim_mean(scores.ravel(), 0.25):.2f} ({low:.2f} to {high:.2f})"


def normalised(results: Results, task: str) -> np.ndarray:
    """[columns, seeds], where 0 is random play and 1 is the best of all the runs."""
    scores = np.array([results[f"{task}/{column}"]["score"] for column in COLUMNS])
    random = results[f"{task}/random"]["score"][0]
    return (scores - random) / (scores.max() - random)


def table(results: Results) -> str:
    rows = []
    for half, is_for_tuning in (("Held out", False), ("Tuned on", True)):
        names = [name for name, task in TASKS.items() if task.is_for_tuning == is_for_tuning]
        for name in names:
            scores = [results[f"{name}/{column}"]["score"] for column in ("random", *COLUMNS)]
            rows.append([TASKS[name].label, *(f"{statistics.fmean(x):.4g}" for x in scores)])
        scaled = np.stack([normalised(results, name) for name in names], axis=1)
        means = scaled.mean(axis=2)
        wins = (means[:2] >= means[2:].max(axis=0)).sum(axis=1)
        rows.append([f"**{half}: interquartile mean**", "0", *map(interquartile_mean, scaled)])
        counts = (f"{count} of {len(names)}" for count in wins)
        rows.append([f"**{half}: as good as the best peer**", "", *counts, *[""] * len(PEERS)])
    return tables.markdown(["Task", "Random", *COLUMNS.values()], rows)


def seconds_table(results: Results) -> str:
    names = {"qfleet": "qfleet", **PEERS}
    rows = [[TASKS[task].label, *(tables.each(results[task][x]) for x in names)] for task in TASKS]
    return tables.markdown(["Seconds for the budget", *names.values()], rows)


def last_table(results: Results) -> str:
    rows = [
        [
            TASKS[task].label,
            *("; ".join(map(shown, results[task][key])) for key in ("last", "score")),
        ]
        for task in AT_THE_DEFAULT_BUDGET
    ]
    return tables.markdown(["Task", "The last policy", "The kept policy"], rows)


def _contenders(task: str) -> dict[str, Contender]:
    measures = {"steps": partial(qfleet_for, task, TASKS[task].steps)}
    measures["time"] = partial(at_equal_time, task)
    measures |= {agent: partial(peer, agent, task) for agent in PEERS}
    return {
        f"{task}/random": Contender(partial(qfleet_for, task, 0), "Random", seeds=1),
        **{f"{task}/{key}": Contender(measure, COLUMNS[key]) for key, measure in measures.items()},
    }


SECONDS = Suite({task: Contender(partial(seconds, task), task) for task in TASKS}, 1, seconds_table)
SCORES = Suite({key: x for task in TASKS for key, x in _contenders(task).items()}, 3, table)
LAST = Suite(
    {x: Contender(partial(qfleet_for, x, Config.steps), x) for x in AT_THE_DEFAULT_BUDGET},
    5,
    last_table,
)
