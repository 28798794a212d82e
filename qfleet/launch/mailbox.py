"""A private folder through which a run's processes report to the caller of `train`."""

import json
import os
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from qfleet.errors import InputError, RunError, concealed

_MOST_OUTPUT_BYTES = 2**24
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_CHATTER = re.compile(
    r"^\[(reverb/cc|courier)/(?!.*Check failed)"
    r"|\.ready failed\. There are infinite retries|PYTHON worker processes have been started"
)


class Mailbox(NamedTuple):
    folder: Path

    @property
    def job(self) -> Path:
        return self.folder / "job.pickle"

    @property
    def messages(self) -> Path:
        return self.folder / "messages.jsonl"

    @property
    def output(self) -> Path:
        return self.folder / "output.log"

    @property
    def unsaved_work(self) -> Path:
        """Exists once there are workers, whose last checkpoint is worth waiting for."""
        return self.folder / "unsaved-work"

    def redirect_output(self) -> None:
        """From now on this process writes straight to `output`, so a sudden death loses no line."""
        with self.output.open("ab") as output:
            for descriptor in (1, 2):
                os.dup2(output.fileno(), descriptor)

    def send_row(self, row: dict[str, float]) -> None:
        self._send("row", row)

    def send_failure(self, error: Exception) -> None:
        if isinstance(error, InputError | RunError):
            self._send("refusal" if isinstance(error, InputError) else "failure", str(error))
        else:
            trace = "".join(traceback.format_exception(error)).rstrip()
            self._send("failure", f"The launcher crashed.\n{trace}")

    def _send(self, kind: str, body: Any) -> None:
        # One write, so that messages from several processes do not mix.
        with self.messages.open("ab", buffering=0) as messages:
            messages.write(f"{json.dumps([kind, body])}\n".encode())


def print_new_output(output: BinaryIO) -> None:
    lines = _new_lines(output)
    if output.tell() > _MOST_OUTPUT_BYTES:  # A chatty environment would fill the disk.
        output.truncate(0)  # Its writers append, so at most a line under way is lost.
        output.seek(0)
    for raw in lines:
        line = _COLOURS.sub("", raw.decode(errors="replace")).rstrip()
        if line and not _CHATTER.search(line):
            print(concealed(line), file=sys.stderr)


def new_messages(messages: BinaryIO) -> Iterator[dict[str, float] | Exception]:
    errors = {"refusal": InputError, "failure": RunError}
    for kind, body in map(json.loads, _new_lines(messages)):
        yield body if kind == "row" else errors[kind](concealed(body))


def _new_lines(file: BinaryIO) -> list[bytes]:
    *lines, unfinished = file.read().split(b"\n")
    file.seek(-len(unfinished), os.SEEK_CUR)
    return lines
