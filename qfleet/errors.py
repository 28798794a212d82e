"""qfleet's exceptions, and the helpers with which its messages are written.

A message names commands and settings as its reader would type them, names the user's code without
a raw `repr`, and holds no terminal escapes or secrets.
"""

import contextlib
import difflib
import functools
import importlib
import json
import os
import re
import shlex
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# Control characters, line breaks, marks that reorder text, and the bytes of a name in no encoding.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_stand_ins: dict[str, str] = {}  # For each secret that this process has handed to an environment.
# Set while the command runs. It is in the environment so that a run's other processes inherit it.
CALLER_VARIABLE = "QFLEET_CALLER"
_FUNCTIONS = {
    "train": "train",
    "resume": "resume",
    "eval": "evaluate",
    "compare": "compare",
    "tune": "tune",
    "plot": "plot",
    "export": "export",
    "report": "report",
}
# What other libraries call some settings. These are only ever suggested, and never accepted.
_SYNONYMS = {
    "buffer_size": "max_replay_size",
    "gamma": "discount",
    "learning_starts": "min_replay_size",
    "lr": "learning_rate",
    "n_envs": "envs_per_actor",
    "net_arch": "hidden_sizes",
    "num_envs": "envs_per_actor",
    "tau": "target_update_rate",
    "timesteps": "steps",
    "total_timesteps": "steps",
}
_NO_VALUE = object()
_LONGEST_VALUE = 80  # Characters of a string or an array that a message shows.
_MOST_MEMBERS = 8  # Of a list or a dict that a message shows.


class InputError(ValueError):
    """A setting, file or environment was refused. The command exits with status 2."""


class RunError(RuntimeError):
    """A run failed after it had started. The command exits with status 1."""


class Diverged(RunError):
    """The loss is no longer a finite number."""


class StopTraining(Exception):
    """Raise it in `on_metrics` to end the run now, with its policy, summary and result."""


@contextlib.contextmanager
def called_from_command() -> Iterator[None]:
    """Meanwhile, messages name flags and commands, here and in the processes that this starts."""
    before = os.environ.get(CALLER_VARIABLE)
    os.environ[CALLER_VARIABLE] = "command"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(CALLER_VARIABLE, None)
        else:
            os.environ[CALLER_VARIABLE] = before


def by_caller(*, command: str, python: str) -> str:
    """Whichever of two wordings suits the way that qfleet was called."""
    return command if os.environ.get(CALLER_VARIABLE) == "command" else python


def spell_setting(name: str, value: object = _NO_VALUE) -> str:
    """A setting as the caller would give it: `--n-step 3` or `n_step=3`.

    With no value it is `--n-step` or `n_step=`. A value of `...` is left for the user to fill in.
    """
    return by_caller(command=_as_flag(name, value), python=_as_keyword(name, value))


def spell_command(name: str, /, *arguments: object, **settings: object) -> str:
    """A command as the caller would give it: `qfleet eval run` or `qfleet.evaluate("run")`."""
    words = ["qfleet", name, *map(_as_word, arguments)]
    words += [_as_flag(key, value) for key, value in settings.items()]
    if name not in _FUNCTIONS:  # Such as doctor, which is only a command.
        return " ".join(words)
    parts = [_as_literal(argument) for argument in arguments]
    parts += [_as_keyword(key, value) for key, value in settings.items()]
    call = f"qfleet.{_FUNCTIONS[name]}({', '.join(parts)})"
    return by_caller(command=" ".join(words), python=call)


def _as_flag(name: str, value: object) -> str:
    flag = name.replace("_", "-")
    if value is _NO_VALUE or value is True:
        return f"--{flag}"
    if value is False:
        return f"--no-{flag}"
    if isinstance(value, Mapping):
        words = [f"{key}={_as_word(each)}" for key, each in value.items()]
    elif isinstance(value, list | tuple):
        words = [_as_word(each) for each in value]
    else:
        words = [_as_word(value)]
    return " ".join([f"--{flag}", *words])


def _as_word(value: object) -> str:
    if value is ...:
        return "..."
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return ",".join(map(_as_word, value))
    return shlex.quote(display_name(value))


def _as_keyword(name: str, value: object) -> str:
    return f"{name}=" if value is _NO_VALUE else f"{name}={_as_literal(value)}"


def _as_literal(value: object) -> str:
    if value is ...:
        return "..."
    if isinstance(value, str | os.PathLike):
        return json.dumps(os.fsdecode(value), ensure_ascii=False)
    if isinstance(value, Mapping):
        pairs = [f"{_as_literal(key)}: {_as_literal(each)}" for key, each in value.items()]
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_as_literal, value)) + "]"
    return display_name(value)


def display_name(thing: object) -> str:
    """What to call an environment, agent or rule, whether it was named or given as an object.

    A name or a path is kept. A class or function gives its own name, a lambda `lambda`, a partial
    the name of what it calls, and any other object the name of its class.
    """
    if isinstance(thing, str | os.PathLike):
        return os.fsdecode(thing)
    if thing is None or isinstance(thing, int | float):
        return str(thing)
    if isinstance(thing, functools.partial):
        return display_name(thing.func)
    name = getattr(thing, "__name__", None)
    if not isinstance(name, str):
        return type(thing).__name__
    return "lambda" if name == "<lambda>" else name


def display_value(value: object, depth: int = 2) -> str:
    """A value that was refused, for use in place of `repr`: short, and with no memory address.

    Plain data reads as Python writes it. The rest is `the class Maze`, `the function make`,
    `a lambda` or `a Maze object`. Containers that lie deeper than `depth` show no members.
    """
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str | bytes):
        return repr(value[:_LONGEST_VALUE]) + ("..." if len(value) > _LONGEST_VALUE else "")
    if isinstance(value, dict | list | tuple | set | frozenset):
        return _display_container(value, depth)
    if isinstance(value, BaseException):
        return f"{type(value).__name__}({str(value)!r})"
    if isinstance(value, type):
        return f"the class {value.__name__}"
    if isinstance(value, functools.partial):
        return f"a partial of {display_name(value)}"
    if callable(value) and hasattr(value, "__name__"):
        name = display_name(value)
        return "a lambda" if name == "lambda" else f"the function {name}"
    try:
        text = " ".join(repr(value).split())
    except Exception:  # A broken __repr__, or an integer of thousands of digits.
        text = "<"
    if "<" in text or len(text) > _LONGEST_VALUE:
        kind = type(value).__name__
        return f"{'an' if kind[0] in 'AEIOUaeiou' else 'a'} {kind} object"
    return text


def _display_container(container: Any, depth: int) -> str:
    shown = list(container)[: _MOST_MEMBERS if depth else 0]
    members = [display_value(member, depth - 1) for member in shown]
    if isinstance(container, dict):
        values = [display_value(container[key], depth - 1) for key in shown]
        members = [f"{key}: {value}" for key, value in zip(members, values, strict=True)]
    if len(shown) < len(container):
        members.append("...")
    text = ", ".join(members)
    if isinstance(container, list):
        return f"[{text}]"
    if isinstance(container, tuple):
        return f"({text},)" if len(container) == len(shown) == 1 else f"({text})"
    return "{" + text + "}"


def unknown_name(kind: str, name: str, valid: Iterable[str], hint: str = "") -> InputError:
    """An error that offers the nearest valid name, or else the hint, or else all the names."""
    by_lower_case = {option.lower(): option for option in valid}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    if synonym := _SYNONYMS.get(name.removeprefix("--").replace("-", "_")):
        spellings = (synonym, _as_flag(synonym, _NO_VALUE))
        nearest = [spelling for spelling in spellings if spelling in by_lower_case] or nearest
    if nearest:
        remedy = f"Did you mean {by_lower_case[nearest[0]]!r}?"
    else:
        remedy = hint or f"Choose from: {', '.join(by_lower_case.values())}."
    return InputError(f"Unknown {kind} {name!r}. {remedy}")


def import_extra(module: str, extra: str) -> Any:
    """A module that an optional part of qfleet needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs the {extra} extra, and {module} cannot be imported ({error}). "
            f'Install it with: pip install ".[{extra}]" in a checkout of qfleet.'
        ) from None


def notify(text: str, details: str = "") -> None:
    """Says one line that the user should see but that stops nothing.

    `details` are further lines, such as a traceback.
    """
    lines = [f"qfleet: {text}"]
    if details:
        lines += concealed(details).rstrip("\n").split("\n")
    print("\n".join(map(printable, lines)), file=sys.stderr, flush=True)


def printable(text: object) -> str:
    """One line that a terminal shows and does not obey: a line break or an escape is spelled."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def conceal(secret: str, stand_in: str) -> None:
    """From now on, `concealed` and `concealing_errors` replace that text."""
    _stand_ins[secret] = stand_in


def concealed(text: str) -> str:
    """Text that other code wrote, such as an environment's error, less any secret in it."""
    for secret in sorted(_stand_ins, key=len, reverse=True):  # One may be a part of another.
        text = text.replace(secret, _stand_ins[secret])
    return text


@contextlib.contextmanager
def concealing_errors() -> Iterator[None]:
    """Takes secrets out of an exception and its causes, since a traceback will print them."""
    try:
        yield
    except (Exception, SystemExit) as error:
        errors = list(_errors_in(error, set()))
        for each in errors:
            _conceal_in(each)
        if any(map(_shows_a_secret, errors)):  # Some text cannot be changed, such as a group's.
            text = f"{error}\n{traceback.format_exc()}"
            raise RunError(concealed(text)) from None
        raise


def _errors_in(error: object, seen: set[int]) -> Iterator[BaseException]:
    """All that its traceback shows: itself, its causes, and the members of a group."""
    if isinstance(error, BaseException) and id(error) not in seen:
        seen.add(id(error))
        yield error
        yield from _errors_in(error.__cause__, seen)
        if not error.__suppress_context__:
            yield from _errors_in(error.__context__, seen)
        if isinstance(members := getattr(error, "exceptions", None), tuple):
            for member in members:
                yield from _errors_in(member, seen)


def _shows_a_secret(error: BaseException) -> bool:
    return concealed(str(error)) != str(error)


def _conceal_in(error: BaseException) -> None:
    if notes := vars(error).get("__notes__"):
        vars(error)["__notes__"] = list(map(_without_secrets, notes))
    if _shows_a_secret(error):
        error.args = tuple(map(_without_secrets, error.args))
        # Some make their text from attributes, as a failed subprocess does from its command.
        for name in (*vars(error), "filename", "filename2", "strerror", "msg", "code"):
            value = getattr(error, name, None)
            if (safe := _without_secrets(value)) is not value:
                with contextlib.suppress(AttributeError):
                    setattr(error, name, safe)


def _without_secrets(value: Any) -> Any:
    text = concealed(str(value))
    return value if text == str(value) else text
