"""What the user sees of a run: progress while it goes, and a verdict at its end."""

import contextlib
import datetime
import html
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
from qfleet.messages import MARGIN, MEASURE, Listener, Measure
from qfleet.reporting.wording import (
    NO_END,
    against_rule,
    best_action_lines,
    logged_rule_lines,
    scored,
    watched_lines,
)
from qfleet.runs.directory import RunDirectory
from qfleet.system.files import writing

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_UPDATES = 5, 0.25
_FEW_STEPS = 100_000  # Below this, the defaults spend computation in place of steps.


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
            display = _notebook_bar if _is_in_notebook() else display
            listeners.append(stack.enter_context(display(_Status(config.steps))))

        def pass_on(row: dict[str, float]) -> None:
            for listener in listeners:
                listener(dict(row))

        yield pass_on


@contextlib.contextmanager
def _able_to_stop(callback: Listener, request: Path) -> Iterator[Listener]:
    """Turns the callback's `StopTraining` into a file, which the learner finds wherever it runs."""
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
    """Words a run's progress, from the newest value of each metric.

    It keeps those values, since a row has a return only if an episode has just ended.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._latest: dict[str, float] = {}
        self._eval_label = "eval"
        self._measures: list[str] = []

    def describe(self, row: dict[str, float]) -> str:
        speed = row["steps_per_second"]
        row["steps_per_second"] = (speed + self._latest.get("steps_per_second", speed)) / 2
        self._latest.update(row)
        latest = self._latest
        if "eval_return" in row:
            self._eval_label = "eval"
            if "eval_window" in row:
                self._eval_label = "eval rate" if "eval_is_per_time" in row else "eval per step"
            elif "eval_cut_episodes" in row:
                self._eval_label = "eval, cut off,"
        parts = [f"{latest['steps_per_second']:,.0f} steps/s"]
        if "episode_return" in latest:
            parts.append(f"return {shown(latest['episode_return'])}")
        if "eval_return" in latest:
            parts.append(f"{self._eval_label} {shown(latest['eval_return'])}")
        if "eval_return" in row:
            self._measures = _measures_in(row)
        parts += self._measures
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


def _measures_in(row: dict[str, float]) -> list[str]:
    parts = []
    for name in (x.removeprefix(MEASURE) for x in row if x.startswith(MEASURE)):
        margin = f" ±{row[MARGIN + name]:.2g}" if MARGIN + name in row else ""
        parts.append(printable(f"{name} {shown(row[MEASURE + name])}{margin}"))
    return parts


@contextlib.contextmanager
def _notebook_bar(status: _Status) -> Iterator[Listener]:
    """One output of the cell, which is replaced as the run goes on. It needs no widgets."""
    from IPython.display import HTML, display

    def bar(steps: float, text: str) -> Any:
        progress = f'<progress value="{steps:.0f}" max="{status.budget}"></progress>'
        return HTML(f"{progress} <code>{html.escape(text)}</code>")

    output, next_update = display(bar(0, "starting"), display_id=True), 0.0

    def show(row: dict[str, float]) -> None:
        nonlocal next_update
        text = f"step {row['env_steps']:,}/{status.budget:,}  {status.describe(row)}"
        if time.monotonic() >= next_update or row["env_steps"] >= status.budget:
            output.update(bar(row["env_steps"], text))
            next_update = time.monotonic() + _SECONDS_BETWEEN_UPDATES

    yield show


def _is_in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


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
    """What a run prints as it ends: its speed, its score, its bottleneck and its directory."""
    early = f", when {summary['stopped_by']} ended the run" if summary["stopped_by"] else ""
    return (
        f"Trained {summary['env_steps']:,} steps in {summary['wall_seconds']:.1f} s "
        f"({summary['steps_per_second']:,.0f} steps/s while learning){early}.\n"
        f"{_played(config, summary) if config.env else _estimated(summary)}\n"
        f"{bottleneck(config, summary) if config.data is None else _logged(summary)}\n"
        f"Run directory: {printable(run_dir)}"
    )


def _played(config: Config, summary: dict[str, Any]) -> str:
    players = {"eval": "The saved policy", "rule": "The rule", "random": "Random play"}
    if config.rule is None:
        del players["rule"]
    lines = []
    for name, player in players.items():
        lines.append(f"{player} {_scored(summary, name)}")
        if summary[f"{name}_return"] is not None:
            prefix = "" if name == "eval" else f"{name}_"
            lines += watched_lines(summary, Measure.of_json(summary, f"{name}_"), prefix)
    if Measure.of_json(summary, "eval_").is_per_step:
        lines.append(NO_END)
    if config.rule is not None:
        lines.append(_against_rule(summary))
    taken = f"The simulator took {summary['simulator_steps']:,} steps in all"
    cap = config.max_simulator_steps
    lines.append(f"{taken}, of the {cap:,} allowed." if cap else f"{taken}.")
    return "\n".join(lines)


def _scored(summary: dict[str, Any], name: str) -> str:
    if summary[f"{name}_return"] is None:
        return "has no score: too few steps were left for it."
    measure, episodes = Measure.of_json(summary, f"{name}_"), summary[f"{name}_episodes"]
    text = scored(_score(summary, name), episodes, measure)
    if episodes == 1 and not measure.are_identical:
        text += " That is too few to say how sure it is."
    return text


def _against_rule(summary: dict[str, Any]) -> str:
    """The policy's lead over the rule, and what that shows."""
    lead, interval = summary["lead_over_rule"], summary["lead_interval"]
    if lead is None:
        return "The steps were too few to say whether the policy beats the rule."
    amount, verdict = shown_with_interval(lead, interval), against_rule(summary)[1]
    return f"The policy's lead over the rule, on the same seeds, is {amount}. {verdict}"


def _estimated(summary: dict[str, Any]) -> str:
    if summary["cannot_tell"]:
        return f"The log cannot tell what the saved policy is worth: {summary['cannot_tell']}."
    return (
        f"The saved policy's estimated return is {_score(summary, 'eval')}, from "
        f"{summary['eval_episodes']:,} held-out episodes."
    )


def _logged(summary: dict[str, Any]) -> str:
    if summary["logged_return"] is None:
        return "The log's rows do not form episodes, so it has no return of its own."
    logged = f"The log's own episodes score {_score(summary, 'logged')}."
    return "\n".join([logged, *best_action_lines(summary), *logged_rule_lines(summary)])


def _score(summary: dict[str, Any], name: str) -> str:
    return shown_with_interval(summary[f"{name}_return"], summary[f"{name}_interval"])


def bottleneck(config: Config, summary: dict[str, Any]) -> str:
    """A line that says what held the run's speed down, and what to do about it."""
    advice = _advice(config)
    busy = {role: 1 - summary[f"{role}_waiting"] for role in advice}
    role = max(busy, key=busy.__getitem__)
    # Local roles take turns, but for the learner's own thread. Remote ones all run at once.
    is_remote = _is_a_fleet(config)
    unexplained = 1 - (busy[role] if is_remote else sum(busy.values()))
    if unexplained > busy[role]:
        messages = "messages (see block_steps), " if is_remote else ""
        return (
            f"Bottleneck: none of the roles, which all wait {1 - busy[role]:.0%} of the time or "
            f"more. It goes to starting up, {messages}"
            "checkpoints (see checkpoint_every) or any on_metrics."
        )
    name = "compiled loop" if (config.launch, role) == ("compiled", "learner") else role
    return f"Bottleneck: the {name}, busy {busy[role]:.0%} of the time. {advice[role]}"


def _is_a_fleet(config: Config) -> bool:
    """Whether each role has a process of its own, as is assumed of any engine but these two."""
    return config.launch not in ("local", "compiled")


def _advice(config: Config) -> dict[str, str]:
    """How to speed up each role that can hold the others up."""
    learner = "Lower samples_per_insert, raise batch_size, or give it an accelerator."
    evaluator = "Raise eval_every, or lower eval_episodes."
    if config.max_simulator_steps or config.steps < _FEW_STEPS:
        learner = "That is as it should be when steps are few: it makes the most of each."
        if not (config.eval_every or config.eval_episodes):
            evaluator = "Its share of the steps is small already."
    if config.launch == "compiled":  # One program acts and learns, so the two cannot be told apart.
        return {"learner": f"It both acts and learns. {learner}", "evaluator": evaluator}
    if _is_a_fleet(config):
        actors = "Add actors if there are cores for them, or raise envs_per_actor."
        return {"learner": learner, "actors": actors}
    actors = "Step more copies at once or, if each is slow Python, use vectorization=workers."
    if config.vectorization in ("workers", "subprocess"):
        actors = "Give it more cores, or make the environment quicker."
    return {"learner": learner, "actors": actors, "evaluator": evaluator}
