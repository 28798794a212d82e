"""How qfleet tells the user that something is wrong."""

import difflib
import importlib
import sys
from collections.abc import Iterable
from typing import Any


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


def notify(text: str) -> None:
    """Says one line that the user should see but that stops nothing."""
    print(f"qfleet: {text}", file=sys.stderr, flush=True)
