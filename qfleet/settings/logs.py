"""The settings of a run that learns from a log."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from qfleet.errors import InputError, unknown_name
from qfleet.settings.declare import Settings, setting

ROLES = ("episode", "step", "action", "reward", "terminated", "truncated", "action_probability")
IGNORE = "ignore"


@dataclasses.dataclass(frozen=True, kw_only=True)
class LogSettings(Settings):
    """Learning from a log"""

    data: str | Iterable[Any] | None = setting(
        None,
        "A log to learn from, with no acting: a CSV or Parquet file, a folder of them, a recording "
        "or a Minari dataset's id. steps then counts updates, and an env only judges the policy.",
    )
    columns: dict[str, Any] = setting(
        {},
        "A table's own names, as in episode=customer reward=profit. ignore=a,b leaves columns out.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for role in self.columns.keys() - {*ROLES, IGNORE}:
            raise unknown_name("key in columns", str(role), [*ROLES, IGNORE])
        for role, names in self.columns.items():
            several = names if role == IGNORE and isinstance(names, list | tuple) else [names]
            if not all(isinstance(name, str | int) for name in several):
                raise InputError(f"In columns, {role} must be a column's name, not {names!r}.")
