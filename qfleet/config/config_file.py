"""Config files: reads TOML as people save it, and writes a run's settings with their origins."""

import io
import re
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from qfleet.agents.registry import checked_settings
from qfleet.config import migrate
from qfleet.config.declare import DEEPEST_NEST, asks_for_rule
from qfleet.config.settings import GENERAL, Config
from qfleet.config.stored import stored_form, with_secrets_hidden
from qfleet.errors import InputError, printable
from qfleet.system.text import open_text
from qfleet.version import FORMAT_VERSION, check_format_version

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_LARGEST_FILE = 64 * 2**20
_COMMENT_COLUMN = 42
# A dry run's keys are all settings, so its `preset` and `given` are comments with this start.
_DRY_RUN_MARK = "# qfleet: "


class ConfigFile(dict[str, Any]):
    """The settings in a config file by name, and what the file says of where they came from.

    A person writes only the settings that they choose. A run, or a dry run, writes them all, and
    lists the chosen ones in `given`.
    """

    def __init__(
        self,
        *,
        preset: str | None = None,
        given: tuple[str, ...] | None = None,
        is_stored: bool = False,
    ) -> None:
        self.preset = preset
        self.given = given  # None if the file has no such list.
        self.is_stored = is_stored  # A run wrote it, as its `format_version` shows.

    @property
    def is_whole(self) -> bool:
        """Whether it also holds the values that nobody chose."""
        return self.is_stored or self.given is not None

    def given_names(self) -> list[str]:
        """The settings that are known to be the user's. Only a person writes `auto` for a rule."""
        if not self.is_whole:
            return list(self)
        marked = self.given or ()
        return [x for x in self if x in marked or asks_for_rule(GENERAL.get(x), self[x])]


def read_config(path: Path, agent: Any = None) -> ConfigFile:
    """The checked settings of a TOML file. Those of an earlier release are brought up to date.

    `agent` is one that was chosen elsewhere, whose own settings the file may hold.
    """
    return parse_config(_read_text(path), path, agent)


def parse_config(text: str, path: Path, agent: Any = None) -> ConfigFile:
    """As `read_config`, for the text of the file at `path`. An error names the line."""
    text = re.sub(rf"(?m)^{_DRY_RUN_MARK}(?=(preset|given) = )", "", text)
    table = _parsed(text, path)
    file = ConfigFile(is_stored="format_version" in table)
    check_format_version(table.pop("format_version", FORMAT_VERSION), path)
    if file.is_stored and "given" not in table:
        table = migrate.respelled(table)  # Before checking, which reads words as they are now.
    for key, value in table.items():
        try:
            _take(file, key.replace("-", "_"), value, table.get("agent"), agent)
        except InputError as error:
            raise InputError(f"{path}, line {_line_of(key, text)}: {error}") from None
    if file.is_stored and file.given is None:
        settings = migrate.filled_in(file)
        file.clear()
        file.update(settings)
    return file


def config_text(config: Config) -> str:
    """A run's config.toml: every setting but `run_dir`, each with its origin as a comment."""
    head, body = _head_and_body(config, stored_form(config))
    return f"format_version = {FORMAT_VERSION}\n{head}\n{body}"


def dry_run_text(config: Config) -> str:
    """The same for people to read, with any secret hidden. `train` takes it as a config file."""
    values = stored_form(config)
    values["env_kwargs"] = with_secrets_hidden(values["env_kwargs"])
    head, body = _head_and_body(config, values)
    return f"{textwrap.indent(head, _DRY_RUN_MARK)}\n{body}"


def settings_text(settings: Mapping[str, Any], preset: str | None = None) -> str:
    """A file such as a person would write, of only these settings, which are in stored form."""
    return _toml({"preset": preset} if preset else {}, {}) + _toml(settings, {})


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


def _parsed(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise InputError(f"{path} is nested more than {DEEPEST_NEST} deep.") from None
    except ValueError as error:  # A number of thousands of digits.
        raise InputError(f"{path} cannot be read: {error}.") from None


def _take(file: ConfigFile, name: str, value: Any, *agents: Any) -> None:
    """Checks one entry, and adds it to the file's."""
    if name == "preset":
        if not isinstance(value, str):
            raise InputError("preset must be a preset's name.")
        file.preset = value
    elif name == "given":
        if not (isinstance(value, list) and all(isinstance(x, str) for x in value)):
            raise InputError("given must be a list of the names of settings.")
        file.given = tuple(value)
    elif name in file:
        raise InputError(f"{name} is set twice. Remove one.")
    else:
        file.update(checked_settings({name: value}, *agents))


def _head_and_body(config: Config, values: Mapping[str, Any]) -> tuple[str, str]:
    """The lines that name the preset and the given settings, and the lines of the values."""
    head: dict[str, Any] = {"preset": config.preset} if config.preset else {}
    head["given"] = [name for name in values if config.origin(name).is_given]
    comments = {name: config.origin(name).words for name in values}
    return _toml(head, {}), _toml(values, comments)


def _toml(values: Mapping[str, Any], comments: Mapping[str, str]) -> str:
    """TOML with one line and any comment for each value, which tomli_w alone cannot write."""
    lines: list[str] = []
    tables: list[str] = []
    for name, value in values.items():
        entry, *rest = _entry(name, "none" if value is None else value).split("\n")
        if name in comments:
            entry = f"{entry:{_COMMENT_COLUMN}}  # {printable(comments[name])}"
        if entry.startswith("["):
            tables += ["", entry, *rest]
        else:
            lines += [entry, *rest]
    return "".join(f"{line}\n" for line in lines + tables)


def _entry(name: str, value: Any) -> str:
    is_list = isinstance(value, list | tuple)
    if is_list and all(isinstance(item, str | int | float) for item in value):
        items = (tomli_w.dumps({"x": item}).removeprefix("x = ").rstrip("\n") for item in value)
        key = tomli_w.dumps({name: 0}).removesuffix(" = 0\n")
        return f"{key} = [{', '.join(items)}]"
    return tomli_w.dumps({name: value}).rstrip("\n")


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
