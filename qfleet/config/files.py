"""Config files: reads TOML as people save it, and writes a run's settings in full."""

import io
import re
import sys
from pathlib import Path
from typing import Any

import tomli_w

from qfleet.agents.registry import checked_settings
from qfleet.config.declare import DEEPEST_NEST
from qfleet.config.settings import Config
from qfleet.config.stored import stored_form
from qfleet.errors import InputError
from qfleet.system.text import open_text
from qfleet.version import FORMAT_VERSION, check_format_version

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_LARGEST_FILE = 64 * 2**20


def read_config(path: Path, agent: Any = None) -> dict[str, Any]:
    """The checked settings of a TOML file. An error names the line.

    `agent` is one that was chosen elsewhere, whose own settings the file may hold.
    """
    text = _read_text(path)
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise InputError(f"{path} is nested more than {DEEPEST_NEST} deep.") from None
    except ValueError as error:  # A number of thousands of digits.
        raise InputError(f"{path} cannot be read: {error}.") from None
    if "format_version" in table and "one_decision" not in table:
        table = _upgraded(table)
    check_format_version(table.pop("format_version", FORMAT_VERSION), path)
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        try:
            if name in values:
                raise InputError(f"{name} is set twice. Remove one.")
            values |= checked_settings({name: value}, table.get("agent"), agent)
        except InputError as error:
            raise InputError(f"{path}, line {_line_of(key, text)}: {error}") from None
    return values


def config_text(config: Config) -> str:
    table = {name: "none" if x is None else x for name, x in stored_form(config).items()}
    return tomli_w.dumps({"format_version": FORMAT_VERSION} | table)


def parse_value(text: str) -> Any:
    """A value typed on the command line: TOML, or Python's True, False and None, or else text."""
    if text in ("True", "False", "None"):
        return {"True": True, "False": False, "None": None}[text]
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except ValueError:
        return text
    except RecursionError:
        raise InputError(f"A value is nested more than {DEEPEST_NEST} deep.") from None


def _upgraded(table: dict[str, Any]) -> dict[str, Any]:
    """A run's config from before there was a `one_decision`, as today's settings would say it."""
    upgraded = {"cooperative": True} | table  # Any team was trained for the mean of its rewards.
    if table.get("eval_max_steps") == 10_000:  # That was the default, and no choice of the user's.
        upgraded["eval_max_steps"] = "none"
    return upgraded


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if len(data) > _LARGEST_FILE:
        raise InputError(f"{path} is over {_LARGEST_FILE >> 20} MB, so it is no config file.")
    try:
        return open_text(lambda: io.BytesIO(data), path).read()
    except UnicodeError:
        raise InputError(f"{path} is not in one encoding. Save it as UTF-8.") from None


def _line_of(key: str, text: str) -> int:
    found = re.search(rf"""^[ \t\[]*["']?{re.escape(key)}["']?[ \t]*[=.\]]""", text, re.MULTILINE)
    return text.count("\n", 0, found.start()) + 1 if found else 1
