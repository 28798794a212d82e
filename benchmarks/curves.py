"""Reads learning curves from a run's metrics."""

from pathlib import Path

import numpy as np

from qfleet.runs.metrics import read_rows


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


def final_return(run_dir: Path, steps: int) -> float:
    """The mean return of the training episodes that ended in the last so many steps."""
    rows, counts = _episodes(run_dir)
    is_late = np.array([row["env_steps"] > rows[-1]["env_steps"] - steps for row in rows])
    return float(np.average([row["episode_return"] for row in rows], weights=counts * is_late))


def _episodes(run_dir: Path) -> tuple[list[dict[str, float]], np.ndarray]:
    """The rows in which episodes ended, and how many did in each."""
    rows = [row for row in read_rows(run_dir / "metrics.jsonl") if "episode_return" in row]
    return rows, np.diff([0, *(row["episodes"] for row in rows)])
