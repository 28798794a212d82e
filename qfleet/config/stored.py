"""Settings as plain values, which TOML and JSON can hold, and as text that may be shown."""

import datetime
import json
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

from qfleet.agents.registry import SETTINGS, is_users, tagged
from qfleet.config import migrate
from qfleet.config.declare import declarations
from qfleet.config.references import GIVEN_IN_PYTHON, name_of
from qfleet.config.settings import GENERAL, TORSOS, Config, LearningSettings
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


# Nothing tells which settings a user's agent reads, so its policy keeps all that are mere numbers.
_FOR_USERS_AGENT = tuple(x for x in declarations(LearningSettings) if x not in ("replay", "seed"))


def stored_form(config: Config) -> dict[str, Any]:
    """Every setting but `run_dir`, so that training from the file starts a new run."""
    table = {name: value for name, value in config.flat().items() if name != "run_dir"}
    for name, value in table.items():
        if callable(value):
            table[name] = name_of(value) or (None if name == "on_metrics" else GIVEN_IN_PYTHON)
    names = (name_of(x) if callable(x) else x for x in config.wrappers)
    table["wrappers"] = tuple(name or GIVEN_IN_PYTHON for name in names)
    for name in tagged("holds_data"):
        if not isinstance(table.get(name), str | None):
            table[name] = GIVEN_IN_PYTHON
    return table | {"env_kwargs": _encoded(config.env_kwargs)}


def policy_settings(config: Config) -> dict[str, Any]:
    """The settings that a saved policy holds, in stored form: those on which acting may depend."""
    settings = {}
    for name, value in stored_form(config).items():
        declared = SETTINGS.get(name)
        in_policy = declared.in_policy if declared else False
        is_kept = in_policy(config) if callable(in_policy) else in_policy
        if is_users(config.agent) and name in config.own:
            is_kept = name not in tagged("holds_data")
        elif is_users(config.agent) and name in _FOR_USERS_AGENT:
            is_kept = True
        if is_kept:
            settings[name] = value
    return settings


def read_policy_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A saved policy's settings, brought up to date.

    Any that could import code or read a file are left out, since a file could have slipped them in.
    """
    settings = {}
    for name, value in migrate.respelled(stored).items():
        declared = SETTINGS.get(name)
        if name == "torso":
            is_safe = value in TORSOS
        elif name in GENERAL:
            is_safe = bool(GENERAL[name].in_policy) or name in _FOR_USERS_AGENT
        else:
            is_safe = not (declared and declared.holds_data)
        if is_safe:
            settings[name] = value
    needed = [name for name, declared in GENERAL.items() if declared.in_policy is True]
    if is_users(settings.get("agent")):
        needed += _FOR_USERS_AGENT
    return {name: migrate.ABSENT[name] for name in needed if name in migrate.ABSENT} | settings


def inherited_settings(
    policy: Mapping[str, Any], has_own_torso: bool, has_mask: bool
) -> dict[str, Any]:
    """What a new run takes over from a policy's settings: nothing of how that was trained."""
    settings = {
        name: value
        for name, value in policy.items()
        if name not in GENERAL or GENERAL[name].in_policy
    }
    if not has_own_torso:  # Or a preset's would replace the automatic one.
        settings.setdefault("torso", None)
    if not has_mask:  # A mask that it was trained without is not looked for.
        settings["action_mask"] = "action_mask"
    return settings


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
    """Hides the value of each `key=value` on a command line from later messages.

    Such a word in the wrong place is refused as something else, and would be repeated.
    """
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
        pairs = (f"{key}={x}" for key, x in with_secrets_hidden(value).items())
        value = f"{{{', '.join(pairs)}}}"
    return f"{name}={value}"


def with_secrets_hidden(env_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: HIDDEN if any(secrets_in(x)) else x for key, x in env_kwargs.items()}


def _conceal_spellings(secret: str, stand_in: str) -> None:
    """Hides a secret as it is, between the quotes of Python or JSON, and in a URL."""
    raw = secret.encode(errors="replace")
    in_quotes = [spell(secret)[1:-1] for spell in (repr, reprlib.repr, json.dumps)]
    for spelling in (secret, *in_quotes, quote(raw), quote(raw, safe=""), quote_plus(raw)):
        conceal(spelling, stand_in)


def _encoded(value: Any) -> Any:
    """A keyword's value with marks for None, tuples and dates, which TOML or JSON lacks."""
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
    if isinstance(value, str) and value == HIDDEN:
        raise InputError(f"env_kwargs[{key!r}] was hidden by a dry run. Pass it again.")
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
