"""A private folder through which a run's processes report to their supervisor.

Launchpad passes on neither a node's exit status nor its exception.
"""

import json
import os
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from qfleet.errors import InputError, RunError


class Mailbox(NamedTuple):
    folder: Path

    @property
    def plan(self) -> Path:
        return self.folder / "plan.pickle"

    @property
    def letters(self) -> Path:
        return self.folder / "letters.jsonl"

    @property
    def output(self) -> Path:
        return self.folder / "output.log"

    @property
    def unsaved_work(self) -> Path:
        """Exists while the learner has yet to take its last checkpoint."""
        return self.folder / "unsaved-work"

    def redirect_output(self) -> None:
        """From now on this process writes straight to `output`, so a sudden death loses no line."""
        with self.output.open("ab") as output:
            for descriptor in (1, 2):
                os.dup2(output.fileno(), descriptor)

    def leave_last_words(self, node: str, text: str) -> None:
        self._last_words(node).write_text(text)

    def take_last_words(self, node: str) -> str | None:
        path = self._last_words(node)
        if not path.exists():
            return None
        text = path.read_text()
        path.unlink()
        return text

    def send(self, kind: str, body: Any) -> None:
        descriptor = os.open(self.letters, os.O_WRONLY | os.O_APPEND)
        try:  # One write, so that letters from several processes do not mix.
            os.write(descriptor, f"{json.dumps([kind, body])}\n".encode())
        finally:
            os.close(descriptor)

    def send_failure(self, sender: str, error: BaseException) -> None:
        if isinstance(error, InputError | RunError):
            self.send("refusal" if isinstance(error, InputError) else "failure", str(error))
        else:
            trace = "".join(traceback.format_exception(error)).rstrip()
            self.send("failure", f"The {sender} crashed.\n{trace}")

    def _last_words(self, node: str) -> Path:
        return self.folder / f"{node.replace('/', '-')}.txt"
