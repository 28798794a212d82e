"""Settings as plain values, which TOML and JSON can hold, and as text that may be shown."""

import datetime
import json
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

from qfleet.config.references import GIVEN_IN_PYTHON, name_of
from qfleet.config.settings import Config
from qfleet.errors import InputError, conceal

HIDDEN = "<hidden>"
_MOST_DIGITS_SHOWN = 4  # Of a whole number, less its last zeros. More may be a PIN or an account.
_TIMES: dict[str, Any] = {
    "<date>": datetime.date,
    "<datetime>": datetime.datetime,
    "<time>": datetime.time,
}
# Replacing these wherever they occur would garble messages, and no generated token is one.
_ORDINARY_TEXT = re.compile(r".{0,5}|[a-z_]{0,15}|[1-9][0-9]{0,3}0*")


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
    """An environment's keywords as it should get them. Its errors will not repeat a secret."""
    keywords = {key: _decoded(value, key) for key, value in env_kwargs.items()}
    for key, value in keywords.items():
        for secret in secrets_in(value):
            if not _ORDINARY_TEXT.fullmatch(secret):
                _conceal_spellings(secret, f"<env_kwargs.{key}>")
        if any(secrets_in(value)):  # As Gymnasium lists the keywords of a call that failed.
            conceal(f"{key!r}: {value!r}", f"{key!r}: {HIDDEN}")
    return keywords


def conceal_pairs(words: Iterable[str]) -> None:
    """For a command line, where a `key=value` in the wrong place is refused as something else."""
    for word in words:
        key, _, value = word.partition("=")
        if key.isidentifier() and not _ORDINARY_TEXT.fullmatch(value):
            _conceal_spellings(word, f"{key}={HIDDEN}")


def secrets_in(value: Any) -> Iterator[str]:
    """The parts of a keyword's value that may be a token: any text, and long whole numbers."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from secrets_in(item)
    elif isinstance(value, str):
        if value not in ("<None>", GIVEN_IN_PYTHON):
            yield value
    elif isinstance(value, bytes | bytearray):
        yield repr(bytes(value))[2:-1]
    elif isinstance(value, int) and len(str(int(abs(value))).rstrip("0")) > _MOST_DIGITS_SHOWN:
        yield str(value)


def shown_setting(name: str, value: Any) -> str:
    """`name=value` for a message. Any key of `env_kwargs` may hold a token, whatever its name."""
    if name == "env_kwargs":
        pairs = (f"{key}={HIDDEN if any(secrets_in(x)) else x}" for key, x in value.items())
        value = f"{{{', '.join(pairs)}}}"
    return f"{name}={value}"


def _conceal_spellings(secret: str, stand_in: str) -> None:
    """As it is, between the quotes of Python or JSON, and in a URL."""
    raw = secret.encode(errors="replace")
    in_quotes = [spell(secret)[1:-1] for spell in (repr, reprlib.repr, json.dumps)]
    for spelling in (secret, *in_quotes, quote(raw), quote(raw, safe=""), quote_plus(raw)):
        conceal(spelling, stand_in)


def _encoded(value: Any) -> Any:
    """TOML has no None and no tuples, and JSON no dates, so marks stand in for them."""
    if value is None:
        return "<None>"
    if type(value) in (list, tuple):
        items = [_encoded(item) for item in value]
        return items if isinstance(value, list) else {"<tuple>": items}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {key: _encoded(item) for key, item in value.items()}
    if type(value) in _TIMES.values():
        zone = getattr(value, "tzinfo", None)  # A named one has rules that its offset lacks.
        if zone is None or isinstance(zone, datetime.timezone):
            return {f"<{type(value).__name__}>": value.isoformat()}
    return value if type(value) in (bool, int, float, str) else GIVEN_IN_PYTHON


def _decoded(value: Any, key: str) -> Any:
    if type(value) is list:
        return [_decoded(item, key) for item in value]
    if type(value) is dict:
        return _unmarked({name: _decoded(item, key) for name, item in value.items()}, key)
    if isinstance(value, str) and value == GIVEN_IN_PYTHON:
        raise InputError(
            f"env_kwargs[{key!r}] held a Python object that a config file cannot. Pass it again."
        )
    return None if isinstance(value, str) and value == "<None>" else value


def _unmarked(table: dict[str, Any], key: str) -> Any:
    if len(table) != 1:
        return table
    [(mark, value)] = table.items()
    try:
        if mark == "<tuple>":
            return tuple(value)
        if mark in _TIMES:
            return _TIMES[mark].fromisoformat(value)
    except (TypeError, ValueError):
        raise InputError(
            f"env_kwargs[{key!r}] holds a {mark} that is none. Pass it again."
        ) from None
    return table
