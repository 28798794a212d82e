"""The settings of a run that learns from a log."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from qfleet.config.declare import Settings, setting
from qfleet.errors import InputError, unknown_name

ROLES = ("episode", "step", "action", "reward", "terminated", "truncated", "action_probability")
IGNORE, KNOWN = "ignore", "known"
ENDS, REWARD_OFFSET, ONE_DECISION = "ends", "reward_offset", "one_decision"
IS_BORROWED = "is_borrowed"  # In a layout: it is another table's, whose columns this one may lack.
SHOWN = "shown"  # In a layout: the columns of the saved policy for which the table is read.
IS_TRAINED_ON = "is_trained_on"  # In a layout: a run has trained on the rows as they stand.
_LISTS = ("episode", IGNORE, KNOWN)
_CHOICES = {
    ENDS: ("terminated", "truncated"),
    REWARD_OFFSET: ("-1", "0", "1"),
    "decimal_mark": ("point", "comma"),
}
_KEYS = (*ROLES, IGNORE, KNOWN, *_CHOICES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LogSettings(Settings):
    """Learning from a log"""

    data: str | Iterable[Any] | None = setting(
        None,
        "A log to learn from, with no acting: a CSV, Excel, JSON Lines or Parquet file, a folder "
        "of them, a recording or a Minari dataset's id. steps then counts updates, and an env only "
        "judges the policy.",
    )
    columns: dict[str, Any] = setting(
        {},
        "A table's own names, as in episode=subject,block reward=profit. ignore=a,b leaves columns "
        "out, and known=a,b says that they were known before the action.",
    )
    one_decision: bool = setting(False, "Each row of a table is an episode of its own.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, value in self.columns.items():
            if key not in _KEYS:
                raise unknown_name("key in columns", str(key), _KEYS)
            if key in _CHOICES and str(value) not in _CHOICES[key]:
                choices = " or ".join(_CHOICES[key])
                raise InputError(f"In columns, {key} must be {choices}, not {value!r}.")
            names = value if key in _LISTS and isinstance(value, list | tuple) else [value]
            if not all(isinstance(name, str | int) for name in names):
                raise InputError(f"In columns, {key} must be a column's name, not {value!r}.")
        if self.one_decision and self.columns.get(ENDS) == "truncated":
            raise InputError("With one_decision, nothing follows a row. Leave out ends=truncated.")

    @property
    def table_layout(self) -> dict[str, Any]:
        """All that the user has said of how a table's rows and columns make episodes."""
        return self.columns | {ONE_DECISION: self.one_decision}
