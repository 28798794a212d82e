"""Config files: reads TOML as people save it, and writes a run's settings in full."""

import codecs
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from qfleet.errors import InputError
from qfleet.settings.config import Config
from qfleet.settings.declare import checked, declarations
from qfleet.settings.references import GIVEN_IN_PYTHON, name_of

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1


def check_format_version(version: Any, path: Path | str) -> None:
    if str(version) != str(FORMAT_VERSION):
        raise InputError(
            f"{path} has format version {version}, but this qfleet reads version "
            f"{FORMAT_VERSION}. Upgrade qfleet."
        )


def read_config(path: Path) -> dict[str, Any]:
    """The checked settings of a TOML file. An error names the line."""
    text = _read_text(path)
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    check_format_version(table.pop("format_version", FORMAT_VERSION), path)
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        try:
            if name in values:
                raise InputError(f"{name} is set twice. Remove one.")
            values |= checked(Config, {name: value})
        except InputError as error:
            raise InputError(f"{path}, line {_line_of(key, text)}: {error}") from None
    return values


def stored_form(config: Config) -> dict[str, Any]:
    """Every setting but `run_dir`, so that training from the file starts a new run."""
    table = {name: getattr(config, name) for name in declarations(Config) if name != "run_dir"}
    for name, value in table.items():
        if callable(value):
            table[name] = name_of(value) or (None if name == "on_metrics" else GIVEN_IN_PYTHON)
    if not isinstance(config.demonstrations, str | None):
        table["demonstrations"] = GIVEN_IN_PYTHON
    return table | {"env_kwargs": _encoded(config.env_kwargs)}


def config_text(config: Config) -> str:
    table = {name: "none" if x is None else x for name, x in stored_form(config).items()}
    return tomli_w.dumps({"format_version": FORMAT_VERSION} | table)


def restored_keywords(env_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """An environment's keywords as it should get them."""
    return {key: _decoded(value, key) for key, value in env_kwargs.items()}


def parse_value(text: str) -> Any:
    """A value typed on the command line: TOML, or Python's True, False and None, or else text."""
    if text in ("True", "False", "None"):
        return {"True": True, "False": False, "None": None}[text]
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _encoded(value: Any) -> Any:
    """TOML has no None and no tuples, so marks stand in for them."""
    if value is None:
        return "<None>"
    if type(value) in (list, tuple):
        items = [_encoded(item) for item in value]
        return items if isinstance(value, list) else {"<tuple>": items}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {key: _encoded(item) for key, item in value.items()}
    return value if type(value) in (bool, int, float, str) else GIVEN_IN_PYTHON


def _decoded(value: Any, key: str) -> Any:
    if type(value) is list:
        return [_decoded(item, key) for item in value]
    if type(value) is dict:
        table = {name: _decoded(item, key) for name, item in value.items()}
        return tuple(table["<tuple>"]) if list(table) == ["<tuple>"] else table
    if isinstance(value, str) and value == GIVEN_IN_PYTHON:
        raise InputError(
            f"env_kwargs[{key!r}] held a Python object that a config file cannot. Pass it again."
        )
    return None if isinstance(value, str) and value == "<None>" else value


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}.") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _line_of(key: str, text: str) -> int:
    found = re.search(rf"""^[ \t\[]*["']?{re.escape(key)}["']?[ \t]*[=.\]]""", text, re.MULTILINE)
    return text.count("\n", 0, found.start()) + 1 if found else 1
