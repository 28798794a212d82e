"""Plays runs, rules and random play on the same seeds, and compares them episode by episode."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, Literal, NamedTuple

import gymnasium
import numpy as np
from rich.cells import cell_len

from qfleet.actors.measuring import measured, watched_entries
from qfleet.actors.scores import Score, needs_search, shown, shown_with_interval
from qfleet.config.layers import new_config
from qfleet.config.settings import SCORE_SETTINGS
from qfleet.config.stored import shown_setting, stored_form
from qfleet.envs.introspection import layers_of
from qfleet.errors import InputError, by_caller, display_name, printable, spell_setting
from qfleet.messages import Horizon, Measure
from qfleet.policy.evaluation import GivenRun, holds_an_object, known_horizon
from qfleet.policy.loading import Policy
from qfleet.policy.players import (
    Player,
    PolicyPlayer,
    RandomPlayer,
    RulePlayer,
    copies_repeat,
    longest_game,
    play,
    play_both_sides,
)
from qfleet.reporting.wording import NO_END, cut_of, limit_words, window_of, with_unit
from qfleet.runs.task import Task
from qfleet.runs.task_identity import run_id_of

RANDOM: Final = "random"
_EPISODES_TO_CHECK_WRAPPERS = 5
_MATCH = "{first} against {second}: {wins} won, {draws} drawn and {losses} lost."

# A contender as the caller gave it: a run, random play or a rule.
Entrant = GivenRun | Literal["random"] | Callable[..., Any]


class Contender(NamedTuple):
    """A player, with the task in which it plays."""

    player: Player
    task: Task
    horizon: Horizon = Horizon()  # What its run has seen.


@dataclasses.dataclass
class Comparison:
    """The returns of several contenders from the same seeds, and what they show."""

    names: list[str]
    first_seed: int
    returns: np.ndarray  # [contenders, episodes]
    measures: list[Measure]
    matches: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # In a game of turns.
    watched: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # Each one's entries.

    @property
    def scores(self) -> list[Score]:
        return list(map(Score.of, self.returns.tolist(), self.measures))

    @property
    def measure_name(self) -> str:
        """The kind of score. One contender's cut episodes make them all partial returns."""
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
        contenders = []
        for name, score, returns in zip(self.names, self.scores, self.returns, strict=True):
            entry = {"name": name, "mean_return": score.mean, "interval": score.interval}
            contenders.append({**entry, "returns": returns.tolist(), **score.measure.as_json()})
        for contender, entries in zip(contenders, self.watched, strict=False):
            contender |= entries
        differences = [
            {"first": self.names[0], "second": name, "mean": lead.mean, "interval": lead.interval}
            for name, lead in zip(self.names[1:], self.differences, strict=True)
        ]
        entries = {
            "episodes": self.returns.shape[1],
            "first_seed": self.first_seed,
            "contenders": contenders,
            "differences": differences,
        }
        if self.matches:
            entries["matches"] = self.matches
        return entries

    def as_text(self) -> str:
        tables, notes = self.tables_and_notes()
        lines = ["\n".join(_aligned(rows)) for rows in tables]
        return "\n".join(["\n\n".join(lines), *notes])

    def tables_and_notes(self) -> tuple[list[list[list[str]]], list[str]]:
        """The first row of each table is its heading."""
        names, scores = [printable(name) for name in self.names], self.scores
        title = f"Mean {self.measure_name}"
        rows = [
            ["", title, "95% interval", "The first's lead", "95% interval", ""],
            [names[0], *_cells(scores[0]), "", "", ""],
        ]
        for name, score, lead in zip(names[1:], scores[1:], self.differences, strict=True):
            rows.append([name, *_cells(score), *_cells(lead), _verdict(lead)])
        seeds = f"{self.first_seed} to {self.first_seed + self.returns.shape[1] - 1}"
        if self.matches:
            notes = [printable(_MATCH.format(**match)) for match in self.matches]
            notes.append(f"Each pair played both sides of the openings of seeds {seeds}.")
        else:
            notes = [f"Each played one episode from each seed, {seeds}."]
        notes += self._notes_on_measures(names)
        if any(lead.margin > 0 and abs(lead.mean) <= lead.margin for lead in self.differences):
            episodes = by_caller(command="--episodes", python="episodes")
            notes.append(f"Four times the {episodes} halve an interval.")
        return [rows, *self._tables_of_measures(names)], notes

    def _tables_of_measures(self, names: list[str]) -> list[list[list[str]]]:
        if not any(self.watched):
            return []
        rows = watched_rows(self.watched, self.measures[0])
        return [[["", *names], *rows]]

    def _notes_on_measures(self, names: list[str]) -> list[str]:
        notes, is_per_step = [], self.measures[0].is_per_step
        if is_per_step:
            notes += [f"Each was scored over {window_of(self.measures[0])}.", NO_END]
        episodes = self.returns.shape[1]
        if self.matches:  # From each seed, both sides against each of the others.
            episodes *= 2 * (len(names) - 1)
        for name, measure in zip(names, self.measures, strict=True):
            if measure.are_identical:
                notes.append(f"Every episode of {name} was the same, so it has no interval.")
            if measure.cut and not is_per_step:
                notes.append(f"For {name}, {cut_of(episodes, measure)}.")
        return notes


def watched_rows(players: Sequence[Mapping[str, Any]], measure: Measure) -> list[list[str]]:
    """A row for each measure and limit, with a cell from each player's JSON."""
    rows = []
    for name in players[0].get("measures", ()):
        entries = [player["measures"][name] for player in players]
        cells = ["" if x["mean"] is None else shown_with_interval(**x) for x in entries]
        rows.append([printable(with_unit(name, measure)), *cells])
    for name in players[0].get("limits", ()):
        rows.append([printable(name), *(limit_words(x["limits"][name]) for x in players)])
    return rows


def run_comparison(
    names: list[str], entrants: Sequence[Entrant], changes: Mapping[str, Any], seeds: range
) -> Comparison:
    """Has each entrant play one episode from each seed. `changes` replace the runs' settings."""
    seed = seeds.start
    contenders = _contenders(names, entrants, changes, seed)
    if len({x.task.config.watched for x in contenders}) > 1:  # All get what any of them has.
        changes = {**_all_watched(contenders), **changes}
        contenders = _contenders(names, entrants, changes, seed)
    if contenders[0].task.spec.players:
        return _round_robin(names, contenders, seeds)
    first, horizon = contenders[0], _horizon(contenders, seed)
    horizon = horizon._replace(repeats=copies_repeat(first.player, first.task, seed, horizon))
    samples = [play(x.player, x.task, seeds, horizon) for x in contenders]
    longest = max(sample.horizon.longest for sample in samples)
    if horizon.is_endless and longest:  # Episodes do end after all, so all are scored by return.
        horizon = horizon._replace(longest=longest)
        samples = [play(x.player, x.task, seeds, horizon) for x in contenders]
    returns = np.array([sample.returns for sample in samples])
    watched = first.task.config.watched
    entries = [watched_entries(watched, measured(watched, x.amounts, x.measure)) for x in samples]
    return Comparison(names, seed, returns, [x.measure for x in samples], watched=entries)


def _all_watched(contenders: list[Contender]) -> dict[str, tuple[str, ...]]:
    return {
        name: tuple(
            dict.fromkeys(x for each in contenders for x in getattr(each.task.config, name))
        )
        for name in ("measures", "limits")
    }


def _horizon(contenders: list[Contender], seed: int) -> Horizon:
    """Whether episodes end, by what the runs have seen, or else by play that needs no network."""
    horizon, task = max(x.horizon for x in contenders), contenders[0].task
    if not needs_search(task.config, horizon):
        return horizon
    players = [x.player for x in contenders if not isinstance(x.player, PolicyPlayer)]
    for player in players or [RandomPlayer(task)]:
        horizon = play(player, task, [seed], Horizon()).horizon
        if horizon.longest:
            break
    return horizon


def _round_robin(names: list[str], contenders: list[Contender], seeds: range) -> Comparison:
    """Has every pair play each other, in a game of turns.

    A contender's return from a seed is its mean over all the others, and over both sides.
    """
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
    names: list[str], entrants: Sequence[Entrant], changes: Mapping[str, Any], seed: int
) -> list[Contender]:
    """Makes a player of each entrant. Those with no task of their own get the first run's."""
    runs: dict[int, Contender] = {}
    for place, entrant in enumerate(entrants):
        if isinstance(entrant, GivenRun) and not entrant.is_lone_policy:
            runs[place] = _run(names[place], entrant, changes)
    if runs:
        task = runs[min(runs)].task
    elif "env" in changes:
        task = Task.of(new_config(None, changes))
        task.check_measures()
    else:
        raise InputError(
            "No contender is a run, so there is no environment. "
            f"Name one by {spell_setting('env')}."
        )
    for place, run in runs.items():
        _require_same_score(names[place], run.task, task, seed)
    return [
        runs.get(place) or Contender(_player(names[place], entrant, task), task)
        for place, entrant in enumerate(entrants)
    ]


def _run(name: str, run: GivenRun, changes: Mapping[str, Any]) -> Contender:
    seeds = run.directory.seeds()
    if seeds:
        raise InputError(f"{name} holds several runs. Name them, as in {seeds[0].path}.")
    if not run.directory.config.exists():
        rule = by_caller(command="a rule as module:callable", python="a rule")
        raise InputError(f"{name} is not a run directory, {RANDOM} or {rule}.")
    saved, task = run.policy_and_task(changes)
    policy = Policy(saved, task.config.torso, task.config.agent, run.discount)
    return Contender(PolicyPlayer(policy, task), task, known_horizon(run.directory, changes))


def _player(name: str, entrant: Entrant, task: Task) -> Player:
    if isinstance(entrant, GivenRun):
        saved, code = entrant.read_policy(), entrant.objects
        if (candidates := saved.settings["candidates"]) != task.config.candidates:
            task = Task.of(dataclasses.replace(task.config, candidates=candidates))
        saved = saved.adapted_to(task.spec)
        policy = Policy(saved, code.get("torso"), code.get("agent"), entrant.discount)
        return PolicyPlayer(policy, task)
    if callable(entrant):
        return RulePlayer(name, entrant, task)
    return RandomPlayer(task)


def _require_same_score(name: str, task: Task, first: Task, seed: int) -> None:
    """Refuses a run that would be scored by another yardstick than the first."""
    theirs, ours = _scoring(task), _scoring(first)
    for setting in ours:
        is_same = theirs[setting] == ours[setting]
        if is_same and holds_an_object(ours[setting]):  # All objects are stored as one mark.
            is_same = _have_like_objects(setting, task, first)
        if is_same:
            continue
        if setting == "wrappers" and _pay_alike(task, first, seed):
            continue
        their_text, our_text = _shown(setting, task), _shown(setting, first)
        difference = f"{their_text}, but the first run {our_text}"
        if their_text == our_text:  # Two lambdas, two classes of one name, or hidden values.
            difference = f"{their_text}, and so has the first run, but they are not the same"
        raise InputError(
            f"{name} has {difference}. Choose one for all by {spell_setting(setting)}."
        )
    if task.source.is_jax != first.source.is_jax:
        env = by_caller(command="--env, as module:callable", python="env=, as a function")
        raise InputError(
            f"Of {name} and the first run, only one has launch=compiled, under which env stands "
            f"for gymnax's version. Choose one for all by {env}."
        )


def _scoring(task: Task) -> dict[str, Any]:
    """The settings that change a score, as stored, with those that do nothing here made alike."""
    stored = stored_form(task.config)
    if task.config.seat is None:  # Contenders play each other.
        stored["opponent"] = None
    if not task.spec.mask_source:
        stored["action_mask"] = None
    return {name: stored[name] for name in SCORE_SETTINGS}


def _have_like_objects(setting: str, task: Task, first: Task) -> bool:
    """Whether the Python objects in a setting have the same code and values, as a resume judges.

    So a lambda that was typed twice, or a class whose cell was run again, is still the same.
    """
    swapped = dataclasses.replace(first.config, **{setting: getattr(task.config, setting)})
    return run_id_of("", swapped) == run_id_of("", first.config)


def _shown(setting: str, task: Task) -> str:
    value = getattr(task.config, setting)
    if setting == "wrappers":
        return f"wrappers=[{', '.join(map(display_name, value))}]"
    if callable(value):
        return f"{setting}={display_name(value)}"
    return shown_setting(setting, stored_form(task.config)[setting])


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


def _aligned(rows: list[list[str]]) -> list[str]:
    """Lines in which the cells line up in a terminal, where some characters are twice as wide."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell + " " * (widths[i] - cell_len(cell)) for i, cell in enumerate(row)]
        lines.append("  ".join(cells).rstrip())
    return lines


def _cells(score: Score) -> list[str]:
    return [shown(score.mean), " to ".join(map(shown, score.interval or ()))]


def _verdict(lead: Score) -> str:
    if abs(lead.mean) <= lead.margin:
        return "no clear difference"
    return "the first is better" if lead.mean > 0 else "the first is worse"
