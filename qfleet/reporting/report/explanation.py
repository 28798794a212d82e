"""What a policy does: which inputs it heeds, what it chooses, and where it leaves the rule.

All of it is read off decisions that really came up, so nothing is said of states that never do.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qfleet.actors.carry import Arrays
from qfleet.actors.scores import shown
from qfleet.envs.arrays import MASK
from qfleet.envs.spec import Field, Spec
from qfleet.reporting.report.decisions import DecisionSample

_MOST_ELEMENTS = 256  # A larger field is one input.
_MOST_CELLS, _CELLS = (
    30,
    14,
)  # Along an axis: a cell for each value up to the first, or else so many.
_MOST_DEPARTURES = 8


class Feature(NamedTuple):
    """One input as a user would name it: an element of a field, a column of a list, or a field."""

    name: str
    field: Field
    place: int | None

    def shuffled(self, frames: Arrays, random: np.random.Generator) -> Arrays:
        """The frames, with this input taken from other decisions or rows."""
        x = frames[self.field.name].copy()
        if self.place is None:
            x = random.permutation(x)
        elif self.field.row:
            is_row = x[..., 0] > 0
            x[is_row, self.place] = random.permutation(x[is_row, self.place])
        else:
            elements = x.reshape(len(x), -1, self.field.size)
            elements[..., self.place] = random.permutation(elements[..., self.place])
        return frames | {self.field.name: x}

    def values(self, frames: Arrays) -> np.ndarray:
        """In the environment's units: [decisions, rows], where what is no list has one row."""
        x = frames[self.field.name][:, -1]
        if self.field.row:
            return x[..., self.place]
        assert self.place is not None
        offset = self.field.offset[self.place] if self.field.offset else 0
        return x.reshape(len(x), -1)[:, self.place, None].astype(float) + offset

    @property
    def labels(self) -> tuple[str, ...]:
        """The texts that its values stand for, if it is a log's column of such."""
        return self.field.columns[self.place or 0].labels if self.field.columns else ()


class Axis(NamedTuple):
    """An input, cut into cells."""

    name: str
    ticks: list[str]
    cells: np.ndarray  # That of each decision or row. -1 for an empty value.


class ChoiceMap(NamedTuple):
    """What each player chooses over two inputs: [y, x], with NaN where no decision came up.

    A cell has the commonest action's index or, for candidates, the share of its rows picked.
    """

    x: Axis
    y: Axis
    grids: dict[str, np.ndarray]
    action_names: dict[int, str]  # Empty for candidates.


class Departure(NamedTuple):
    """One way in which the policy leaves the rule."""

    of_rule: str
    of_policy: str
    share: float  # Of all decisions.
    gain: float  # Each time, by the policy's own values.


class Explanation(NamedTuple):
    """All that a report says of a policy's choices."""

    decisions: int
    importance: list[tuple[str, float]]  # The share of choices that change without each input.
    choice_map: ChoiceMap | None
    departure_share: float | None  # None without a rule.
    departures: list[Departure]


def explain(sample: DecisionSample) -> Explanation:
    """An input's importance is by permutation (Breiman, 2001)."""
    choice, random = sample.choose(sample.frames), np.random.default_rng(0)
    actions, importance = choice.scores.argmax(axis=-1), []
    for feature in _features(sample.spec):
        others = sample.choose(feature.shuffled(sample.frames, random)).scores.argmax(axis=-1)
        importance.append((feature, float(_differs(others, actions).mean())))
    importance.sort(key=lambda pair: -pair[1])
    share, departures, choice_map = None, [], None
    if sample.of_rule is not None:
        share = float(_differs(actions, sample.of_rule).mean())
    if actions.ndim == 1:  # Teams and branches have no one action to draw or to name.
        choice_map = _choice_map(sample, actions, [feature for feature, _ in importance])
        if sample.of_rule is not None:
            departures = _departures(sample, actions, choice.values / sample.reward_scale)
    named = [(feature.name, weight) for feature, weight in importance]
    return Explanation(len(actions), named, choice_map, share, departures)


def action_name(spec: Spec, index: int) -> str:
    action = spec.actions.decode(np.array(index))
    parts = (x if isinstance(x, str) else shown(x) for x in np.ravel(action).tolist())
    return ", ".join(parts)


def _differs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first != second).reshape(len(first), -1).any(axis=1)


def _features(spec: Spec) -> Iterator[Feature]:
    for field in spec.fields:
        if field.row:
            names = [x for part in field.row for x in _element_names(part, field)]
            ends = 2 if field.role == "edges" else 0  # Which nodes an edge joins is no input.
            yield from (Feature(x, field, i + 1) for i, x in enumerate(names[: len(names) - ends]))
        elif field.columns:
            yield from (Feature(x.name, field, i) for i, x in enumerate(field.columns))
        elif field.is_image or field.size > _MOST_ELEMENTS:
            yield Feature(_name(field.path), field, None)
        else:
            names = [x for member in field.members or [field] for x in _element_names(member)]
            yield from (Feature(x, field, i) for i, x in enumerate(names))


def _element_names(field: Field, of_list: Field | None = None) -> list[str]:
    name = _name((*(of_list.path if of_list else ()), *field.path))
    if of_list and not field.path:
        name = f"{name} column"
    if field.size == 1:
        return [name]
    return [f"{name}[{', '.join(map(str, index))}]" for index in np.ndindex(field.shape)]


def _name(path: tuple[str | int, ...]) -> str:
    if not path or isinstance(path[0], int):
        path = ("observation", *path)
    return "/".join(map(str, path))


def _choice_map(
    sample: DecisionSample, actions: np.ndarray, ranked: list[Feature]
) -> ChoiceMap | None:
    spec, frames = sample.spec, sample.frames
    drawable = [
        feature
        for feature in ranked
        if feature.place is not None
        and (not feature.field.row or feature.field.name == spec.candidates)
    ]
    if not drawable:
        return None
    is_shown = frames[MASK][:, -1] if spec.candidates else np.ones((len(actions), 1), bool)
    axes = [_axis(feature, frames, is_shown) for feature in drawable[:2]]
    x, y = [*axes, Axis("", [""], np.zeros(is_shown.sum(), int))][:2]
    players = {"Policy": actions} | ({} if sample.of_rule is None else {"Rule": sample.of_rule})
    grids = {}
    for player, chosen in players.items():
        if spec.candidates:
            chosen = (chosen[:, None] == np.arange(is_shown.shape[1]))[is_shown]
        grids[player] = grid = np.full((len(y.ticks), len(x.ticks)), np.nan)
        for row, column in np.ndindex(grid.shape):
            there = chosen[(y.cells == row) & (x.cells == column)]
            if len(there):
                grid[row, column] = there.mean() if spec.candidates else np.bincount(there).argmax()
    cells = np.array(list(grids.values()))
    used = [] if spec.candidates else np.unique(cells[~np.isnan(cells)]).tolist()
    return ChoiceMap(x, y, grids, {int(index): action_name(spec, int(index)) for index in used})


def _axis(feature: Feature, frames: Arrays, is_shown: np.ndarray) -> Axis:
    values = np.broadcast_to(feature.values(frames), is_shown.shape)[is_shown]
    is_known = ~np.isnan(values)
    levels = np.unique(values[is_known])
    if len(levels) <= _MOST_CELLS or feature.labels:
        ticks = [feature.labels[int(x)] if feature.labels else shown(x) for x in levels.tolist()]
        return Axis(feature.name, ticks, np.where(is_known, np.searchsorted(levels, values), -1))
    low, high = np.quantile(values[is_known], [0.005, 0.995])
    edges = np.linspace(low, high, _CELLS + 1) if high > low else levels[[0, -1]]
    ticks = [shown((start + end) / 2) for start, end in itertools.pairwise(edges.tolist())]
    return Axis(feature.name, ticks, np.where(is_known, np.searchsorted(edges[1:-1], values), -1))


def _departures(sample: DecisionSample, actions: np.ndarray, values: np.ndarray) -> list[Departure]:
    """The commonest, first. Among candidates they are all of one kind."""
    assert sample.of_rule is not None
    gains = collections.defaultdict(list)
    for row in np.flatnonzero(actions != sample.of_rule):
        pair = int(sample.of_rule[row]), int(actions[row])
        names = "one option", "another"
        if not sample.spec.candidates:
            names = action_name(sample.spec, pair[0]), action_name(sample.spec, pair[1])
        gains[names].append(values[row, pair[1]] - values[row, pair[0]])
    found = [
        Departure(*x, len(each) / len(actions), float(np.mean(each))) for x, each in gains.items()
    ]
    return sorted(found, key=lambda departure: -departure.share)[:_MOST_DEPARTURES]
