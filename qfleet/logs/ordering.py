"""Groups a table's rows by the episode that they name, and puts them in the order of time.

Rows that no column sorts are taken as they stand, unless something shows that they are not in
order.
"""

import itertools
import re
import zlib
from typing import NamedTuple

import numpy as np

from qfleet.errors import InputError
from qfleet.logs.cell_values import words_of
from qfleet.logs.log import UnsureOrder
from qfleet.logs.log_table import LogTable
from qfleet.logs.table_layout import FILE, ROW, Roles, add_to_columns, spell_columns, spell_entry

_TIME = "ts|time|timestamp|date|day|week|month|year|period|trial|round|turn|visit|step|seq|sequence"
_NAME_OF_A_CLOCK = re.compile(
    rf"(t|{_TIME}) ?(no|nr|num|number|index|idx|id|step|stamp|time)?|.+ (at|ts|date|timestamp)"
)
# A name that only holds such a word, as lead_time does, may be that of any amount.
_WORD_OF_A_CLOCK = re.compile(rf"\b({_TIME}|datetime|hour|minute|quarter|cycle|tick|epoch)\b")
_WORD_OF_A_COUNTDOWN = re.compile(r"\b(left|remaining|rem|to|until|till|before|budget|countdown)\b")
_MOST_BACKWARDS = 1 / 3  # A number such as the week's does fall, when it starts again.
# A column that may be any amount counts as running backwards only with this much evidence.
_FEWEST_FALLS = 10
_FALLS_PER_RISE = 3


class Ordering(NamedTuple):
    """A table's rows in the order of a log. A place is an index in that order."""

    rows: np.ndarray  # The table's row for each place.
    is_last: np.ndarray  # For each place: the next has another name, or is in another file.
    ids: np.ndarray  # For each place, a checksum of its episode's name.


def as_they_come(table: LogTable, roles: Roles) -> Ordering:
    """The table's own order, for rows that are each an episode."""
    names, ids = _episode_numbers(table, roles)
    return Ordering(np.arange(len(table)), _is_last(names), ids)


def by_episode(table: LogTable, roles: Roles) -> Ordering:
    """The rows sorted by episode, and by step if columns name both."""
    names, ids = _episode_numbers(table, roles)
    if not (roles.names_episodes and roles.step):
        rows = np.argsort(names, kind="stable")
        return Ordering(rows, _is_last(names[rows]), ids[rows])
    steps = _ranks(table.order(roles.step))
    if _restart_in_each_file(table, roles, names, steps):
        names = _paired(_file_numbers(table), names)
    keys = names * (steps.max() + 1) + steps
    rows = np.argsort(keys)
    repeats = np.flatnonzero(np.diff(keys[rows]) == 0)
    if len(repeats):
        first, second = sorted(rows[repeats[0] :][:2])
        raise InputError(
            f"{table.place(second)}, repeats a step of its episode: it has the same "
            f"{' and '.join([*roles.episode, roles.step])} as {table.place(first)}. If it takes "
            f"more to name an episode, say so, as in {spell_columns(episode='subject,block')}."
        )
    return Ordering(rows, _is_last(names[rows]), ids[rows])


def require_sure_order(table: LogTable, roles: Roles, rows: np.ndarray, ends: np.ndarray) -> None:
    """Refuses `rows` that no step has sorted, if they may not follow each other in time."""
    if roles.is_in_order or (roles.names_episodes and roles.step) or ends.all():
        return
    if not _has_clock_in_order(table, roles, rows, ends):
        _require_one_file_each(table, roles, rows, ends)


def _episode_numbers(table: LogTable, roles: Roles) -> tuple[np.ndarray, np.ndarray]:
    """A number for each row's episode, or else for its file, and a checksum of the name."""
    ids = np.zeros(len(table), np.uint32)
    names = _file_numbers(table) if roles.is_named_by_file or not roles.episode else None
    for column in roles.episode:
        codes, labels = table.text(column)
        if (codes < 0).any():
            raise table.fault(column, int(codes.argmin()), "names no episode")
        names = codes.astype(np.int64) if names is None else _paired(names, codes)
        checksums = np.fromiter((zlib.crc32(x.encode()) for x in labels.to_pylist()), np.uint32)
        ids = ids * np.uint32(31) + checksums[codes]
    assert names is not None
    return names, ids


def _file_numbers(table: LogTable) -> np.ndarray:
    return np.repeat(np.arange(len(table.part_starts) - 1), np.diff(table.part_starts))


def _paired(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A number for each pair of numbers, which sorts as the pairs do."""
    return np.unique(first * (int(second.max()) + 1) + second, return_inverse=True)[1]


def _is_last(names: np.ndarray) -> np.ndarray:
    return np.append(names[1:] != names[:-1], True)


def _ranks(steps: np.ndarray) -> np.ndarray:
    """Small whole numbers that sort as the steps do."""
    span = float(steps.max()) - float(steps.min())
    if steps.dtype.kind == "f" or span * len(steps) > 2**62:
        steps = np.unique(steps, return_inverse=True)[1]
    return (steps - steps.min()).astype(np.int64)


def _restart_in_each_file(
    table: LogTable, roles: Roles, names: np.ndarray, steps: np.ndarray
) -> bool:
    """Whether a name stands for another episode in each file that has it."""
    if len(table.part_starts) <= 2 or roles.is_named_by_file:
        return False
    files, any_file = _file_numbers(table), np.zeros(names.max() + 1, np.int64)
    any_file[names] = files
    shared = np.unique(names[any_file[names] != files])
    if not len(shared):
        return False
    rows = np.lexsort((steps, names))
    earlier, later = rows[:-1], rows[1:]
    collides = (names[earlier] == names[later]) & (steps[earlier] == steps[later])
    collides &= files[earlier] != files[later]
    if collides[names[rows].searchsorted(shared)].mean() < 0.5:  # At their first steps.
        return _each_file_starts_again(table, names, steps)
    # Files that overlap hold the same rows twice, and those are not two episodes.
    rewards, actions = table.numbers(roles.reward), table.text(roles.actions[0])[0]
    earlier, later = earlier[collides], later[collides]
    differs = (abs(rewards[earlier] - rewards[later]) > 0) | (actions[earlier] != actions[later])
    return bool(differs.mean() > 0.05)


def _each_file_starts_again(table: LogTable, names: np.ndarray, steps: np.ndarray) -> bool:
    """Whether in each file the episodes come one after the other, from the same first name."""
    firsts, episodes = set(), 0
    for start, end in itertools.pairwise(table.part_starts):
        times, places = np.unique(steps[start:end], return_index=True)
        in_time = names[start:end][places]
        count = len(np.unique(in_time))
        if len(times) < end - start or np.count_nonzero(np.diff(in_time)) > max(count - 1, 0):
            return False
        firsts.update(in_time[:1].tolist())
        episodes += count
    files = len(table.part_starts) - 1
    has_several_to_a_file = episodes >= 2 * files
    have_several_rows = len(table) >= 2 * episodes
    return len(firsts) == 1 and has_several_to_a_file and have_several_rows


def _has_clock_in_order(table: LogTable, roles: Roles, rows: np.ndarray, ends: np.ndarray) -> bool:
    """Whether a column that looks like the time shows the rows to be in order.

    Refuses the rows if such columns show that they are not.
    """
    places = (~ends).nonzero()[0]
    is_in_order, faults = False, []
    candidates = [roles.step] if roles.step else [*roles.others, *roles.ignored]
    for name in candidates:
        words, is_date = words_of(name), table.is_date(name)
        is_clock = is_date or name == roles.step or _NAME_OF_A_CLOCK.fullmatch(words)
        may_be_clock = _WORD_OF_A_CLOCK.search(words) and not _WORD_OF_A_COUNTDOWN.search(words)
        if not (is_clock or may_be_clock):
            continue
        readings = [x[rows[places + 1]] - x[rows[places]] for x in table.possible_times(name)]
        if not readings:
            continue
        changes = min(readings, key=_disorder)
        rises, falls = int(np.sum(changes > 0)), int(np.sum(changes < 0))
        if not falls:
            is_in_order |= bool(is_clock and rises)
            continue
        is_backwards = falls > _FALLS_PER_RISE * rises
        fault = _out_of_order(table, roles, name, rows[places[changes < 0] + 1].min(), is_backwards)
        if is_date and not rises:
            raise fault
        if is_clock:
            is_fault = (is_date and roles.names_episodes) or falls > _MOST_BACKWARDS * len(places)
        else:
            is_fault = is_backwards and falls >= _FEWEST_FALLS
        if is_fault:
            faults.append(fault)
    if faults and not is_in_order:
        raise faults[0]
    return is_in_order


def _disorder(changes: np.ndarray) -> tuple[int, int]:
    """A key by which the reading of a date is chosen: the steadiest, and then forwards."""
    rises, falls = int(np.sum(changes > 0)), int(np.sum(changes < 0))
    return min(rises, falls), falls


def _out_of_order(
    table: LogTable, roles: Roles, name: str, row: int, is_backwards: bool
) -> InputError:
    """The error for a clock that goes back, with the likelier remedy first.

    A date that goes both ways is often not the step's own.
    """
    if roles.names_episodes:
        remedy = add_to_columns(step=name)
    else:
        remedy = add_to_columns(step=name, episode="NAME")
    sort = f"If {name} is the time of each step, {remedy}, and the rows will be sorted."
    keep = f"If the rows are oldest first as they stand, {add_to_columns(step=ROW)}."
    remedies = f"{sort} {keep}" if is_backwards else f"{keep} {sort}"
    return UnsureOrder(
        f"{table.place(row)}: {name} goes back in time within an episode. {remedies}"
    )


def _require_one_file_each(
    table: LogTable, roles: Roles, rows: np.ndarray, ends: np.ndarray
) -> None:
    """Refuses unsorted episodes whose names come again in another file.

    An episode may still run over from the end of a file, or have one row in each of several.
    """
    files = _file_numbers(table)[rows]
    crosses = (files[1:] != files[:-1]) & ~ends[:-1]
    jumps = crosses & (np.diff(rows) != 1)
    if jumps.any() and crosses.sum() < (~ends).sum():
        place, episode = int(jumps.argmax()), ",".join(roles.episode)
        raise UnsureOrder(
            f"{table.place(rows[place + 1])}, has the same {episode} as {table.place(rows[place])}"
            ". If episodes are numbered afresh in each file, "
            f"{add_to_columns(episode=f'{FILE},{episode}')}. If they go on from file to file, name "
            f"the column of time by {spell_entry('step', 'NAME')}, or add "
            f"{spell_entry('step', ROW)} to keep the files' order."
        )
