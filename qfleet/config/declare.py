"""How a setting is declared, and how a value is checked against its declaration.

A declaration is a dataclass field. It holds the setting's type, default, help and limits, and tags
that say what it bears on. Code that needs a set of settings asks for a tag, and keeps no list.
"""

import dataclasses
import functools
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from qfleet.errors import InputError, by_caller, display_value, unknown_name

AUTO = "auto"
DEEPEST_NEST = 50
_LONGEST_LIST = 10**5
_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


class Declaration(NamedTuple):
    """All that is known of one setting: what it takes, what it means, and its tags."""

    kinds: tuple[Any, ...]  # The members of the field's union type.
    default: Any
    help: str
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    true_means: str | None = None  # For a switch with modes: the mode that `true` chooses.

    # The default in words, if it depends on something else. `resolve.py` then has a rule for it,
    # and `default` is the value for the usual case.
    auto: str = ""
    needs: tuple[str, ...] = ()  # Conditions in `idle.py`, without which it has no effect.
    common: bool = False  # Most people need it, so `--help` shows it.
    fixed: bool = False  # Stored networks or transitions depend on it, so a resume keeps it.
    # It changes how a saved policy acts: always, or in the configs for which this function holds.
    in_policy: bool | Callable[[Any], bool] = False
    in_task: bool = False  # It changes what the environment does, so earlier replay is stale.
    in_score: bool = False  # With another value, the same policy gets another score.
    in_saved_table: bool = False  # A saved table may have it built in.
    beside_learning: bool = False  # Runs that differ only in it are repeats of one experiment.
    of_engine: bool = False  # It is for one value of `launch`, and does not outlast a change of it.
    # Its value suits the size of one environment's numbers, so a preset's does not suit another's.
    # Whoever changes one that is in the units of the "reward" switches `normalize_rewards` off.
    units: Literal["reward", "return", "observation"] | None = None
    # It may name code or a host. This is the least use of a run that would reach that.
    names_code: Literal["policy", "play", "training"] | None = None
    is_code_of_task: bool = False  # The source of the code that it names is a part of the task.
    holds_data: bool = False  # In Python it may hold arrays or a frame, which no config stores.
    gives_support: bool = False  # An agent's switch, with which values lie in `v_min` to `v_max`.
    adds_to_values: bool = False  # With it, values are more than a sum of rewards.
    is_worst_share: bool = False  # The agent seeks the mean of this lowest share of the returns.


def setting(default: Any, help: str, **limits: Any) -> Any:
    """Declares a setting, as in `members: int = setting(8, "Networks.", at_least=1)`.

    The limits are `at_least`, `above`, `at_most`, and `fixed=True` if a resume cannot change it.
    Any other field of `Declaration` may be given too.
    """
    metadata = {"default": default, "help": help, **limits}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def declarations(cls: type) -> dict[str, Declaration]:
    """The settings of a class, by name. A subclass that only changes a default keeps the rest."""
    found = {}
    for base in reversed(cls.__mro__):
        for name, field in vars(base).get("__dataclass_fields__", vars(base)).items():
            if isinstance(field, dataclasses.Field) and field.metadata:
                hint = _hints(base).get(name, type(field.default))
                is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
                kinds = typing.get_args(hint) if is_union else (hint,)
                found[name] = Declaration(kinds, **field.metadata)
            elif name in found and not isinstance(field, dataclasses.Field):
                found[name] = found[name]._replace(default=field)
    return found


def checked(declared: Mapping[str, Declaration], values: Mapping[str, Any]) -> dict[str, Any]:
    """The values in their declared types, whether they came from Python, TOML or a flag."""
    for name in values:
        if name not in declared:
            hint = by_caller(
                command="`qfleet train --help-all` lists them.",
                python="docs/settings.md lists them.",
            )
            raise unknown_name("setting", name, declared, hint)
    return {name: _checked_value(name, value, declared[name]) for name, value in values.items()}


def defaults(declared: Mapping[str, Declaration]) -> dict[str, Any]:
    return {name: declaration.default for name, declaration in declared.items()}


def asks_for_rule(declared: Declaration | None, value: Any) -> bool:
    """Whether the value is the word `auto`, for a setting that has a rule and no such mode."""
    if declared is None or not declared.auto:
        return False
    is_auto = isinstance(value, str | list) and value in (AUTO, [AUTO])  # Some flags give a list.
    return is_auto and AUTO not in choices(declared)


def choices(declared: Declaration) -> tuple[str, ...]:
    """The words among which a setting chooses, if it has any."""
    for kind in declared.kinds:
        if typing.get_origin(kind) is Literal:
            return typing.get_args(kind)
    return ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A frozen dataclass whose fields are checked against their declarations."""

    def __post_init__(self) -> None:
        declared = declarations(type(self))
        vars(self).update(checked(declared, {name: vars(self)[name] for name in declared}))


def _checked_value(name: str, value: Any, declared: Declaration) -> Any:
    word = value.lower() if isinstance(value, str) else None
    if type(None) in declared.kinds and (value is None or word == "none"):
        return None
    for kind in declared.kinds:
        if typing.get_origin(kind) is Literal:
            if isinstance(value, str) and value in typing.get_args(kind):
                return value
            if bool in declared.kinds:
                continue
            shown = value if isinstance(value, str) else display_value(value)
            raise unknown_name(name, shown, typing.get_args(kind))
        if kind is type(None):
            continue
        convert = _reader(kind).convert
        try:
            converted = convert(value)
        except (TypeError, ValueError, OverflowError, RecursionError):
            continue
        _check_extent(name, converted)
        for number in converted if isinstance(converted, tuple) else (converted,):
            _check_range(name, number, declared)
        if converted is True and declared.true_means:
            return declared.true_means
        return converted
    is_table = any((typing.get_origin(kind) or kind) is dict for kind in declared.kinds)
    if is_table:  # The value is not shown: it may hold a token.
        raise InputError(f"{name} must be {describe(declared)} of keys and values.")
    refusal = f"{name} must be {describe(declared)}, not {display_value(value)}."
    takes_function = any(typing.get_origin(kind) is Callable for kind in declared.kinds)
    if takes_function and type(value).__module__ != "builtins":
        refusal += " Give its class, or a function that makes one."
    raise InputError(refusal)


def describe(declared: Declaration) -> str:
    """The values that a setting takes, in words."""
    words: list[str] = []
    for kind in declared.kinds:
        if typing.get_origin(kind) is Literal:
            words.extend(typing.get_args(kind))
        elif kind is type(None):
            words.append("none")
        else:
            words.append(_reader(kind).words)
    return " or ".join(words)


def _check_range(name: str, value: Any, declared: Declaration) -> None:
    if declared.at_least is not None and value < declared.at_least:
        raise InputError(f"{name} must be at least {declared.at_least}, not {value}.")
    if declared.above is not None and value <= declared.above:
        raise InputError(f"{name} must be above {declared.above}, not {value}.")
    if declared.at_most is not None and value > declared.at_most:
        raise InputError(f"{name} must be at most {declared.at_most}, not {value}.")


def _check_extent(name: str, value: Any) -> None:
    if isinstance(value, tuple) and len(value) > _LONGEST_LIST:
        raise InputError(f"{name} may hold up to {_LONGEST_LIST:,} values, not {len(value):,}.")
    level: list[Any] = [value] if isinstance(value, dict) else []
    for _ in range(DEEPEST_NEST):
        inner = {}  # By identity, so that a part which occurs many times is opened once.
        for nest in level:
            for part in nest.values() if type(nest) is dict else nest:
                if type(part) in (dict, list, tuple):
                    inner[id(part)] = part
        level = list(inner.values())
    if level:
        raise InputError(f"{name} is nested more than {DEEPEST_NEST} deep.")


def _number(value: Any) -> float:
    number = float(value)
    if isinstance(value, bool) or not math.isfinite(number):
        raise ValueError
    return number


def _whole_number(value: Any) -> int:
    if not _number(value).is_integer():
        raise ValueError
    # Going through a float, as `1e6` must, would round a large seed.
    exact = isinstance(value, numbers.Integral) or (isinstance(value, str) and value.isdigit())
    return int(value if exact else float(value))


def _several(convert: Callable[[Any], Any], value: Any) -> tuple[Any, ...]:
    is_many = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    return tuple(map(convert, value if is_many else [value]))


def _collection(value: Any) -> Any:
    is_frame = hasattr(type(value), "columns")  # A lazy one cannot be iterated.
    if isinstance(value, str | Iterator) or not (is_frame or isinstance(value, Iterable)):
        raise TypeError
    return value


def _switch(value: Any) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ValueError
    return str(value).lower() == "true"


def _text(value: Any) -> str:
    text = os.fspath(value)
    if not isinstance(text, str) or not text:
        raise ValueError
    return text


def _key(value: Any) -> str:
    return str(value) if type(value) is int else _text(value)


def _reference(value: Any) -> Any:
    return value if callable(value) else _text(value)


def _table(value: Any) -> dict[str, Any]:
    return {**value}


def _function(value: Any) -> Any:
    if not callable(value):
        raise TypeError
    return value


class _Reader(NamedTuple):
    words: str
    convert: Callable[[Any], Any]


_READERS: dict[Any, _Reader] = {
    float: _Reader("a number", _number),
    int: _Reader("a whole number", _whole_number),
    tuple[int, ...]: _Reader("whole numbers", functools.partial(_several, _whole_number)),
    tuple[float, ...]: _Reader("numbers", functools.partial(_several, _number)),
    tuple[str, ...]: _Reader("names", functools.partial(_several, _key)),
    tuple[str | Callable[..., Any], ...]: _Reader(
        "functions", functools.partial(_several, _reference)
    ),
    Iterable: _Reader("arrays", _collection),
    bool: _Reader("true or false", _switch),
    str: _Reader("text", _text),
    dict: _Reader("a table", _table),
    Callable: _Reader("a function", _function),
}


def _reader(kind: Any) -> _Reader:
    if reader := _READERS.get(kind) or _READERS.get(typing.get_origin(kind)):
        return reader
    raise InputError(f"A setting cannot be a {kind}. Annotate it as int, float, bool or str.")
