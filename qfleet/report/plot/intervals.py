"""Draws a comparison: means with their intervals, and the first contender's leads."""

import io
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from qfleet.actors.scores import Score
from qfleet.errors import printable
from qfleet.system.files import write_atomically


def plot_intervals(
    names: Sequence[str],
    scores: Sequence[Score],
    leads: Sequence[Score],
    output: Path,
    measure: str = "return",
) -> None:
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
    figure.savefig(picture := io.BytesIO(), format=output.suffix[1:].lower(), dpi=150)
    write_atomically(output, picture.getvalue())
