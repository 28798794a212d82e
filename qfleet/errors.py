"""How qfleet tells the user that something is wrong, without escapes or secrets in the text."""

import contextlib
import difflib
import importlib
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

# Control characters, line breaks, marks that reorder text, and the bytes of a name in no encoding.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_stand_ins: dict[str, str] = {}  # For each secret that this process has handed to an environment.


class InputError(ValueError):
    """A setting, file or environment was refused. The command exits with status 2."""


class RunError(RuntimeError):
    """A run failed after it had started. The command exits with status 1."""


class Diverged(RunError):
    """The loss is no longer a finite number."""


class StopTraining(Exception):
    """Raise it in `on_metrics` to end the run now, with its policy, summary and result."""


def unknown_name(kind: str, name: str, valid: Iterable[str], hint: str = "") -> InputError:
    """An error that offers the nearest valid name, or else the hint, or else all the names."""
    by_lower_case = {option.lower(): option for option in valid}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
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
