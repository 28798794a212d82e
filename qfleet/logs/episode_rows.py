"""A table's rows as episodes: each one's steps, how it ended, and what was seen last."""

import dataclasses
import functools
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from qfleet.envs.spec import Observation, Spec
from qfleet.errors import InputError, notify, spell_setting
from qfleet.logs import ordering
from qfleet.logs.column_values import TextColumn
from qfleet.logs.log import Log
from qfleet.logs.log_table import LogTable
from qfleet.logs.table_layout import (
    ROW,
    Roles,
    TableLayout,
    add_to_columns,
    spell_columns,
    spell_entry,
)

NAMES_OF_ENDS = ("done", "dones", "is_done", "terminal", "terminals", "is_terminal", "timeout")
_ROUNDING = 0.02  # Standard deviations, by which next_x may differ from the next row's x.
_LATEST_FIRST_STEP = 100  # A column that starts later holds times.
_MOST_BROKEN = 0.1  # Of the rows. With more, the episodes that are whole would be the short ones.


@dataclasses.dataclass
class _Places:
    """What is known of each row of the log, which is called a place to tell it from a table's."""

    rows: np.ndarray  # Of the table.
    ids: np.ndarray  # A checksum of its episode's name.
    rewards: np.ndarray
    is_step: np.ndarray  # Or else it only shows where the step before it led.
    ends: np.ndarray  # It is the last of its episode.
    terminates: np.ndarray
    is_whole: np.ndarray  # No row is missing from its episode.
    is_added: np.ndarray  # It is read from the next_ columns of the step before it.

    def at(self, places: np.ndarray) -> "_Places":
        return _Places(**{name: x[places] for name, x in vars(self).items()})

    @property
    def starts(self) -> np.ndarray:
        return np.append(0, self.ends.nonzero()[0] + 1)


class EpisodeRows:
    """A table's columns in the order of a log: by episode, and then by step.

    Every array has an entry for each place in that order. Where a cut-off episode's last
    observation stands in next_ columns, it is a place of its own.
    """

    def __init__(
        self, table: LogTable, roles: Roles, layout: TableLayout, trusts_order: bool = False
    ) -> None:
        """With `trusts_order`, rows that no column sorts are taken as they stand, unquestioned."""
        self.table = table
        self.roles = roles
        if not len(table):
            raise InputError(f"{table.name} holds no episode: there is only a header.")
        self._places = places = self._find_episodes(layout, trusts_order)
        is_missing = np.isnan(places.rewards) & places.is_step
        if is_missing.any():
            raise self._missing_reward(is_missing)
        places.rewards[~places.is_step] = 0
        if not roles.following or places.terminates.all():
            return
        strays = self._stray_next_columns(places)
        if not strays:
            self._places = self._with_next_observations(places)
        elif roles.is_for_policy:  # It has settled what it sees, so the next_ columns go unread.
            roles.following.clear()
        else:
            raise self._not_next_observations(strays)

    @property
    def order(self) -> np.ndarray:
        """The table's row for each place."""
        return self._places.rows

    @property
    def is_step(self) -> np.ndarray:
        return self._places.is_step

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """Each episode's first place, and then the number of places."""
        return self._places.starts

    def numbers(self, name: str) -> np.ndarray:
        values, is_added = self.table.numbers(name)[self.order], self._places.is_added
        if following := self.roles.following.get(name):
            values[is_added] = self.table.numbers(following)[self.order[is_added]]
        return values

    def text(self, name: str) -> TextColumn:
        is_added = self._places.is_added
        if name in self.roles.following and is_added.any():
            now, following, labels = self._both_as_text(name)
            codes = np.where(is_added, following[self.order], now[self.order])
            return TextColumn(codes, labels)
        codes, labels = self.table.text(name)
        return TextColumn(codes[self.order], labels)

    def fault(self, name: str, is_bad: np.ndarray, fault: str) -> InputError:
        """The error for the first cell of the table that `is_bad` marks."""
        if name in self.roles.following and self._places.is_added[is_bad].all():
            name = self.roles.following[name]
        return self.table.fault(name, self.order[is_bad].min(), fault)

    def warn_of_misspellings(self, name: str, codes: np.ndarray, labels: Sequence[str]) -> None:
        """Names two labels that may be one value typed in two ways, such as Call and call."""
        first: dict[str, str] = {}
        for code, label in enumerate(labels):
            plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
            other = first.setdefault(plain, label)
            if other != label:
                fault = self.fault(name, codes == code, f"counts as another value than {other!r}")
                notify(f"{fault} If they are one, spell them alike.")
                return

    def as_log(self, spec: Spec, observations: Observation, actions: np.ndarray) -> Log:
        """The log of these episodes, given the observation and the action at each place."""
        places = self._places
        chances = self._probabilities()
        observed = self._observed(spec)
        lacking = [name for name in observed if name not in self.roles.following]
        if lacking and places.is_added.any():  # A part of the next observation is of no use.
            if not places.is_whole.any():
                raise self._lacks_next(lacking[0])
            is_kept = ~places.is_added
            places = dataclasses.replace(places, ends=places.ends | np.roll(places.is_added, -1))
            places, actions = places.at(is_kept), actions[is_kept]
            observations = {name: x[is_kept] for name, x in observations.items()}
            chances = None if chances is None else chances[is_kept]
        used = {*self.roles.in_a_role, *observed, *map(self.roles.following.get, observed)}
        ends = places.ends
        log = Log(
            spec,
            observations,
            actions,
            places.rewards,
            places.starts,
            terminated=places.terminates[ends],
            has_last_observation=~places.is_step[ends],
            ids=places.ids[ends] if self.roles.episode else np.arange(ends.sum(), dtype=np.uint32),
            is_whole=places.is_whole[ends],
            probabilities=chances,
            unused_columns=tuple(name for name in self.table.names if name not in used),
        )
        return log if log.steps.all() else log.only(log.steps.nonzero()[0])

    def _observed(self, spec: Spec) -> list[str]:
        """The columns that a policy with this spec is shown."""
        if not spec.columns:
            return self.roles.others
        shown, mask = {self.table.find(x.name) for x in spec.columns}, spec.mask_key.lower()
        return [
            name
            for name in self.table.names
            if name in shown or (spec.mask_source and name.lower().startswith(mask))
        ]

    def _probabilities(self) -> np.ndarray | None:
        """The logger's chance of each action, or None unless every step has one."""
        name = self.roles.probability
        if not name:
            return None
        values = np.where(self.is_step, self.numbers(name), 1)
        is_bad = (values <= 0) | (values > 1 + 1e-6)
        if is_bad.any():
            raise self.fault(name, is_bad, "is no probability of an action that was taken")
        return None if np.isnan(values).any() else values.astype(np.float32)

    def _find_episodes(self, layout: TableLayout, trusts_order: bool) -> _Places:
        """Sorts the rows, and marks each episode's end by its name, its flags and the layout."""
        table, roles = self.table, self.roles
        shows_ends = roles.names_episodes or roles.terminated or roles.truncated or roles.following
        if not (shows_ends or layout.one_decision):
            raise InputError(
                f"{table.name} needs a column episode, terminated or truncated, to tell episodes "
                f"apart. If it has another name, say so, as in {spell_columns(episode='customer')} "
                f"or {spell_entry('terminated', 'done')}. If each row is an episode of its own, "
                f"add {spell_setting('one_decision', True)}."
            )
        if layout.one_decision:
            rows, is_last, ids = ordering.as_they_come(table, roles)
            terminates = np.zeros(len(rows), bool)
            ends = is_last.copy()
        else:
            rows, is_last, ids = ordering.by_episode(table, roles)
            terminates = self._flags(roles.terminated, rows)
            ends = is_last | terminates | self._flags(roles.truncated, rows)
            if not (roles.following or trusts_order):
                ordering.require_sure_order(table, roles, rows, ends)
        places = _Places(
            rows,
            ids,
            table.numbers(roles.reward)[rows],
            is_step=np.ones(len(rows), bool),
            ends=ends,
            terminates=terminates,
            is_whole=np.ones(len(rows), bool),
            is_added=np.zeros(len(rows), bool),
        )
        if layout.reward_offset:
            places = _with_rewards_moved(places, layout.reward_offset)
        elif np.isnan(places.rewards).any() and not layout.one_decision:
            self._find_last_observations(places, is_last)
        # Where no step is seen to lead anywhere, none does.
        has_single_rows = places.ends.all() and not roles.following and layout.ends is None
        if layout.one_decision or has_single_rows:
            places.ends[:] = True
            places.terminates[:] = True
        elif layout.ends == "terminated":
            places.terminates = places.ends.copy()
        return places

    def _flags(self, name: str | None, rows: np.ndarray) -> np.ndarray:
        """A column of flags at these rows, or all false if the table has no such column."""
        return self.table.flags(name)[rows] if name else np.zeros(len(rows), bool)

    def _find_last_observations(self, places: _Places, is_last: np.ndarray) -> None:
        """Marks each last row with neither action nor reward as no step, but where one led.

        Such a row also takes over the flags of the step before it.
        """
        has_action = self.table.text(self.roles.actions[0])[0][places.rows] >= 0
        follows_flag = np.append(False, (places.ends & ~is_last)[:-1])
        places.is_step = ~np.isnan(places.rewards) | has_action | ~(places.ends | follows_flag)
        takes_flag = (follows_flag & ~places.is_step).nonzero()[0]
        for flags in (places.ends, places.terminates):
            flags[takes_flag] |= flags[takes_flag - 1]
            flags[takes_flag - 1] = False

    def _missing_reward(self, is_missing: np.ndarray) -> InputError:
        fault = self.fault(self.roles.reward, is_missing, "is not a number")
        is_first = np.roll(self._places.ends, 1)
        if is_first.sum() > 1 and np.array_equal(is_missing, is_first):
            return InputError(
                f"{fault} If a reward stands in the row after its action, "
                f"{add_to_columns(reward_offset=1)}."
            )
        return fault

    def _stray_next_columns(self, places: _Places) -> list[str]:
        """The columns whose next_ column is often not their next value, though the step is next."""
        roles = self.roles
        if not (roles.names_episodes and roles.step):
            return []
        goes_on = (~places.ends).nonzero()[0]
        before, after = places.rows[goes_on], places.rows[goes_on + 1]
        steps = self.table.order(roles.step)
        if 0 <= steps.min() < _LATEST_FIRST_STEP:  # It counts steps, so it shows missing rows.
            is_next = steps[after] - steps[before] <= 1
            before, after = before[is_next], after[is_next]
        most = _MOST_BROKEN * len(before)
        return [x for x in roles.following if self._differs(before, after, [x]).sum() > most]

    def _with_next_observations(self, places: _Places) -> _Places:
        """Ends an episode where the next row does not follow on, and shows where each one led."""
        goes_on = (~places.ends).nonzero()[0]
        before, after = places.rows[goes_on], places.rows[goes_on + 1]
        unrelated = np.roll(after, len(after) // 2)  # They show how often rows differ by chance.
        both = np.stack([after, unrelated])
        breaks, by_chance = self._differs(before, both, list(self.roles.following))
        # Only where nothing else marks a cut-off does a break stand for one.
        if self.roles.names_episodes or self.roles.truncated:
            episodes = places.ends.cumsum() - places.ends
            places.is_whole = ~np.isin(episodes, episodes[goes_on[breaks]])
            is_loose = places.is_whole.mean() < 1 - _MOST_BROKEN
        else:
            is_loose = breaks.sum() > by_chance.sum() / 2
        places.ends[goes_on[breaks]] = True
        if is_loose:  # Any rows that seem to follow on do so by chance.
            self._require_ends_named()
            places.ends[:] = True
            places.is_whole[:] = False
        # Each cut-off episode gains a place, for the observation in its last row's next_ columns.
        is_open = places.ends & places.is_step & ~places.terminates & self._shows_next(places.rows)
        places = places.at(np.repeat(np.arange(len(is_open)), 1 + is_open))
        added = is_open.nonzero()[0] + np.arange(is_open.sum()) + 1
        places.is_added[added] = True
        places.is_step[added] = False
        places.rewards[added] = 0
        places.ends[added - 1] = False
        return places

    def _differs(self, before: np.ndarray, after: np.ndarray, names: list[str]) -> np.ndarray:
        """Whether the next_ columns of the rows `before` differ from the rows `after`."""
        differs = np.zeros(after.shape, bool)
        for name in names:
            if self.table.is_numeric(name):
                now, then = self.table.numbers(name), self.table.numbers(self.roles.following[name])
                known = now[~np.isnan(now)]
                tolerance = _ROUNDING * known.std() if len(known) else 0
                differs |= abs(then[before] - now[after]) > tolerance
            else:
                now, then, _ = self._both_as_text(name)
                differs |= (then[before] != now[after]) & (then[before] >= 0)
        return differs

    def _shows_next(self, rows: np.ndarray) -> np.ndarray:
        """Whether each of these rows has any next_ column filled."""
        is_filled = np.zeros(len(self.table), bool)
        for name, following in self.roles.following.items():
            if self.table.is_numeric(name):
                is_filled |= ~np.isnan(self.table.numbers(following))
            else:
                is_filled |= self.table.text(following)[0] >= 0
        return is_filled[rows]

    def _both_as_text(self, name: str) -> tuple[np.ndarray, np.ndarray, pa.Array]:
        """The codes of a column and of its next_ column, among the labels of both."""
        both = self.table.text(name), self.table.text(self.roles.following[name])
        labels = pc.unique(pa.concat_arrays([own for _, own in both])).sort()
        now, following = (
            np.append(pc.index_in(own, labels).to_numpy(), -1)[codes] for codes, own in both
        )
        return now, following, labels

    def _require_ends_named(self) -> None:
        for name in self.roles.others:
            if name.lower() in NAMES_OF_ENDS and name not in self.roles.known:
                raise shows_an_end(self.table.name, name)

    def _not_next_observations(self, names: list[str]) -> InputError:
        following = ",".join(self.roles.following[name] for name in names)
        return InputError(
            f"In {self.table.name}, {following} is often not the next step's {','.join(names)}. If "
            f"it was known before the action, {add_to_columns(known=following)}, or else "
            f"{spell_entry('ignore', following)}. If it is the next observation and rows are "
            f"missing, {add_to_columns(step=ROW, ignore=str(self.roles.step))}."
        )

    def _lacks_next(self, name: str) -> InputError:
        base, following = next(iter(self.roles.following.items()))
        return InputError(
            f"In {self.table.name}, {following} is often not the next row's {base}, so the rows do "
            f"not follow on, and each needs its whole next observation. Add a column next_{name}, "
            f"or {add_to_columns(ignore=name)}. If {following} is no next observation, add "
            f"{spell_entry('ignore', following)} or {spell_entry('known', following)}."
        )


def shows_an_end(where: str, name: str) -> InputError:
    """The error for a column such as done, which must not be taken for an observation."""
    return InputError(
        f"{where}: the column {name} shows that an episode ends, which is not known before the "
        f"action. Say what it is by {spell_columns(terminated=name)}, "
        f"{spell_entry('truncated', name)} or {spell_entry('ignore', name)}."
    )


def _with_rewards_moved(places: _Places, offset: int) -> _Places:
    """Puts each reward beside the action that stands `offset` rows before it.

    That leaves one row of each episode with no reward.
    """
    places.rewards = np.roll(places.rewards, -offset)
    if offset > 0:
        places.is_step = ~places.ends
    else:
        places = places.at(~np.roll(places.ends, 1))
    if not places.is_step.any():
        raise InputError(
            "Each episode has one row, so no reward is a row away. Drop reward_offset."
        )
    return places
