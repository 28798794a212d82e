"""Plays runs, rules and random play on the same seeds, and compares them episode by episode."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qfleet.actors.scores import Score, shown
from qfleet.agents.task import Task
from qfleet.configs.layers import new_config
from qfleet.errors import InputError, notify
from qfleet.policy.evaluation import saved_with_task
from qfleet.policy.games import play_both_sides
from qfleet.policy.loading import Policy
from qfleet.policy.players import Player, PolicyPlayer, RandomPlayer, RulePlayer, play
from qfleet.runs.directory import RunDirectory
from qfleet.settings import references
from qfleet.settings.stored import stored_form

RANDOM = "random"
_OF_THE_TASK = ("env", "env_kwargs", "eval_max_steps", "sticky_actions", "seat")
_MATCH = "{first} against {second}: {wins} won, {draws} drawn and {losses} lost."


class Contender(NamedTuple):
    player: Player
    task: Task


@dataclasses.dataclass
class Comparison:
    names: list[str]
    first_seed: int
    returns: np.ndarray  # [contenders, episodes]
    matches: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # In a game of turns.

    @property
    def scores(self) -> list[Score]:
        return [Score.of(row.tolist()) for row in self.returns]

    @property
    def differences(self) -> list[Score]:
        """The first contender's return less each other's."""
        return [Score.of((self.returns[0] - row).tolist()) for row in self.returns[1:]]

    def as_json(self) -> dict[str, Any]:
        each = zip(self.names, self.scores, self.returns.tolist(), strict=True)
        return {
            "episodes": self.returns.shape[1],
            "first_seed": self.first_seed,
            "contenders": [
                {"name": name, "mean_return": score.mean, "interval": score.interval, "returns": x}
                for name, score, x in each
            ],
            "differences": [
                {"first": self.names[0], "second": name, "mean": x.mean, "interval": x.interval}
                for name, x in zip(self.names[1:], self.differences, strict=True)
            ],
            **({"matches": self.matches} if self.matches else {}),
        }

    def as_table(self) -> str:
        rows = [["", "Mean return", "95% interval", "The first's lead", "95% interval", ""]]
        for name, score, lead in zip(
            self.names, self.scores, [None, *self.differences], strict=True
        ):
            rows.append(
                [name, *_cells(score), *([*_cells(lead), _verdict(lead)] if lead else [""] * 3)]
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        last = self.first_seed + self.returns.shape[1] - 1
        notes = [f"Each played one episode from each seed, {self.first_seed} to {last}."]
        if self.matches:
            notes = [_MATCH.format(**match) for match in self.matches]
            notes.append(
                f"Each pair played both sides of the openings of seeds {self.first_seed} to {last}."
            )
        if any(abs(lead.mean) <= lead.margin > 0 for lead in self.differences):
            notes.append("Four times the --episodes halve an interval.")
        return "\n".join([*lines, *notes])


def compare(
    names: Sequence[str], changes: Mapping[str, Any], episodes: int, seed: int, last: bool
) -> Comparison:
    seeds, contenders = range(seed, seed + episodes), _contenders(names, changes, last)
    if contenders[0].task.spec.players:
        return _round_robin(list(names), contenders, seeds)
    returns = [list(play(x.player, x.task, seeds)) for x in contenders]
    return Comparison(list(names), seed, np.array(returns))


def _round_robin(names: list[str], contenders: list[Contender], seeds: range) -> Comparison:
    """A contender's return from a seed is its mean over all the others, and over both sides."""
    totals, matches = np.zeros((len(names), len(seeds))), []
    for i, j in itertools.combinations(range(len(names)), 2):
        (first, task), (second, _) = contenders[i], contenders[j]
        games = np.array(list(play_both_sides(first, second, task, seeds)))
        totals[i] += games.mean(axis=1)
        totals[j] -= games.mean(axis=1)
        ends = {"wins": games > 0, "draws": games == 0, "losses": games < 0}
        counts = {name: int(x.sum()) for name, x in ends.items()}
        matches.append({"first": names[i], "second": names[j], **counts})
    return Comparison(names, seeds.start, totals / (len(names) - 1), matches)


def _contenders(names: Sequence[str], changes: Mapping[str, Any], last: bool) -> list[Contender]:
    """Rules and random play get the first run's environment."""
    runs = {name: _run(name, changes, last) for name in names if _is_run(name)}
    tasks = [run.task for run in runs.values()]
    if not (tasks or "env" in changes):
        raise InputError("No contender is a run, so there is no environment. Name one by --env.")
    task = tasks[0] if tasks else Task.of(new_config(None, changes))
    for name, run in runs.items():
        ours, theirs = stored_form(task.config), stored_form(run.task.config)
        opponent = ["opponent"] * (task.config.seat is not None)
        for setting in (x for x in (*_OF_THE_TASK, *opponent) if ours[x] != theirs[x]):
            raise InputError(
                f"{name} has {setting}={theirs[setting]}, but the first run {ours[setting]}. "
                f"Choose one for all by --{setting.replace('_', '-')}."
            )
        if ours["wrappers"] != theirs["wrappers"]:
            notify(f"{name} plays through its own wrappers, which may change its rewards.")
    return [runs.get(name) or _without_run(name, task) for name in names]


def _is_run(name: str) -> bool:
    return name != RANDOM and (Path(name).exists() or ":" not in name)


def _run(name: str, changes: Mapping[str, Any], last: bool) -> Contender:
    directory = RunDirectory(name)
    if seeds := directory.seeds():
        raise InputError(f"{name} holds several runs. Name them, as in {seeds[0].path}.")
    if not directory.config.exists():
        raise InputError(f"{name} is not a run directory, {RANDOM} or a rule as module:callable.")
    saved, task = saved_with_task(directory, changes, last)
    policy = Policy(saved, task.config.torso, task.config.agent, None)
    return Contender(PolicyPlayer(policy, task), task)


def _without_run(name: str, task: Task) -> Contender:
    if name == RANDOM:
        return Contender(RandomPlayer(task), task)
    return Contender(RulePlayer(name, references.resolve(name, "A rule"), task), task)


def _cells(score: Score) -> list[str]:
    return [shown(score.mean), " to ".join(map(shown, score.interval or ()))]


def _verdict(lead: Score) -> str:
    if abs(lead.mean) <= lead.margin:
        return "no clear difference"
    return "the first is better" if lead.mean > 0 else "the first is worse"
