"""Shares fetched parameters among the actors of a host, so that the learner serves hosts."""

import contextlib
import fcntl
import os
import pickle
import secrets
import stat
import time
from pathlib import Path
from typing import BinaryIO, TextIO

from qfleet.messages import Params, Snapshot, VariableSource

_SHARED_MEMORY = Path("/dev/shm")
_SHARE_OF_PERIOD = 0.25
_SECONDS_TO_WAIT = 30  # For another actor's fetch. That actor may be stopped, or cut off.
_SECONDS_UNTIL_LITTER = 600


def pack(params: Params) -> bytes:
    return pickle.dumps(params, pickle.HIGHEST_PROTOCOL)


class VariableCache:
    """Stands between a variable client and a server that sends what `pack` makes.

    The host's copy will do if it was the newest within the last quarter of the time since this
    actor's previous fetch. So a host asks about four times a block, however many actors it has.
    While one of them is asking, the others take any copy that is newer than their own.
    `key` names one start of one learner. Without room for the copy, each actor asks for itself.
    """

    def __init__(self, server: VariableSource, key: str, root: Path = _SHARED_MEMORY) -> None:
        self._server = server
        self._path = root / f"qfleet-{os.getuid()}" / key
        self._last_fetch = time.time()

    def fetch(self, held_version: int) -> Snapshot | None:
        now = time.time()
        since, self._last_fetch = now - _SHARE_OF_PERIOD * (now - self._last_fetch), now
        with contextlib.suppress(OSError):
            self._require_own_folder()
            if copy := self._read(held_version, since):
                return copy
            with self._path.with_suffix(".lock").open("w") as lock:
                while not _took(lock):
                    if copy := self._read(held_version):
                        return copy
                    if time.time() > now + _SECONDS_TO_WAIT:
                        raise TimeoutError
                    time.sleep(min(0.2, 0.002 + (time.time() - now) / 4))
                if copy := self._read(held_version, since):
                    return copy
                self._refresh()
            copy = self._read(held_version)
            if copy or self._path.exists():  # An actor that left may have taken it along.
                return copy
        packed = self._server.fetch(held_version)
        return packed and Snapshot(packed.version, pickle.loads(packed.params))

    def close(self) -> None:
        """Takes along the files of runs that were killed. An actor that is left fetches anew."""
        with contextlib.suppress(OSError):
            self._require_own_folder()
            for path in self._path.parent.iterdir():
                is_litter = path.stat().st_mtime < time.time() - _SECONDS_UNTIL_LITTER
                if is_litter or path.stem == self._path.name:
                    path.unlink(missing_ok=True)

    def _read(self, held_version: int, since: float = 0) -> Snapshot | None:
        if not self._path.exists():
            return None
        with self._path.open("rb") as file:
            version, is_fresh = _version_in(file), os.fstat(file.fileno()).st_mtime >= since
            is_wanted = version > held_version and is_fresh
            return Snapshot(version, pickle.load(file)) if is_wanted else None

    def _refresh(self) -> None:
        cached = -1
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            cached = _version_in(file)
        if packed := self._server.fetch(cached):
            draft = self._path.with_suffix(f".{secrets.token_hex(4)}")
            try:
                with draft.open("wb") as file:
                    file.writelines([packed.version.to_bytes(8, "little"), packed.params])
                draft.replace(self._path)
            finally:
                draft.unlink(missing_ok=True)
        now = time.time()
        os.utime(self._path, (now, now))  # The file system's own clock is coarse.

    def _require_own_folder(self) -> None:
        """What is in it is unpickled, so nobody else may be able to write there."""
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        found = self._path.parent.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o77:
            raise PermissionError


def _took(lock: TextIO) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _version_in(file: BinaryIO) -> int:
    return int.from_bytes(file.read(8), "little")
