"""Draws learning curves. Nothing here imports JAX."""

import io
from pathlib import Path

from qfleet.errors import InputError, notify, unknown_name
from qfleet.runs.directory import write_atomically
from qfleet.runs.output import prepare_output
from qfleet.runs.plot.figure import draw
from qfleet.runs.plot.groups import group_runs
from qfleet.runs.plot.records import Record, read_records

_X_COLUMNS = {"steps": "env_steps", "time": "wall_seconds"}
_RETURNS = ("episode_return", "eval_return")


def plot_runs(directories: list[Path], x: str, metric: str, output: Path) -> None:
    """Each directory is a run, or a folder with runs below it. `x` is "steps" or "time"."""
    if x not in _X_COLUMNS:
        raise unknown_name("x axis", x, _X_COLUMNS)
    records = read_records(directories)
    metrics = _metrics_to_draw(records, metric)
    prepare_output(output, [".png", ".svg", ".pdf"])
    usable = []
    for record in records:
        if record.metrics.isdisjoint(metrics):
            notify(f"{record.path} has no {metric} yet, and is left out.")
            continue
        if not record.is_finished:
            steps = record.rows[-1]["env_steps"]
            notify(f"{record.path} has not finished: it is drawn up to step {steps:,.0f}.")
        usable.append(record)
    picture = io.BytesIO()
    figure = draw(group_runs(usable), _X_COLUMNS[x], metrics)
    figure.savefig(picture, format=output.suffix[1:].lower(), dpi=150)
    write_atomically(output, picture.getvalue())


def _metrics_to_draw(records: list[Record], metric: str) -> list[str]:
    known = sorted(set().union(*(record.metrics for record in records)))
    wanted = _RETURNS if metric == _RETURNS[0] else (metric,)
    if found := [name for name in wanted if name in known]:
        return found
    if not known or metric in _RETURNS:
        where = records[0].path if len(records) == 1 else f"any of the {len(records)} runs"
        raise InputError(f"There is no {metric} in {where} yet. Plot again later in the run.")
    raise unknown_name("metric", metric, known)
