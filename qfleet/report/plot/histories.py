"""Finds runs, and reads what they have recorded so far."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from qfleet.errors import InputError
from qfleet.runs.directory import RunDirectory
from qfleet.runs.metrics import Row, read_rows
from qfleet.version import FORMAT_VERSION, check_format_version


@dataclasses.dataclass(frozen=True)
class History:
    path: Path
    settings: dict[str, Any]
    rows: list[Row]  # A row lacks each metric that had no finite value in its interval.
    is_finished: bool

    @functools.cached_property
    def metrics(self) -> set[str]:
        return {name for row in self.rows for name in row}


def read_histories(directories: Iterable[Path]) -> list[History]:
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
        History(run.path, run.read_config(), _rows_of(run), run.summary.is_file())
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


def _rows_of(run: RunDirectory) -> list[Row]:
    try:
        rows = read_rows(run.metrics)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"Cannot read {run.metrics} ({error}). Leave that run out.") from None
    for row in rows:
        if not isinstance(row, dict) or not {"env_steps", "wall_seconds"} <= row.keys():
            raise InputError(f"{run.metrics} was not written by qfleet. Leave that run out.")
        check_format_version(row.pop("format_version", FORMAT_VERSION), run.metrics)
    return [{name: value for name, value in row.items() if _is_finite(value)} for row in rows]


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
