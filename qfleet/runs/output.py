"""Checks the file that a command is asked to write, before the work of making it."""

import os
from collections.abc import Collection
from pathlib import Path

from qfleet.errors import InputError


def prepare_output(path: Path, suffixes: Collection[str]) -> None:
    """Makes its folder. The suffixes also keep a slip from overwriting a run's own files."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"Cannot write {path}: its name must end in {' or '.join(suffixes)}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            cause = "it is a folder"
        elif not os.access(path.parent, os.W_OK):
            cause = "its folder is read-only"
        else:
            return
    except (FileExistsError, NotADirectoryError):
        cause = f"{path.parent} is not a folder"
    except OSError as error:
        cause = error.strerror or str(error)
    raise InputError(f"Cannot write {path}: {cause}. Name another file.")
