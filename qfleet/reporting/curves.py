"""Learning curves as numbers: finds runs, groups those that differ only in their seed, and
averages each group.

Nothing here imports JAX or Matplotlib. `figures.py` draws the result.
"""

import array
import dataclasses
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qfleet.actors.scores import t_margin
from qfleet.agents.registry import SET_BY_AGENTS, tagged
from qfleet.config.stored import secrets_in
from qfleet.errors import InputError, printable
from qfleet.messages import MARGIN, MEASURE, PER_STEP, PER_TIME
from qfleet.runs.directory import RunDirectory
from qfleet.runs.metrics import is_row, read_rows
from qfleet.version import FORMAT_VERSION, check_format_version

_BESIDE_LEARNING = tagged("beside_learning")  # Runs that differ only in these share a band.
_MOST_NAMES = 3  # Of settings in a label.
_MOST_POINTS = 4000

_Description = dict[str, str]  # The settings of a run that affect learning, as text.


@dataclasses.dataclass(frozen=True)
class History:
    """The settings of one run, and the metrics that it has recorded so far."""

    path: Path
    settings: dict[str, Any]
    is_finished: bool
    metrics: set[str]  # Each that has had a finite value.
    columns: dict[str, np.ndarray]  # Only those asked for, with NaN where a row lacks one.

    @property
    def measure(self) -> str:
        """The kind of score that the run's `eval_return` holds."""
        if "eval_window" in self.metrics:
            return PER_TIME if "eval_is_per_time" in self.metrics else PER_STEP
        return "partial return" if "eval_cut_episodes" in self.metrics else "return"


def read_histories(directories: Iterable[Path], names: Iterable[str]) -> list[History]:
    """Reads the metrics `names` of each run in or below the directories, each run once.

    A measure comes with its margin.
    """
    names = [*names]
    names += [MARGIN + name.removeprefix(MEASURE) for name in names if name.startswith(MEASURE)]
    return [
        History(run.path, run.read_config(), run.summary.is_file(), *_columns_of(run, names))
        for run in find_runs(directories)
    ]


def find_runs(directories: Iterable[Path]) -> list[RunDirectory]:
    runs: dict[Path, RunDirectory] = {}
    for directory in directories:
        found = _runs_in(RunDirectory(directory), set())
        if not found:
            cause = "holds no run" if directory.exists() else "does not exist"
            raise InputError(f"{directory} {cause}. Name a run directory, or a folder of them.")
        for run in found:
            runs.setdefault(run.path.resolve(), run)
    return list(runs.values())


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
    """The names of a run's metrics, and the columns of some.

    It holds one row at a time, since a long run has millions.
    """
    metrics: set[str] = set()
    columns = {name: array.array("d") for name in ("env_steps", "wall_seconds", *names)}
    try:
        for row in read_rows(run.metrics):
            if not is_row(row):
                raise InputError(f"{run.metrics} was not written by qfleet. Leave that run out.")
            check_format_version(row.pop("format_version", FORMAT_VERSION), run.metrics)
            if "eval_window" in metrics and "eval_return" in row and "eval_window" not in row:
                metrics.remove("eval_window")  # Episodes end after all, and rates are no returns.
                if earlier := columns.get("eval_return"):
                    columns["eval_return"] = array.array("d", [math.nan] * len(earlier))
            metrics.update(name for name in row.keys() - metrics if _is_finite(row[name]))
            for name, column in columns.items():
                column.append(row[name] if _is_finite(row.get(name)) else math.nan)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise InputError(f"Cannot read {run.metrics} ({error}). Leave that run out.") from None
    return metrics, {name: np.array(column) for name, column in columns.items()}


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


class RunGroup(NamedTuple):
    """Runs that differ only in their seed, with a label that tells them from other groups."""

    label: str
    histories: list[History]

    @property
    def by_seed(self) -> list[list[History]]:
        """The runs, in a list for each seed. Those that share one are no independent evidence."""
        runs: dict[Any, list[History]] = {}
        for history in self.histories:
            runs.setdefault(history.settings.get("seed"), []).append(history)
        return list(runs.values())


def group_runs(histories: list[History]) -> list[RunGroup]:
    descriptions: list[_Description] = []
    members: list[list[History]] = []
    for history in histories:
        description = _describe(history.settings)
        if description not in descriptions:
            descriptions.append(description)
            members.append([])
        members[descriptions.index(description)].append(history)
    names = _telling_names(descriptions) or ["agent"]
    stand_ins = _stand_ins(histories)
    groups = []
    for description, runs in zip(descriptions, members, strict=True):
        pairs = [(name, description[name]) for name in names if name in description]
        label = ", ".join(stand_ins.get(pair, "=".join(pair)) for pair in pairs)
        groups.append(RunGroup(printable(label), runs))
    return groups


def _stand_ins(histories: list[History]) -> dict[tuple[str, str], str]:
    """Labels for the keywords that may be tokens. Each names a run in place of the value."""
    top = os.path.commonpath([history.path.parent for history in histories])
    stand_ins: dict[tuple[str, str], str] = {}
    for history in histories:
        for key, value in history.settings.get("env_kwargs", {}).items():
            if any(secrets_in(value)):
                name, run = f"env_kwargs.{key}", history.path.relative_to(top)
                stand_ins.setdefault((name, _as_text(value)), f"{name} as in {run}")
    return stand_ins


def _describe(settings: dict[str, Any]) -> _Description:
    flat = {name: value for name, value in settings.items() if name not in _BESIDE_LEARNING}
    flat |= {f"env_kwargs.{key}": value for key, value in flat.pop("env_kwargs", {}).items()}
    return {name: _as_text(value) for name, value in flat.items()}


def _as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _telling_names(descriptions: list[_Description]) -> list[str]:
    """The settings that differ, less those that the agent's name already gives away."""

    def variety(*names: str) -> int:
        return len({tuple(map(description.get, names)) for description in descriptions})

    names = [
        name
        for name in dict.fromkeys(name for description in descriptions for name in description)
        if variety(name) > 1
        and not (name in SET_BY_AGENTS and variety("agent", name) == variety("agent"))
    ]
    if len(names) > _MOST_NAMES:  # A legend has no room for two whole descriptions.
        while len(names) > 1 and variety(*names[:-1]) == len(descriptions):
            names.pop()
    return names


class Curve(NamedTuple):
    """One metric of a run, against steps or time."""

    x: np.ndarray
    y: np.ndarray

    def thinned(self) -> "Curve":
        """The means of neighbouring points, if there are more than a picture can show."""
        starts = np.arange(0, len(self.x), math.ceil(len(self.x) / _MOST_POINTS))
        counts = np.diff(starts, append=len(self.x))
        return Curve(*(np.add.reduceat(values, starts) / counts for values in self))

    def smoothed(self) -> "Curve":
        """A centred moving average over about a twentieth of the points. Few stay as they are."""
        window = np.ones(len(self.y) // 40 * 2 + 1)
        counts = np.convolve(np.ones_like(self.y), window, "same")
        return Curve(self.x, np.convolve(self.y, window, "same") / counts)


class Band(NamedTuple):
    """The mean of several curves, and its 95% interval."""

    x: np.ndarray
    mean: np.ndarray
    margin: np.ndarray  # Half the width of Student's t interval; 0 for a single run.


def mean_curve(curves: Sequence[Curve]) -> Curve:
    """At each place, the mean of the curves that reach it."""
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    values = [np.interp(x, *curve, left=np.nan, right=np.nan) for curve in curves]
    return Curve(x, np.nanmean(values, axis=0))


def confidence_band(curves: Sequence[Curve]) -> Band:
    """The band over the stretch that every run has, so that no run's end makes the mean jump.

    Runs log at slightly different places, so each is interpolated at the others' places.
    """
    if all(len(curve.x) == 1 for curve in curves):  # One evaluation each, at about the same place.
        x = np.mean([curve.x for curve in curves], axis=0)
    else:
        x = np.unique(np.concatenate([curve.x for curve in curves]))
        x = x[(x >= max(c.x[0] for c in curves)) & (x <= min(c.x[-1] for c in curves))]
    values, count = np.array([np.interp(x, *curve) for curve in curves]), len(curves)
    if count == 1:
        return Band(x, values[0], np.zeros(len(x)))
    return Band(x, values.mean(axis=0), t_margin(values))
