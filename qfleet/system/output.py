"""Lets a program outlive the reader of its output."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def outliving_readers() -> Iterator[None]:
    """Drops what is printed to a pipe or terminal that has closed, where Python would raise."""
    out, err = (stream and _Tolerant(stream) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):  # type: ignore[type-var]
        try:
            yield
        finally:
            for stream in filter(None, (out, err)):
                stream.flush()


class _Tolerant:
    """A text stream that is pointed at the null device once its reader has gone."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._dropping():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping():
            self._stream.flush()

    @contextlib.contextmanager
    def _dropping(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "wb") as nothing:
                os.dup2(nothing.fileno(), self._stream.fileno())
