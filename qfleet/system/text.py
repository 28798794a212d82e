"""Turns the bytes of a user's file into text."""

import io
from collections.abc import Callable
from typing import IO

import chardet

from qfleet.errors import InputError

# Given more single-byte code pages to choose from, chardet takes Windows-1252 for one of them.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
_BLOCK_BYTES = 2**20


def open_text(open_bytes: Callable[[], IO[bytes]], name: object) -> IO[str]:
    """A file's text, in the encoding that chardet finds, with every line ending as "\\n".

    A log may be gigabytes long, so chardet is shown its first block that is not all ASCII.
    """
    with open_bytes() as file:
        blocks = iter(lambda: file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES), b"")
        sample = next((block for block in blocks if not block.isascii()), b"")
    found = chardet.detect(sample, max_bytes=2 * _BLOCK_BYTES, include_encodings=_ENCODINGS)
    if not found["encoding"]:
        raise InputError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252.")
    return io.TextIOWrapper(open_bytes(), found["encoding"])
