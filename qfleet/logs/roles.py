"""What each column of a table is for, by its name or by the `columns` setting."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from qfleet.config.logs import IGNORE, IS_BORROWED, KNOWN, SHOWN
from qfleet.envs.adapting import numbered
from qfleet.errors import InputError, unknown_name
from qfleet.logs.tables import Table

FILE, ROW = "file", "row"  # In `columns`, these stand for a row's file and for its place there.
_NEXT = re.compile(r"^next[ _./]?|[ _./]next(?=$|[ _./\[])")


class Roles:
    """Each name is as the table spells it."""

    def __init__(self, table: Table, layout: Mapping[str, Any]) -> None:
        self._table, self._layout = table, layout
        self.actions = self._actions()
        self.reward = self._single("reward") or self._missing("reward", "reward")
        self.terminated, self.truncated = self._single("terminated"), self._single("truncated")
        self.probability = self._single("action_probability")
        self.is_in_order = self._is_word(layout.get("step"), ROW)
        self.step = None if self.is_in_order else self._single("step")
        names = listed(layout.get("episode", ()), table) or ["episode"]
        self.is_named_by_file = any(self._is_word(name, FILE) for name in names)
        self.episode = [
            column
            for name in names
            if not self._is_word(name, FILE) and (column := self._find("episode", name))
        ]
        self.ignored, self.known = self._several(IGNORE), self._several(KNOWN)
        self.known += filter(None, map(table.find, layout.get(SHOWN, ())))
        singles = self.reward, self.terminated, self.truncated, self.probability, self.step
        self.in_a_role = {*self.episode, *self.actions, *filter(None, singles)}
        taken = {*self.in_a_role, *self.ignored}
        free = [name for name in table.names if name not in taken]
        bases = {name: base for name in free if (base := self._base_of(name))}
        self.of_next_step = list(bases)
        self.others = [name for name in free if name not in bases]
        # For a column such as x, the one that holds its next value, such as next_x.
        self.following = {
            base: name
            for name, base in bases.items()
            if base in self.others and not table.is_date(base)
        }

    @property
    def names_episodes(self) -> bool:
        return bool(self.episode) or self.is_named_by_file

    def _actions(self) -> list[str]:
        name = str(self._layout.get("action", "action"))
        if whole := self._table.find(name):
            return [whole]
        return numbered(self._table.names, name) or [self._missing("action", name)]

    def _single(self, role: str) -> str | None:
        return self._find(role, str(self._layout.get(role, role)))

    def _several(self, key: str) -> list[str]:
        names = listed(self._layout.get(key, ()), self._table)
        if self._layout.get(IS_BORROWED):
            names = [name for name in names if self._table.find(name)]
        return [named(self._table, name, "columns") for name in names]

    def _find(self, role: str, name: str) -> str | None:
        column = self._table.find(name)
        if column is None and role in self._layout:
            self._missing(role, name)
        return column

    def _missing(self, role: str, name: str) -> str:
        table = self._table
        raise InputError(
            f"{table.name} has no header with a column {name!r}. Its columns are "
            f"{', '.join(table.names[:30])}. Name the one for {role} by --columns {role}=NAME."
        )

    def _is_word(self, name: Any, word: str) -> bool:
        """A column of that name comes first."""
        return name == word and not self._table.find(word)

    def _base_of(self, name: str) -> str | None:
        """The column whose next value this one holds."""
        base = _NEXT.sub("", name.lower(), count=1)
        if base == name.lower() or name in self.known:
            return None
        return self._lower_names.get(base)

    @functools.cached_property
    def _lower_names(self) -> dict[str, str]:
        return {name.lower(): name for name in self._table.names}


def listed(names: Any, table: Table | None = None) -> list[str]:
    """The names in a list or between commas. A column's own name may hold a comma."""
    if not isinstance(names, list | tuple):
        names = [names] if table is not None and table.find(str(names)) else str(names).split(",")
    return [str(name).strip() for name in names]


def named(table: Table, name: str, setting: str) -> str:
    if not (found := table.find(name)):
        raise unknown_name(f"column of {table.name} in {setting}:", name, table.names)
    return found
