"""Settings as plain values, which TOML and JSON can hold."""

from collections.abc import Mapping
from typing import Any

from qfleet.errors import InputError
from qfleet.settings.config import Config
from qfleet.settings.references import GIVEN_IN_PYTHON, name_of


def stored_form(config: Config) -> dict[str, Any]:
    """Every setting but `run_dir`, so that training from the file starts a new run."""
    table = {name: value for name, value in config.flat().items() if name != "run_dir"}
    for name, value in table.items():
        if callable(value):
            table[name] = name_of(value) or (None if name == "on_metrics" else GIVEN_IN_PYTHON)
    names = (name_of(x) if callable(x) else x for x in config.wrappers)
    table["wrappers"] = tuple(name or GIVEN_IN_PYTHON for name in names)
    for name in ("demonstrations", "data"):
        if not isinstance(table.get(name), str | None):
            table[name] = GIVEN_IN_PYTHON
    return table | {"env_kwargs": _encoded(config.env_kwargs)}


def restored_keywords(env_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """An environment's keywords as it should get them."""
    return {key: _decoded(value, key) for key, value in env_kwargs.items()}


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
