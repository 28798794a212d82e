"""Draws learning curves and comparisons. Nothing here imports JAX."""

import io
import itertools
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from qfleet.actors.scores import Score
from qfleet.config.measures import Limit
from qfleet.config.references import GIVEN_IN_PYTHON
from qfleet.errors import InputError, notify, printable, unknown_name
from qfleet.messages import MARGIN, MEASURE
from qfleet.reporting.curves import (
    Curve,
    History,
    RunGroup,
    confidence_band,
    group_runs,
    mean_curve,
    read_histories,
)
from qfleet.system.files import PICTURE_SUFFIXES, prepare_output, write_atomically

_X_COLUMNS = {"steps": "env_steps", "time": "wall_seconds"}
_RETURNS = ("episode_return", "eval_return")
# From Okabe and Ito's palette, which readers with colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333")
_DASHES = ("-", "--", ":", "-.")
_CAPTIONS = {
    "env_steps": "Environment steps",
    "wall_seconds": "Seconds",
    "episode_return": "Return in training (moving average)",
}
VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}  # A `$` is only a `$`.


def plot_runs(
    directories: list[Path],
    x: str,
    metric: str,
    output: Path,
    object_names: Mapping[Path, Mapping[str, Any]] = {},
) -> None:
    """Writes a picture of the learning curves of the runs in or below the directories.

    `object_names` has, for some runs, what to call the settings that were given as Python objects.
    """
    histories = read_histories(directories, (metric, *_RETURNS, "loss"))
    known = {name for history in histories for name in history.metrics}
    measures = sorted(name for name in known if name.startswith(MEASURE))
    if measures:  # Their names are known only now.
        histories = read_histories(directories, (metric, *_RETURNS, "loss", *measures))
        metric = MEASURE + metric if MEASURE + metric in known else metric
    for history in histories:
        history.settings.update(object_names.get(history.path, {}))
    if metric == _RETURNS[0] and all(map(_has_only_a_loss, histories)):
        metric = "loss"
    metrics = _metrics_to_draw(histories, metric) + (measures if metric == _RETURNS[0] else [])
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
    _save(draw(group_runs(usable), _X_COLUMNS[x], metrics), output)


def _has_only_a_loss(history: History) -> bool:
    """Whether it is a run on a log that was too small to hold episodes out, so has no return."""
    return bool(history.settings.get("data")) and history.metrics & {"loss", *_RETURNS} == {"loss"}


def _metrics_to_draw(histories: list[History], metric: str) -> list[str]:
    known = sorted(set().union(*(history.metrics for history in histories)))
    wanted = _RETURNS if metric == _RETURNS[0] else (metric,)
    if wanted == _RETURNS and all("eval_window" in history.metrics for history in histories):
        wanted = ("eval_return",)  # A return could not share its axis.
    found = [name for name in wanted if name in known]
    if found:
        return found
    if not known or metric in _RETURNS:
        where = histories[0].path if len(histories) == 1 else f"any of the {len(histories)} runs"
        raise InputError(f"There is no {metric} in {where} yet. Plot again later in the run.")
    raise unknown_name("metric", metric, known)


def draw(
    groups: Sequence[RunGroup], x_column: str, metrics: Sequence[str], width: float = 0
) -> Figure:
    """Lays out learning curves: a panel for each metric, and a colour for each group."""
    across, down = min(2, len(metrics)), -(-len(metrics) // 2)
    width = width or (7.0 if across == 1 else 10.0)
    labels = [textwrap.fill(_label(group), int(11 * width)) for group in groups]
    columns = max(1, min(len(groups), int(11 * width) // (max(map(len, labels)) + 8)))
    legend_lines = sum(label.count("\n") + 1 for label in labels) / columns
    height = min(3.8, 0.7 * width) * down + 0.22 * legend_lines
    figure = Figure((width, height), layout="constrained")
    panels: list[Axes] = []
    for place, metric in enumerate(metrics, start=1):
        first = panels[0] if panels else None
        sharey = first if metric in _RETURNS else None
        panels.append(figure.add_subplot(down, across, place, sharex=first, sharey=sharey))
    choices = itertools.cycle(itertools.product(_DASHES, COLOURS))
    styles: list[dict[str, Any]] = [
        {"linestyle": dashes, "color": colour}
        for dashes, colour in itertools.islice(choices, len(groups))
    ]
    values: list[float] = []
    runs = [history.settings for group in groups for history in group.histories]
    captions = _captions([history for group in groups for history in group.histories])
    for panel, metric in zip(panels, metrics, strict=True):
        for group, style in zip(groups, styles, strict=True):
            if curves := _curves_of_seeds(group, x_column, metric):
                _draw_curves(panel, curves, style)
                if metric.startswith(MEASURE):
                    _draw_interval_and_limits(panel, group, x_column, metric, style["color"])
                else:
                    values += [value for curve in curves for value in curve.y]
        _style_panel(panel, x_column, metric, captions)
    panels[0].set_xlim(left=0)
    room = 0.08 * (max(values, default=0) - min(values, default=0))
    if room:
        # The band of two or three runs reaches far past any real value, and would flatten them.
        panels[0].set_ylim(min(values) - room, max(values) + room)

    handles = [Line2D([], [], linewidth=2.5, **style) for style in styles]
    legend = figure.legend(
        handles, labels, loc="outside lower center", ncols=columns, frameon=False
    )
    for text in legend.get_texts():
        text.set(**VERBATIM)
    envs = {str(x.get("env") or Path(x.get("data") or "").name) for x in runs}
    if len(envs) == 1 and GIVEN_IN_PYTHON not in envs:
        figure.suptitle(printable(envs.pop()), fontweight="bold", **VERBATIM)
    return figure


def _captions(histories: list[History]) -> dict[str, str]:
    captions = dict(_CAPTIONS)
    if all(history.settings.get("data") for history in histories):
        captions["env_steps"] = "Updates"
    if not any(history.settings.get("env") for history in histories):
        captions["eval_return"] = "Estimated return"
    else:
        measures = " or ".join(sorted({history.measure for history in histories}))
        captions["eval_return"] = f"{measures.capitalize()} in greedy evaluation"
    return captions


def _label(group: RunGroup) -> str:
    count, seeds = len(group.histories), len(group.by_seed)
    notes = []
    if count > 1 and seeds == 1:
        notes.append(f"mean of {count} runs with one seed")
    elif count > seeds:
        notes.append(f"mean of {count} runs with {seeds} seeds, 95% band")
    elif count > 1:
        notes.append(f"mean of {count} runs, 95% band")
    unfinished = sum(not history.is_finished for history in group.histories)
    if unfinished:
        notes.append(f"{unfinished} unfinished" if count > 1 else "unfinished")
    return f"{group.label} ({'; '.join(notes)})" if notes else group.label


def _curves_of_seeds(group: RunGroup, x_column: str, metric: str) -> list[Curve]:
    curves = []
    for runs in group.by_seed:
        having = [history for history in runs if metric in history.metrics]
        if having:
            curves.append(mean_curve([_curve(history, x_column, metric) for history in having]))
    return curves


def _curve(history: History, x_column: str, metric: str) -> Curve:
    points = np.array([history.columns[x_column], history.columns[metric]])
    finite = points[:, np.isfinite(points).all(axis=0)]
    x, y = finite[:, ::-1]  # Reversed, so that the latest of rows at one place is kept.
    x, latest = np.unique(x, return_index=True)
    curve = Curve(x, y[latest]).thinned()
    # One row averages few episodes, and a band around that noise hides the trend.
    return curve.smoothed() if metric == "episode_return" else curve


def _draw_curves(panel: Axes, curves: list[Curve], style: dict[str, Any]) -> None:
    x, mean, margin = confidence_band(curves)
    if len(x) == 1:
        panel.errorbar(x, mean, margin, marker="o", **style)
        if all(len(curve.x) == 1 for curve in curves):
            return
    else:
        panel.plot(x, mean, linewidth=1.8, zorder=3, **style)
    if len(curves) == 1:
        return
    panel.fill_between(x, mean - margin, mean + margin, color=style["color"], alpha=0.16, lw=0)
    for curve in curves:  # Where not every run has values, each one is a thin line of its own.
        if not len(x):
            panel.plot(*curve, linewidth=0.8, marker=".", **style)
            continue
        for edge, is_beyond in ((x[0], curve.x < x[0]), (x[-1], curve.x > x[-1])):
            # Runs never log at quite the same places; such stubs would only be specks.
            if (abs(curve.x[is_beyond] - edge) > 0.03 * (x[-1] - x[0])).any():
                places = np.union1d(curve.x[is_beyond], [edge])
                panel.plot(places, np.interp(places, *curve), linewidth=0.7, alpha=0.6, **style)


def _draw_interval_and_limits(
    panel: Axes, group: RunGroup, x_column: str, metric: str, colour: str
) -> None:
    """A lone run's band is that of its episodes. Several runs have the band of their mean."""
    first, name = group.histories[0], metric.removeprefix(MEASURE)
    if len(group.histories) == 1:
        x, mean, margin = (first.columns[each] for each in (x_column, metric, MARGIN + name))
        x, mean, margin = (column[np.isfinite(margin)] for column in (x, mean, margin))
        panel.fill_between(x, mean - margin, mean + margin, color=colour, alpha=0.16, lw=0)
    for limit in map(Limit.parse, first.settings.get("limits", ())):
        if limit.quantity.name == name:
            panel.axhline(limit.bound, color="#333333", linestyle="--", linewidth=1)
            at = panel.get_yaxis_transform()
            panel.text(0, limit.bound, " limit", transform=at, va="bottom", fontsize=9)


def _style_panel(panel: Axes, x_column: str, metric: str, captions: dict[str, str]) -> None:
    panel.set_title(
        printable(captions.get(metric, metric.removeprefix(MEASURE))),
        loc="left",
        fontsize=11,
        **VERBATIM,
    )
    panel.set_xlabel(captions[x_column])
    if x_column == "env_steps":
        panel.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10], integer=True))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    panel.grid(color="#E6E6E6", linewidth=0.8)
    panel.set_axisbelow(True)
    panel.tick_params(length=0, labelleft=True, labelcolor="#444444")
    panel.spines[["top", "right", "left"]].set_visible(False)
    panel.spines["bottom"].set_color("#999999")


def plot_intervals(
    names: Sequence[str],
    scores: Sequence[Score],
    leads: Sequence[Score],
    output: Path,
    measure: str = "return",
) -> None:
    """Writes a picture of a comparison: means with their intervals, and the first's leads."""
    figure = Figure((10, 1.2 + 0.45 * len(names)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    panels = (left, scores, f"Mean {measure}"), (right, leads, "The first's lead")
    for panel, values, title in panels:
        means, margins = [x.mean for x in values], [x.margin for x in values]
        rows = range(len(names) - len(values), len(names))
        panel.errorbar(means, rows, xerr=margins, fmt="o", color="#0072B2", capsize=4)
        panel.set_title(f"{title}, with its 95% interval", loc="left", fontsize=11)
        panel.grid(axis="x", color="#E6E6E6")
        panel.spines[["top", "right"]].set_visible(False)
    right.axvline(0, color="#999999")
    left.set_yticks(range(len(names)), [printable(x) for x in names], parse_math=False)
    left.set_ylim(len(names) - 0.5, -0.5)
    _save(figure, output)


def _save(figure: Figure, output: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=output.suffix[1:].lower(), dpi=150)
    write_atomically(output, picture.getvalue())
