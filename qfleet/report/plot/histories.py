"""Finds runs, and reads what they have recorded so far."""

import array
import dataclasses
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from qfleet.errors import InputError
from qfleet.runs.directory import RunDirectory
from qfleet.runs.metrics import is_row, read_rows
from qfleet.version import FORMAT_VERSION, check_format_version


@dataclasses.dataclass(frozen=True)
class History:
    path: Path
    settings: dict[str, Any]
    is_finished: bool
    metrics: set[str]  # Each that has had a finite value.
    columns: dict[str, np.ndarray]  # Only those asked for, with NaN where a row lacks one.

    @property
    def measure(self) -> str:
        """What its `eval_return` is."""
        if "eval_window" in self.metrics:
            return "reward per step"
        return "partial return" if "eval_cut_episodes" in self.metrics else "return"


def read_histories(directories: Iterable[Path], names: Iterable[str]) -> list[History]:
    """A run that is named twice counts once."""
    runs: dict[Path, RunDirectory] = {}
    for directory in directories:
        found = _runs_in(RunDirectory(directory), set())
        if not found:
            cause = "holds no run" if directory.exists() else "does not exist"
            raise InputError(f"{directory} {cause}. Name a run directory, or a folder of them.")
        for run in found:
            runs.setdefault(run.path.resolve(), run)
    return [
        History(run.path, run.read_config(), run.summary.is_file(), *_columns_of(run, names))
        for run in runs.values()
    ]


def _runs_in(directory: RunDirectory, visited: set[Path]) -> list[RunDirectory]:
    if not directory.path.is_dir() or directory.path.resolve() in visited:
        return []
    visited.add(directory.path.resolve())  # Links may form a loop.
    if directory.config.is_file() and directory.metrics.is_file():
        return [directory]
    children = sorted(directory.path.glob("[!.]*"))
    below = [run for child in children for run in _runs_in(RunDirectory(child), visited)]
    # A config file with no runs below it is a run that has only just begun.
    return below or ([directory] if directory.config.is_file() else [])


def _columns_of(run: RunDirectory, names: Iterable[str]) -> tuple[set[str], dict[str, np.ndarray]]:
    """Holds one row at a time, since a long run has millions."""
    metrics: set[str] = set()
    columns = {name: array.array("d") for name in ("env_steps", "wall_seconds", *names)}
    try:
        for row in read_rows(run.metrics):
            if not is_row(row):
                raise InputError(f"{run.metrics} was not written by qfleet. Leave that run out.")
            check_format_version(row.pop("format_version", FORMAT_VERSION), run.metrics)
            metrics.update(name for name in row.keys() - metrics if _is_finite(row[name]))
            for name, column in columns.items():
                column.append(value if _is_finite(value := row.get(name)) else math.nan)  # type: ignore[arg-type]
    except FileNotFoundError:
        pass
    except OSError as error:
        raise InputError(f"Cannot read {run.metrics} ({error}). Leave that run out.") from None
    return metrics, {name: np.array(column) for name, column in columns.items()}


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
