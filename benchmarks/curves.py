"""Reads learning curves from a run's metrics."""

from pathlib import Path

import numpy as np

from qfleet.runs.metrics import Row, read_rows


def last_row(run_dir: Path) -> Row:
    """The newest row of a run that may still be starting. It is empty until there is one."""
    metrics = run_dir / "metrics.jsonl"
    rows = list(read_rows(metrics)) if metrics.exists() else []
    return rows[-1] if rows else {}


def rolling_returns(run_dir: Path, episodes: int) -> list[tuple[int, float, float]]:
    """Steps, seconds, and the mean return of the fewest last rows that hold that many episodes."""
    rows, counts = _episodes(run_dir)
    ends = np.cumsum([0, *counts])
    sums = np.cumsum([0, *(counts * [row["episode_return"] for row in rows])])
    curve = []
    for last, row in enumerate(rows, start=1):
        first = max(0, np.searchsorted(ends, ends[last] - episodes, side="right") - 1)
        mean = (sums[last] - sums[first]) / (ends[last] - ends[first])
        curve.append((row["env_steps"], row["wall_seconds"], float(mean)))
    return curve


def returns_by_span(run_dir: Path, span: int, steps: int) -> list[float]:
    """The mean return of the training episodes that ended in each `span` of a budget of `steps`.

    Rows come every hundredth of the budget or sooner, so a span's edges are that exact. A span in
    which no episode ended repeats the one before.
    """
    rows, counts = _episodes(run_dir)
    places = np.minimum([row["env_steps"] - 1 for row in rows], steps - 1) // span
    ended = np.bincount(places, counts, steps // span)
    sums = np.bincount(places, counts * [row["episode_return"] for row in rows], steps // span)
    known = np.maximum.accumulate(np.where(ended > 0, np.arange(len(ended)), places[0]))
    return (sums[known] / ended[known]).tolist()


def _episodes(run_dir: Path) -> tuple[list[dict[str, float]], np.ndarray]:
    """The rows in which episodes ended, and how many did in each."""
    rows = [row for row in read_rows(run_dir / "metrics.jsonl") if "episode_return" in row]
    return rows, np.diff([0, *(row["episodes"] for row in rows)])
