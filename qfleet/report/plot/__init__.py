"""Draws learning curves. Nothing here imports JAX."""

import io
from pathlib import Path

from qfleet.errors import InputError, notify, unknown_name
from qfleet.report.plot.figure import draw
from qfleet.report.plot.groups import group_runs
from qfleet.report.plot.histories import History, read_histories
from qfleet.system.files import PICTURE_SUFFIXES, prepare_output, write_atomically

_X_COLUMNS = {"steps": "env_steps", "time": "wall_seconds"}
_RETURNS = ("episode_return", "eval_return")


def plot_runs(directories: list[Path], x: str, metric: str, output: Path) -> None:
    """Each directory is a run, or a folder with runs below it. `x` is "steps" or "time"."""
    histories = read_histories(directories, (metric, *_RETURNS, "loss"))
    if metric == _RETURNS[0] and all(map(_has_only_a_loss, histories)):
        metric = "loss"
    metrics = _metrics_to_draw(histories, metric)
    prepare_output(output, PICTURE_SUFFIXES)
    usable = []
    for history in histories:
        if history.metrics.isdisjoint(metrics):
            notify(f"{history.path} has no {metric} yet, and is left out.")
            continue
        if not history.is_finished:
            steps = history.columns["env_steps"][-1]
            notify(f"{history.path} has not finished: it is drawn up to step {steps:,.0f}.")
        usable.append(history)
    picture = io.BytesIO()
    figure = draw(group_runs(usable), _X_COLUMNS[x], metrics)
    figure.savefig(picture, format=output.suffix[1:].lower(), dpi=150)
    write_atomically(output, picture.getvalue())


def _has_only_a_loss(history: History) -> bool:
    """A log may be too small to hold episodes out."""
    return bool(history.settings.get("data")) and history.metrics & {"loss", *_RETURNS} == {"loss"}


def _metrics_to_draw(histories: list[History], metric: str) -> list[str]:
    known = sorted(set().union(*(history.metrics for history in histories)))
    wanted = _RETURNS if metric == _RETURNS[0] else (metric,)
    if wanted == _RETURNS and all(history.measure == "reward per step" for history in histories):
        wanted = ("eval_return",)  # A return could not share its axis.
    if found := [name for name in wanted if name in known]:
        return found
    if not known or metric in _RETURNS:
        where = histories[0].path if len(histories) == 1 else f"any of the {len(histories)} runs"
        raise InputError(f"There is no {metric} in {where} yet. Plot again later in the run.")
    raise unknown_name("metric", metric, known)
