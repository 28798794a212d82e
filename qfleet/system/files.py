"""Writes files whole or not at all, and says why one cannot be written."""

import contextlib
import errno
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from qfleet.errors import InputError, RunError, printable

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")


def prepare_output(path: Path, suffixes: Collection[str]) -> None:
    """Checks that a file which the user has named can be written, and makes its folder.

    Requiring one of the suffixes also keeps a slip from overwriting a run's own files.
    """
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


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an OSError from writing `path` into a message that names the cause."""
    try:
        yield
    except OSError as error:
        name = printable(path)
        if not path.parent.is_dir():
            raise RunError(f"Cannot write {name}: its folder has been deleted or moved.") from None
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "the disk is full" if is_full else error.strerror or error
        raise RunError(
            f"Cannot write {name}: {cause}. What was saved before is whole; mend that and go on."
        ) from None


def write_atomically(path: Path, data: bytes, is_private: bool = False) -> None:
    """Writes a file so that a reader finds the old one or the new, even after a power cut.

    A private file is its owner's alone from its first byte.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            partial.unlink(missing_ok=True)  # One that was left keeps its mode, or may be a link.
            partial.touch(0o600 if is_private else 0o666, exist_ok=False)
            partial.write_bytes(data)
            flush_to_disk(partial)
            partial.replace(path)
            flush_to_disk(path.parent)
    finally:
        with contextlib.suppress(OSError):  # It has been renamed, or could not be made.
            partial.unlink()


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
