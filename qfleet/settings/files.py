"""Config files: reads TOML as people save it, and writes a run's settings in full."""

import codecs
import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from qfleet.errors import InputError
from qfleet.settings.config import Config
from qfleet.settings.declare import checked, declarations
from qfleet.settings.references import name_of

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1
# Stands for an object that was passed in Python and that a file cannot hold or name.
GIVEN_IN_PYTHON = "<given in Python>"


def check_format_version(version: Any, path: Path) -> None:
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


def config_text(config: Config) -> str:
    """Every setting but `run_dir`, so that training from the file starts a new run."""
    table: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for name in declarations(Config):
        value = getattr(config, name)
        if callable(value):
            value = name_of(value) or (None if name == "on_metrics" else GIVEN_IN_PYTHON)
        table[name] = "none" if value is None else value
    table["env_kwargs"] = {key: _storable(value) for key, value in config.env_kwargs.items()}
    del table["run_dir"]
    return tomli_w.dumps(table)


def restored_keywords(env_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """An environment's keywords as it should get them: TOML has no None, so text stands in."""
    for key, value in env_kwargs.items():
        if isinstance(value, str) and value == GIVEN_IN_PYTHON:
            raise InputError(
                f"env_kwargs[{key!r}] was a Python object that a config file cannot hold. "
                "Pass env_kwargs again."
            )
    return {
        key: None if isinstance(value, str) and value == "<None>" else value
        for key, value in env_kwargs.items()
    }


def parse_value(text: str) -> Any:
    """A value typed on the command line: TOML, or Python's True, False and None, or else text."""
    if text in ("True", "False", "None"):
        return {"True": True, "False": False, "None": None}[text]
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _storable(value: Any) -> Any:
    if value is None:
        return "<None>"
    try:
        json.dumps(value)  # Refuses dates and the like, which would come back as other types.
        tomli_w.dumps({"value": value})
    except (TypeError, ValueError):
        return GIVEN_IN_PYTHON
    return value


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
