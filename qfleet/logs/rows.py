"""A table's rows as episodes: each one's steps, how it ended, and what was seen last."""

import dataclasses
import functools
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from qfleet.config.logs import ENDS, IS_TRAINED_ON, ONE_DECISION, REWARD_OFFSET, SHOWN
from qfleet.envs.cell_values import name_key
from qfleet.envs.spec import Observation, Spec
from qfleet.errors import InputError, notify
from qfleet.logs import ordering
from qfleet.logs.log import Log
from qfleet.logs.roles import Roles, listed, named
from qfleet.logs.tables import Table

NAMES_OF_ENDS = ("done", "dones", "is_done", "terminal", "terminals", "is_terminal", "timeout")
_ROUNDING = 0.02  # Standard deviations, by which next_x may differ from the next row's x.
_LATEST_FIRST_STEP = 100  # A column that starts later holds times.
_MOST_BROKEN = 0.1  # Of the rows. With more, the episodes that are whole would be the short ones.


@dataclasses.dataclass
class _Places:
    """An entry for each row of the log."""

    rows: np.ndarray  # Of the table.
    ids: np.ndarray
    rewards: np.ndarray
    is_step: np.ndarray  # Or else it only shows where the step before it led.
    ends: np.ndarray
    terminates: np.ndarray
    is_whole: np.ndarray  # No row is missing from its episode.
    is_added: np.ndarray  # It is read from the next_ columns of the step before it.

    def at(self, places: np.ndarray) -> "_Places":
        return _Places(**{name: x[places] for name, x in vars(self).items()})

    @property
    def starts(self) -> np.ndarray:
        return np.append(0, self.ends.nonzero()[0] + 1)


class Rows:
    """Arrays are sorted by episode and step. `order` gives the table's row for each place.

    `layout` is the `columns` setting, with `one_decision` beside its keys.
    """

    def __init__(self, source: Any, layout: Mapping[str, Any]) -> None:
        exact = [str(layout.get(role, role)) for role in ("episode", "step", "action")]
        as_text = {name_key(name) for name in (*exact, *listed(layout.get("episode", ())))}
        landmark = str(layout.get("reward", "reward"))
        self.table = table = Table(source, landmark, as_text, layout.get("decimal_mark"))
        self.roles = roles = Roles(table, layout)
        self.actions, self.others = roles.actions, roles.others
        if not len(table):
            raise InputError(f"{table.name} holds no episode: there is only a header.")
        self._places = places = self._find_episodes(layout)
        if (is_missing := np.isnan(places.rewards) & places.is_step).any():
            raise self._missing_reward(is_missing)
        places.rewards[~places.is_step] = 0
        if not roles.following or places.terminates.all():
            return
        if not (strays := self._stray_next_columns(places)):
            self._places = self._with_next_observations(places)
        elif SHOWN in layout:  # A saved policy has settled what it sees.
            roles.following.clear()
        else:
            raise self._not_next_observations(strays)

    @property
    def order(self) -> np.ndarray:
        return self._places.rows

    @property
    def is_step(self) -> np.ndarray:
        return self._places.is_step

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """Each episode's first place, and then the number of places."""
        return self._places.starts

    @property
    def terminated(self) -> np.ndarray:
        """For each episode."""
        return self._places.terminates[self._places.ends]

    def numbers(self, name: str) -> np.ndarray:
        values, is_added = self.table.numbers(name)[self.order], self._places.is_added
        if following := self.roles.following.get(name):
            values[is_added] = self.table.numbers(following)[self.order[is_added]]
        return values

    def text(self, name: str) -> tuple[np.ndarray, Any]:
        is_added = self._places.is_added
        if name in self.roles.following and is_added.any():
            now, following, labels = self._both_as_text(name)
            return np.where(is_added, following[self.order], now[self.order]), labels
        codes, labels = self.table.text(name)
        return codes[self.order], labels

    def fault(self, name: str, is_bad: np.ndarray, fault: str) -> InputError:
        if name in self.roles.following and self._places.is_added[is_bad].all():
            name = self.roles.following[name]
        return self.table.fault(name, self.order[is_bad].min(), fault)

    def warn_of_misspellings(self, name: str, codes: np.ndarray, labels: Sequence[str]) -> None:
        """They may be one value that was typed in two ways, or truly two."""
        first: dict[str, str] = {}
        for code, label in enumerate(labels):
            plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
            if (other := first.setdefault(plain, label)) != label:
                fault = self.fault(name, codes == code, f"counts as another value than {other!r}")
                notify(f"{fault} If they are one, spell them alike.")
                return

    def named(self, name: str, setting: str) -> str:
        return named(self.table, name, setting)

    def as_log(self, spec: Spec, observations: Observation, actions: np.ndarray) -> Log:
        """From arrays with an entry for each place."""
        places, chances, observed = self._places, self._probabilities(), self._observed(spec)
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
            return self.others
        shown, mask = {self.table.find(x.name) for x in spec.columns}, spec.mask_key.lower()
        return [
            name
            for name in self.table.names
            if name in shown or (spec.mask_source and name.lower().startswith(mask))
        ]

    def _probabilities(self) -> np.ndarray | None:
        """None unless every step has one."""
        if not (name := self.roles.probability):
            return None
        values = np.where(self.is_step, self.numbers(name), 1)
        if (is_bad := (values <= 0) | (values > 1 + 1e-6)).any():
            raise self.fault(name, is_bad, "is no probability of an action that was taken")
        return None if np.isnan(values).any() else values.astype(np.float32)

    def _find_episodes(self, layout: Mapping[str, Any]) -> _Places:
        table, roles = self.table, self.roles
        is_one_decision = bool(layout.get(ONE_DECISION))
        shows_ends = roles.names_episodes or roles.terminated or roles.truncated or roles.following
        if not (shows_ends or is_one_decision):
            raise InputError(
                f"{table.name} needs a column episode, terminated or truncated, to tell episodes "
                "apart. If it has another name, say so, as in --columns episode=customer or "
                "terminated=done. If each row is an episode of its own, add --one-decision."
            )
        sort = ordering.as_they_come if is_one_decision else ordering.by_episode
        rows, is_last, ids = sort(table, roles)
        terminates, truncates = (
            table.flags(name)[rows] if name and not is_one_decision else np.zeros(len(rows), bool)
            for name in (roles.terminated, roles.truncated)
        )
        ends = is_last | terminates | truncates
        if not (is_one_decision or roles.following or layout.get(IS_TRAINED_ON)):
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
        if offset := int(layout.get(REWARD_OFFSET, 0)):
            places = _with_rewards_moved(places, offset)
        elif np.isnan(places.rewards).any() and not is_one_decision:
            self._find_last_observations(places, is_last)
        # Where no step is seen to lead anywhere, none does.
        has_single_rows = places.ends.all() and not (roles.following or ENDS in layout)
        if is_one_decision or has_single_rows:
            places.ends[:] = places.terminates[:] = True
        elif layout.get(ENDS) == "terminated":
            places.terminates = places.ends.copy()
        return places

    def _find_last_observations(self, places: _Places, is_last: np.ndarray) -> None:
        """A last row with neither action nor reward shows where the step before it led."""
        has_action = self.table.text(self.actions[0])[0][places.rows] >= 0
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
                f"{fault} If a reward stands in the row after its action, add reward_offset=1 to "
                "--columns."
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
        breaks, by_chance = self._differs(
            before, np.stack([after, np.roll(after, len(after) // 2)]), list(self.roles.following)
        )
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
            places.ends[:], places.is_whole[:] = True, False
        is_open = places.ends & places.is_step & ~places.terminates & self._shows_next(places.rows)
        places = places.at(np.repeat(np.arange(len(is_open)), 1 + is_open))
        added = is_open.nonzero()[0] + np.arange(is_open.sum()) + 1
        places.is_added[added], places.is_step[added], places.rewards[added] = True, False, 0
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
        for name in self.others:
            if name.lower() in NAMES_OF_ENDS and name not in self.roles.known:
                raise shows_an_end(self.table.name, name)

    def _not_next_observations(self, names: list[str]) -> InputError:
        following = ",".join(self.roles.following[name] for name in names)
        return InputError(
            f"In {self.table.name}, {following} is often not the next step's {','.join(names)}. If "
            f"it was known before the action, add known={following} to --columns, or else "
            f"ignore={following}. If it is the next observation and rows are missing, add step=row "
            f"and ignore={self.roles.step}."
        )

    def _lacks_next(self, name: str) -> InputError:
        base, following = next(iter(self.roles.following.items()))
        return InputError(
            f"In {self.table.name}, {following} is often not the next row's {base}, so the rows do "
            f"not follow on, and each needs its whole next observation. Add a column next_{name}, "
            f"or add ignore={name} to --columns. If {following} is no next observation, add "
            f"ignore={following} or known={following}."
        )


def shows_an_end(where: str, name: str) -> InputError:
    return InputError(
        f"{where}: the column {name} shows that an episode ends, which is not known before the "
        f"action. Say what it is by --columns terminated={name}, truncated={name} or ignore={name}."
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
