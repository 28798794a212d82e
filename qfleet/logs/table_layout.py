"""What each column of a table is for: as the user has said, or else by its name."""

import dataclasses
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from qfleet.envs.table_observations import numbered
from qfleet.errors import InputError, by_caller, spell_setting, unknown_name

if TYPE_CHECKING:
    from qfleet.config.settings import Config
    from qfleet.logs.log_table import LogTable

FILE, ROW = "file", "row"  # In `columns`, these stand for a row's file and for its place there.
_NEXT = re.compile(r"^next[ _./]?|[ _./]next(?=$|[ _./\[])")


@dataclasses.dataclass(frozen=True)
class TableLayout:
    """All that the user has said of how a table's rows and columns make episodes."""

    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    one_decision: bool = False

    @classmethod
    def of(cls, config: "Config") -> "TableLayout":
        return cls(config.columns, config.one_decision)

    def name_for(self, role: str) -> str:
        """The name of the column in a role, which by default is the role's own."""
        return str(self.columns.get(role, role))

    @property
    def names_to_keep_as_text(self) -> list[str]:
        """The columns whose cells are names, which a float could round."""
        names = [self.name_for(role) for role in ("episode", "step", "action")]
        return names + _listed(self.columns.get("episode", ()))

    @property
    def ends(self) -> str | None:
        return self.columns.get("ends")

    @property
    def reward_offset(self) -> int:
        return int(self.columns.get("reward_offset", 0))

    @property
    def decimal_mark(self) -> str | None:
        return self.columns.get("decimal_mark")


class Roles:
    """The columns of one table by their roles, each named as the table spells it.

    `policy_columns` are those of the saved policy for which the table is read, if any. With
    `allows_missing_columns`, the table may lack those that the layout ignores or calls known, as
    it may when the layout was given for another table.
    """

    def __init__(
        self,
        table: "LogTable",
        layout: TableLayout,
        policy_columns: Sequence[str] | None = None,
        allows_missing_columns: bool = False,
    ) -> None:
        self._table = table
        self._layout = layout
        self.is_for_policy = policy_columns is not None

        self.actions = self._action_columns()
        self.reward = self._single("reward") or self._refuse_missing("reward", "reward")
        self.terminated = self._single("terminated")
        self.truncated = self._single("truncated")
        self.probability = self._single("action_probability")
        self.is_in_order = self._is_word(layout.name_for("step"), ROW)
        self.step = None if self.is_in_order else self._single("step")

        self.episode: list[str] = []
        self.is_named_by_file = False
        for name in _listed(layout.columns.get("episode", ()), table) or ["episode"]:
            if self._is_word(name, FILE):
                self.is_named_by_file = True
            elif column := self._find("episode", name):
                self.episode.append(column)

        self.ignored = self._several("ignore", allows_missing_columns)
        self.known = self._several("known", allows_missing_columns)
        for name in policy_columns or ():
            if column := table.find(name):
                self.known.append(column)

        singles = self.reward, self.terminated, self.truncated, self.probability, self.step
        self.in_a_role = {*self.episode, *self.actions, *filter(None, singles)}
        taken = {*self.in_a_role, *self.ignored}
        free = [name for name in table.names if name not in taken]
        bases = self._bases_of_next_columns(free)
        self.of_next_step = list(bases)
        self.others = [name for name in free if name not in bases]  # The observation, and masks.
        # For a column such as x, the one that holds its next value, such as next_x.
        self.following = {
            base: name
            for name, base in bases.items()
            if base in self.others and not table.is_date(base)
        }

    @property
    def names_episodes(self) -> bool:
        return bool(self.episode) or self.is_named_by_file

    def _action_columns(self) -> list[str]:
        name = self._layout.name_for("action")
        if whole := self._table.find(name):
            return [whole]
        return numbered(self._table.names, name) or self._refuse_missing("action", name)

    def _single(self, role: str) -> str | None:
        return self._find(role, self._layout.name_for(role))

    def _several(self, key: str, allows_missing: bool) -> list[str]:
        names = _listed(self._layout.columns.get(key, ()), self._table)
        if allows_missing:
            names = [name for name in names if self._table.find(name)]
        return [required_column(self._table, name, "columns") for name in names]

    def _find(self, role: str, name: str) -> str | None:
        """The column of that name. The table may lack it only if the user did not name it."""
        column = self._table.find(name)
        if column is None and role in self._layout.columns:
            self._refuse_missing(role, name)
        return column

    def _refuse_missing(self, role: str, name: str) -> NoReturn:
        table = self._table
        raise InputError(
            f"{table.name} has no header with a column {name!r}. Its columns are "
            f"{', '.join(table.names[:30])}. Name the one for {role} by "
            f"{spell_columns(**{role: 'NAME'})}."
        )

    def _is_word(self, name: str, word: str) -> bool:
        """Whether a name is `FILE` or `ROW`. A column that is called so comes first."""
        return name == word and not self._table.find(word)

    def _bases_of_next_columns(self, names: Sequence[str]) -> dict[str, str]:
        """For each name such as next_x, the column whose next value it holds."""
        by_lower_case = {name.lower(): name for name in self._table.names}
        bases = {}
        for name in names:
            base = _NEXT.sub("", name.lower(), count=1)
            if base != name.lower() and base in by_lower_case and name not in self.known:
                bases[name] = by_lower_case[base]
        return bases


def required_column(table: "LogTable", name: str, setting: str) -> str:
    """The column that a setting names, as the table spells it."""
    found = table.find(name)
    if not found:
        raise unknown_name(f"column of {table.name} in {setting}:", name, table.names)
    return found


def _listed(names: Any, table: "LogTable | None" = None) -> list[str]:
    """The names in a list or between commas. A column's own name may hold a comma."""
    if isinstance(names, list | tuple):
        return [str(name).strip() for name in names]
    if table is not None and table.find(str(names)):
        return [str(names).strip()]
    return [name.strip() for name in str(names).split(",")]


def spell_columns(**entries: str | int) -> str:
    """The setting with these entries, for a message: `--columns a=b` or `columns={"a": "b"}`."""
    return spell_setting("columns", entries)


def spell_entry(key: str, value: str | int) -> str:
    """One entry of `columns`, for a message: `ends=terminated` or `{"ends": "terminated"}`."""
    return by_caller(
        command=shlex.quote(f"{key}={value}"),
        python=json.dumps({key: value}, ensure_ascii=False),
    )


def add_to_columns(**entries: str | int) -> str:
    """The remedy of most refusals of a table: "add ends=terminated to --columns"."""
    spelled = " and ".join(spell_entry(key, value) for key, value in entries.items())
    return f"add {spelled} to {by_caller(command='--columns', python='columns')}"
