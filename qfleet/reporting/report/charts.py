"""A report's pictures. Each is one small panel, so that a page can stack them on a phone."""

import base64
import io
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from qfleet.envs.spec import Spec
from qfleet.errors import printable
from qfleet.reporting.curves import RunGroup
from qfleet.reporting.figures import COLOURS, VERBATIM, draw
from qfleet.reporting.report.decisions import ShownEpisode
from qfleet.reporting.report.explanation import Axis, ChoiceMap, action_name

_WIDTH, _HEIGHT = 4.6, 3.2  # Inches.
_MOST_TICKS, _MOST_ACTION_TICKS, _LONGEST_LABEL = 7, 12, 18


class Picture(NamedTuple):
    """An SVG as a URL that holds it, and what it shows."""

    url: str
    caption: str


def curve_picture(groups: Sequence[RunGroup], metric: str, caption: str) -> Picture:
    figure = draw(groups, "env_steps", [metric], _WIDTH)
    figure.suptitle("")  # The page names the run.
    if len(groups) == 1:
        figure.legends.clear()
    return _picture(figure, caption)


def map_pictures(choices: ChoiceMap) -> list[Picture]:
    """One for each player, in the same colours."""
    indices, pictures = list(choices.action_names), []
    for player, grid in choices.grids.items():
        figure, panel = _panel(player)
        if indices:
            ranks = np.where(np.isnan(grid), np.nan, np.searchsorted(indices, grid))
            colours = ListedColormap(
                matplotlib.colormaps["viridis"](np.linspace(0, 1, len(indices)))
            )
            mesh = panel.pcolormesh(ranks, cmap=colours, vmin=-0.5, vmax=len(indices) - 0.5)
            bar = figure.colorbar(mesh, label="Action")
            named = list(enumerate(choices.action_names.values()))
            places, names = zip(*named[:: -(-len(named) // _MOST_ACTION_TICKS)], strict=True)
            bar.set_ticks(places, labels=list(map(_short, names)), **VERBATIM)
        else:
            mesh = panel.pcolormesh(grid, cmap="viridis", vmin=0, vmax=1)
            figure.colorbar(mesh, label="Share picked", format=PercentFormatter(1))
        _label(panel.xaxis, choices.x)
        _label(panel.yaxis, choices.y)
        panel.grid(False)
        over = " and ".join(filter(None, (choices.x.name, choices.y.name)))
        pictures.append(_picture(figure, f"What the {player.lower()} chooses, by {over}"))
    return pictures


def episode_pictures(episodes: Mapping[str, ShownEpisode], spec: Spec) -> list[Picture]:
    if not episodes:
        return []
    rewards, earned = _panel("Reward so far")
    actions, chosen = _panel("Action")
    has_actions = not spec.candidates and len(spec.choices) == 1
    for (player, episode), colour, line in zip(
        episodes.items(), COLOURS, ("-", "--"), strict=False
    ):
        steps = np.arange(1, len(episode.rewards) + 1)
        style: dict[str, Any] = {"color": colour, "linestyle": line, "label": player}
        earned.plot([0, *steps], [0, *episode.rewards.cumsum()], **style)
        if has_actions:
            chosen.step(steps, episode.actions, where="mid", linewidth=1, marker=".", ms=3, **style)
    earned.legend(frameon=False)
    earned.set_xlabel("Step")
    pictures = [_picture(rewards, "The reward so far, at each step of one episode")]
    if has_actions:
        used = np.unique(np.concatenate([x.actions for x in episodes.values()])).tolist()
        used = used[:: -(-len(used) // _MOST_ACTION_TICKS)]
        chosen.set_yticks(used, [_short(action_name(spec, x)) for x in used], **VERBATIM)
        chosen.set_xlabel("Step")
        pictures.append(_picture(actions, "The action at each step of that episode"))
    return pictures


def _panel(title: str) -> tuple[Figure, Axes]:
    figure = Figure((_WIDTH, _HEIGHT), layout="constrained")
    panel = figure.subplots()
    panel.set_title(title, loc="left", fontsize=11)
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    panel.grid(color="#E6E6E6")
    panel.spines[["top", "right"]].set_visible(False)
    return figure, panel


def _label(side: matplotlib.axis.Axis, axis: Axis) -> None:
    places = np.arange(len(axis.ticks))
    is_wide = isinstance(side, matplotlib.axis.XAxis) and max(map(len, axis.ticks), default=0) > 4
    places = places[:: max(1, -(-len(places) // (4 if is_wide else _MOST_TICKS)))]
    side.set_ticks(places + 0.5, [_short(axis.ticks[x]) for x in places], **VERBATIM)
    side.set_label_text(textwrap.fill(printable(axis.name), 36, max_lines=2), **VERBATIM)


def _short(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…"


def _picture(figure: Figure, caption: str) -> Picture:
    """Its texts stay texts, so that the reader's fonts draw any script that Matplotlib's lack."""
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return Picture(
        f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}", caption
    )
