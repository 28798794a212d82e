"""Plays runs, rules and random play on the same seeds, and compares them episode by episode."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from qfleet.actors.horizon import needs_search
from qfleet.actors.scores import Score, shown
from qfleet.agents.task import Task
from qfleet.config import references
from qfleet.config.layers import new_config
from qfleet.config.settings import SCORE_SETTINGS
from qfleet.config.stored import shown_setting, stored_form
from qfleet.envs.wrapping import layers_of
from qfleet.errors import InputError, printable
from qfleet.messages import Horizon, Measure
from qfleet.policy.evaluation import known_horizon, saved_with_task
from qfleet.policy.games import longest_game, play_both_sides
from qfleet.policy.loading import Policy
from qfleet.policy.players import (
    Player,
    PolicyPlayer,
    RandomPlayer,
    RulePlayer,
    copies_repeat,
    play,
)
from qfleet.report.measures import NO_END, cut_of, window_of
from qfleet.runs.directory import RunDirectory

RANDOM = "random"
_EPISODES_TO_CHECK_WRAPPERS = 5
_MATCH = "{first} against {second}: {wins} won, {draws} drawn and {losses} lost."


class Contender(NamedTuple):
    player: Player
    task: Task
    horizon: Horizon = Horizon()  # What its run has seen.


@dataclasses.dataclass
class Comparison:
    names: list[str]
    first_seed: int
    returns: np.ndarray  # [contenders, episodes]
    measures: list[Measure]
    matches: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # In a game of turns.

    @property
    def scores(self) -> list[Score]:
        return list(map(Score.of, self.returns.tolist(), self.measures))

    @property
    def measure_name(self) -> str:
        """What the scores are. One contender's cut episodes make them all partial returns."""
        return max(self.measures, key=lambda measure: measure.cut).name

    @property
    def differences(self) -> list[Score]:
        """The first contender's return less each other's."""
        leads = []
        for row, measure in zip(self.returns[1:], self.measures[1:], strict=True):
            are_identical = measure.are_identical and self.measures[0].are_identical
            both = Measure(are_identical=are_identical)
            leads.append(Score.of((self.returns[0] - row).tolist(), both))
        return leads

    def as_json(self) -> dict[str, Any]:
        each = zip(self.names, self.scores, self.returns.tolist(), strict=True)
        return {
            "episodes": self.returns.shape[1],
            "first_seed": self.first_seed,
            "contenders": [
                {"name": name, "mean_return": score.mean, "interval": score.interval, "returns": x}
                | score.measure.as_json()
                for name, score, x in each
            ],
            "differences": [
                {"first": self.names[0], "second": name, "mean": x.mean, "interval": x.interval}
                for name, x in zip(self.names[1:], self.differences, strict=True)
            ],
            **({"matches": self.matches} if self.matches else {}),
        }

    def as_table(self) -> str:
        names, title = list(map(printable, self.names)), f"Mean {self.measure_name}"
        rows = [["", title, "95% interval", "The first's lead", "95% interval", ""]]
        for name, score, lead in zip(names, self.scores, [None, *self.differences], strict=True):
            rows.append(
                [name, *_cells(score), *([*_cells(lead), _verdict(lead)] if lead else [""] * 3)]
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        last = self.first_seed + self.returns.shape[1] - 1
        notes = [f"Each played one episode from each seed, {self.first_seed} to {last}."]
        if self.matches:
            notes = [printable(_MATCH.format(**match)) for match in self.matches]
            notes.append(
                f"Each pair played both sides of the openings of seeds {self.first_seed} to {last}."
            )
        notes += self._notes_on_measures(names)
        if any(abs(lead.mean) <= lead.margin > 0 for lead in self.differences):
            notes.append("Four times the --episodes halve an interval.")
        return "\n".join([*lines, *notes])

    def _notes_on_measures(self, names: list[str]) -> list[str]:
        notes, is_per_step = [], self.measures[0].is_per_step
        if is_per_step:
            notes += [f"Each was scored over {window_of(self.measures[0])}.", NO_END]
        episodes = self.returns.shape[1] * (2 * (len(names) - 1) if self.matches else 1)
        for name, measure in zip(names, self.measures, strict=True):
            if measure.are_identical:
                notes.append(f"Every episode of {name} was the same, so it has no interval.")
            if measure.cut and not is_per_step:
                notes.append(f"For {name}, {cut_of(episodes, measure)}.")
        return notes


def compare(
    names: Sequence[str], changes: Mapping[str, Any], episodes: int, seed: int, last: bool
) -> Comparison:
    seeds, contenders = range(seed, seed + episodes), _contenders(names, changes, last, seed)
    if contenders[0].task.spec.players:
        return _round_robin(list(names), contenders, seeds)
    first, horizon = contenders[0], _horizon(contenders, seed)
    horizon = horizon._replace(repeats=copies_repeat(first.player, first.task, seed, horizon))
    samples = [play(x.player, x.task, seeds, horizon) for x in contenders]
    if horizon.is_endless and (longest := max(x.horizon.longest for x in samples)):
        horizon = horizon._replace(longest=longest)
        samples = [play(x.player, x.task, seeds, horizon) for x in contenders]
    returns = np.array([sample.returns for sample in samples])
    return Comparison(list(names), seed, returns, [sample.measure for sample in samples])


def _horizon(contenders: list[Contender], seed: int) -> Horizon:
    """Whether episodes end, by what the runs have seen, or else by play that needs no network."""
    horizon, task = max(x.horizon for x in contenders), contenders[0].task
    if not needs_search(task.config, horizon):
        return horizon
    players = [x.player for x in contenders if not isinstance(x.player, PolicyPlayer)]
    for player in players or [RandomPlayer(task)]:
        if (horizon := play(player, task, [seed], Horizon()).horizon).longest:
            break
    return horizon


def _round_robin(names: list[str], contenders: list[Contender], seeds: range) -> Comparison:
    """A contender's return from a seed is its mean over all the others, and over both sides."""
    totals, cuts, matches = np.zeros((len(names), len(seeds))), np.zeros(len(names), int), []
    for i, j in itertools.combinations(range(len(names)), 2):
        first, second = contenders[i], contenders[j]
        pairs = list(play_both_sides(first.player, second.player, first.task, seeds))
        games = np.array([[game.earned for game in pair] for pair in pairs])
        totals[i] += games.mean(axis=1)
        totals[j] -= games.mean(axis=1)
        cuts[[i, j]] += sum(not game.has_ended for pair in pairs for game in pair)
        ends = {"wins": games > 0, "draws": games == 0, "losses": games < 0}
        counts = {name: int(x.sum()) for name, x in ends.items()}
        matches.append({"first": names[i], "second": names[j], **counts})
    cut_at = longest_game(contenders[0].task)
    measures = [Measure(cut=x, cut_at=cut_at if x else None) for x in cuts.tolist()]
    return Comparison(names, seeds.start, totals / (len(names) - 1), measures, matches)


def _contenders(
    names: Sequence[str], changes: Mapping[str, Any], last: bool, seed: int
) -> list[Contender]:
    """Rules and random play get the first run's environment."""
    runs = {name: _run(name, changes, last) for name in names if _is_run(name)}
    tasks = [run.task for run in runs.values()]
    if not (tasks or "env" in changes):
        raise InputError("No contender is a run, so there is no environment. Name one by --env.")
    task = tasks[0] if tasks else Task.of(new_config(None, changes))
    for name, run in runs.items():
        _require_same_score(name, run.task, task, seed)
    return [runs.get(name) or _without_run(name, task) for name in names]


def _require_same_score(name: str, task: Task, first: Task, seed: int) -> None:
    """Refuses a run that would be scored by another yardstick than the first."""
    theirs, ours = _scoring(task), _scoring(first)
    for setting in ours:
        if theirs[setting] == ours[setting]:
            continue
        if setting == "wrappers" and _pay_alike(task, first, seed):
            continue
        raise InputError(
            f"{name} has {shown_setting(setting, theirs[setting])}, but the first run "
            f"{shown_setting(setting, ours[setting])}. "
            f"Choose one for all by --{setting.replace('_', '-')}."
        )
    if task.source.is_jax != first.source.is_jax:
        raise InputError(
            f"Of {name} and the first run, only one has launch=compiled, under which env stands "
            "for gymnax's version. Choose one for all by --env, as module:callable."
        )


def _scoring(task: Task) -> dict[str, Any]:
    """The settings that change a score, with those that do nothing here made alike."""
    stored = stored_form(task.config)
    if task.config.seat is None:  # Contenders play each other.
        stored["opponent"] = None
    if not task.spec.mask_source:
        stored["action_mask"] = None
    return {name: stored[name] for name in SCORE_SETTINGS}


def _pay_alike(first: Task, second: Task, seed: int) -> bool:
    """Whether random play earns the same through both sets of wrappers.

    If it finds no reward, the two may differ only in wrappers of observations.
    """
    seeds = range(seed, seed + _EPISODES_TO_CHECK_WRAPPERS)
    brief = Horizon(longest=1, waited=1)  # No episode is then played past the usual cut.
    ours, theirs = (play(RandomPlayer(x), x, seeds, brief) for x in (first, second))
    if (ours.returns, ours.steps) != (theirs.returns, theirs.steps):
        return False
    return any(ours.returns) or _other_wrappers(first) == _other_wrappers(second)


def _other_wrappers(task: Task) -> list[type]:
    """The kinds of the environment and of its wrappers, less those of observations."""
    with contextlib.closing(task.source.make(0)) as env:
        layers = layers_of(env)
    return [type(x) for x in layers if not isinstance(x, gymnasium.ObservationWrapper)]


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
    return Contender(PolicyPlayer(policy, task), task, known_horizon(directory, changes))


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
