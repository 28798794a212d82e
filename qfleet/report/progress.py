"""What the user sees of a run: progress while it goes, and a verdict at its end."""

import contextlib
import datetime
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from qfleet.actors.scores import shown, shown_with_interval
from qfleet.config import references
from qfleet.config.settings import Config
from qfleet.errors import StopTraining, printable
from qfleet.messages import Listener, Measure
from qfleet.report.bottleneck import bottleneck
from qfleet.report.measures import NO_END, scored
from qfleet.runs.directory import RunDirectory
from qfleet.system.files import writing

_SECONDS_BETWEEN_LINES = 5


@contextlib.contextmanager
def listening(config: Config, directory: RunDirectory) -> Iterator[Listener]:
    """Takes each row of metrics to the display and to the user's callback."""
    with contextlib.ExitStack() as stack:
        listeners = []
        if config.on_metrics:
            callback = references.resolve(config.on_metrics, "on_metrics")
            listeners.append(stack.enter_context(_able_to_stop(callback, directory.stop_request)))
        if config.progress:
            display = _live_bar if sys.stderr.isatty() else _plain_lines
            listeners.append(stack.enter_context(display(_Status(config.steps))))
        yield lambda row: [listener(dict(row)) for listener in listeners]


@contextlib.contextmanager
def _able_to_stop(callback: Listener, request: Path) -> Iterator[Listener]:
    wants_to_stop = False

    def call(row: dict[str, float]) -> None:
        nonlocal wants_to_stop
        try:
            callback(row)
        except StopTraining:
            wants_to_stop = True
        if wants_to_stop:  # Each time, since a learner that restarts clears it.
            with writing(request):
                request.touch()

    try:
        yield call
    finally:
        if wants_to_stop:
            request.unlink(missing_ok=True)


class _Status:
    """The newest value of each metric: a row has a return only if an episode just ended."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._latest: dict[str, float] = {}
        self._eval_label = "eval"

    def describe(self, row: dict[str, float]) -> str:
        speed = row["steps_per_second"]
        row["steps_per_second"] = (speed + self._latest.get("steps_per_second", speed)) / 2
        latest = self._latest = self._latest | row
        if "eval_return" in row:
            self._eval_label = "eval"
            if "eval_window" in row:
                self._eval_label = "eval per step"
            elif "eval_cut_episodes" in row:
                self._eval_label = "eval, cut off,"
        returns = (("return", "episode_return"), (self._eval_label, "eval_return"))
        parts = [
            f"{latest['steps_per_second']:,.0f} steps/s",
            *(f"{label} {shown(latest[name])}" for label, name in returns if name in latest),
        ]
        if "replay_size" in latest:
            parts += [
                f"replay {latest['replay_size']:,}",
                f"ratio {latest['samples_per_insert']:.3g}",
            ]
        # Until learning is under way, the speed is that of starting up.
        if latest["steps_per_second"] and "loss" in latest:
            seconds_left = max(0, self.budget - latest["env_steps"]) / latest["steps_per_second"]
            parts.append(f"{datetime.timedelta(seconds=round(seconds_left))} left")
        return "  ".join(parts)


@contextlib.contextmanager
def _live_bar(status: _Status) -> Iterator[Listener]:
    columns = (
        progress.BarColumn(bar_width=None),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(
        *columns,
        console=Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task("starting", total=status.budget)
        yield lambda row: bar.update(
            task, completed=row["env_steps"], description=status.describe(row)
        )


@contextlib.contextmanager
def _plain_lines(status: _Status) -> Iterator[Listener]:
    next_line = 0.0

    def show(row: dict[str, float]) -> None:
        nonlocal next_line
        text = status.describe(row)
        if time.monotonic() >= next_line or row["env_steps"] >= status.budget:
            print(f"step {row['env_steps']:,}/{status.budget:,}  {text}", file=sys.stderr)
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    yield show


def closing_lines(config: Config, summary: dict[str, Any], run_dir: Path) -> str:
    early = f", when {summary['stopped_by']} ended the run" if summary["stopped_by"] else ""
    return (
        f"Trained {summary['env_steps']:,} steps in {summary['wall_seconds']:.1f} s "
        f"({summary['steps_per_second']:,.0f} steps/s while learning){early}.\n"
        f"{_played(summary) if config.env else _estimated(summary)}\n"
        f"{bottleneck(config, summary) if config.data is None else _logged(summary)}\n"
        f"Run directory: {printable(run_dir)}"
    )


def _played(summary: dict[str, Any]) -> str:
    lines = []
    for name, player in (("eval", "The saved policy"), ("random", "Random play")):
        measure = Measure.of_json(summary, f"{name}_")
        score = _score(summary, name)
        lines.append(f"{player} {scored(score, summary[f'{name}_episodes'], measure)}")
    if measure.is_per_step:
        lines.append(NO_END)
    return "\n".join(lines)


def _estimated(summary: dict[str, Any]) -> str:
    if reason := summary["cannot_tell"]:
        return f"The log cannot tell what the saved policy is worth: {reason}."
    return (
        f"The saved policy's estimated return is {_score(summary, 'eval')}, from "
        f"{summary['eval_episodes']:,} held-out episodes."
    )


def _logged(summary: dict[str, Any]) -> str:
    if summary["logged_return"] is None:
        return "The log's rows do not form episodes, so it has no return of its own."
    return f"The log's own episodes score {_score(summary, 'logged')}."


def _score(summary: dict[str, Any], name: str) -> str:
    return shown_with_interval(summary[f"{name}_return"], summary[f"{name}_interval"])
