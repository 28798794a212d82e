"""What the plots of the docs share."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks import harness


def panels(count: int, width: float, height: float = 3.2) -> tuple[Figure, list[Any]]:
    figure = Figure(figsize=(width, height), layout="constrained")
    row = list(figure.subplots(1, count, squeeze=False)[0])
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, row


def mean_and_range(axes: Any, x: Any, curves: list[list[float]], **style: Any) -> None:
    [line] = axes.plot(x, np.mean(curves, axis=0), **style)
    low, high = np.min(curves, axis=0), np.max(curves, axis=0)
    axes.fill_between(x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)


def save(figure: Figure, name: str) -> None:
    figure.savefig(harness.ROOT / "docs/benchmarks" / f"{name}.png", dpi=100)
